// Many contiguous copies in one launch. The list rides in the arguments.

#include "common.cuh"

#define RANGES_LIMIT 160
#define CHUNK_BYTES 16384

// Both addresses are multiples of 16.
struct Range { u64 to, from; u32 len_bytes, first_chunk; };

struct Ranges { u32 count, chunks; Range at[RANGES_LIMIT]; };

// A block copies a chunk.
extern "C" __global__ void copy_ranges(Ranges ranges) {
    for (u32 chunk = blockIdx.x; chunk < ranges.chunks; chunk += gridDim.x) {
        u32 low = 0, high = ranges.count - 1;
        while (low < high) {
            const u32 middle = (low + high + 1) / 2;
            if (ranges.at[middle].first_chunk <= chunk) low = middle; else high = middle - 1;
        }
        const u32 start = (chunk - ranges.at[low].first_chunk) * CHUNK_BYTES;
        const u32 left = ranges.at[low].len_bytes - start;
        const u32 len_bytes = left < CHUNK_BYTES ? left : CHUNK_BYTES;
        char* to = (char*)ranges.at[low].to + start;
        const char* from = (const char*)ranges.at[low].from + start;

        for (u32 i = threadIdx.x; i < len_bytes / 16; i += BLOCK_THREADS) {
            ((uint4*)to)[i] = ((const uint4*)from)[i];
        }
        const u32 odd = len_bytes / 16 * 16 + threadIdx.x;
        if (odd < len_bytes) to[odd] = from[odd];
    }
}
