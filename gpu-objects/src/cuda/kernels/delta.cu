// The elements in which two blocks differ: counting, listing and writing them. `delta/mod.rs` has
// the form of the list, and `cpu-kernels/src/checksum.rs` the checksum.

#include "common.cuh"

// A block of threads takes a tile at a time, and each thread 16 bytes of it.
#define TILE_BYTES 4096
#define TILE_WORDS 512
#define DIMS_LIMIT 16

__device__ inline u64 key(u64 index) {
    u64 x = (index + 1) * 0x9e3779b97f4a7c15ull;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return x ^ x >> 31;
}

__device__ inline u64 term(u64 word, u64 key) {
    const u64 keyed = word ^ key;
    return (u64)(u32)keyed * (u32)(keyed >> 32) + word;
}

struct alignas(16) Words { u64 low, high; };

// This thread's part of a tile, with zeros past the end. `bytes` is a multiple of 16.
__device__ inline Words load(const u8* bytes, u64 len_bytes, u64 tile) {
    const u64 start = tile * TILE_BYTES + threadIdx.x * 16;
    if (start + 16 <= len_bytes) return *(const Words*)(bytes + start);
    Words words = {0, 0};
#pragma unroll 1
    for (u64 at = start; at < len_bytes; at++) {
        const u64 byte = (u64)bytes[at] << at % 8 * 8;
        if (at - start < 8) words.low |= byte; else words.high |= byte;
    }
    return words;
}

// The element that starts at this byte.
__device__ inline u64 element(Words words, u32 at, u32 width) {
    return (at < 8 ? words.low : words.high) >> at % 8 * 8 << (64 - 8 * width) >> (64 - 8 * width);
}

__device__ inline u32 count_differences(Words a, Words b, u32 width) {
    const Words flipped = {a.low ^ b.low, a.high ^ b.high};
    u32 count = 0;
    if (flipped.low | flipped.high) {
#pragma unroll 1
        for (u32 at = 0; at < 16; at += width) count += element(flipped, at, width) != 0;
    }
    return count;
}

// Adds the checksum of `now` to `sums`, which has a part for each thread of a block. Unless `old` is
// null, it adds each tile's changes to `counts`.
extern "C" __global__ void count_changes(
    const u8* old, const u8* now, u64 len_bytes, u64 width, u64* sums, u32* counts
) {
    const u64 low_key = key(2 * threadIdx.x), high_key = key(2 * threadIdx.x + 1);
    u64 sum = 0;
#pragma unroll 1
    for (u64 tile = blockIdx.x; tile * TILE_BYTES < len_bytes; tile += gridDim.x) {
        const Words words = load(now, len_bytes, tile);
        const u32 count = old ? count_differences(load(old, len_bytes, tile), words, width) : 0;
        if (count) atomicAdd(&counts[tile], count);
        const u64 tile_key = key(TILE_WORDS + tile);
        sum += term(words.low, low_key + tile_key) + term(words.high, high_key + tile_key);
    }
    atomicAdd(&sums[threadIdx.x], sum);
}

// `ends` starts with each tile's first place in the lists, and is left with its end.
extern "C" __global__ void list_changes(
    const u8* old, const u8* now, u64 len_bytes, u64 width, u8* values, u32* ends, u16* offsets
) {
#pragma unroll 1
    for (u64 tile = blockIdx.x; tile * TILE_BYTES < len_bytes; tile += gridDim.x) {
        const Words before = load(old, len_bytes, tile), after = load(now, len_bytes, tile);
        const u32 count = count_differences(before, after, width);
        if (!count) continue;
        u64 place = atomicAdd(&ends[tile], count);
#pragma unroll 1
        for (u32 at = 0; at < 16; at += width) {
            const u64 value = element(after, at, width);
            if (value == element(before, at, width)) continue;
#pragma unroll 1
            for (u32 byte = 0; byte < width; byte++) values[place * width + byte] = value >> 8 * byte;
            offsets[place++] = (threadIdx.x * 16 + at) / (u32)width;
        }
    }
}

// A block inside a larger one: runs of neighbouring elements, and the dimensions around them.
struct Place {
    u64 numel, run, dims;
    struct { u64 len, stride; } outer[DIMS_LIMIT];
};

// A warp writes a tile's changes. They may come from a peer, so each is checked.
extern "C" __global__ void write_changes(
    u8* to, Place place, u64 width, u64 count, const u8* values, const u32* ends, const u16* offsets
) {
    const u64 tile_len = TILE_BYTES / (u32)width, warps = grid_threads() / warpSize;
#pragma unroll 1
    for (u64 tile = first_index() / warpSize; tile * tile_len < place.numel; tile += warps) {
        const u64 first = tile ? ends[tile - 1] : 0, end = ends[tile] < count ? ends[tile] : count;
#pragma unroll 1
        for (u64 change = first + threadIdx.x % warpSize; change < end; change += warpSize) {
            u64 at = tile * tile_len + offsets[change];
            if (offsets[change] >= tile_len || at >= place.numel) continue;
            u64 rest = 0;
            if (place.dims) rest = at / place.run, at %= place.run;
#pragma unroll 1
            for (u32 dim = 0; dim < place.dims; dim++) {
                at += rest % place.outer[dim].len * place.outer[dim].stride;
                rest /= place.outer[dim].len;
            }
            if (width == 1) to[at] = values[change];
            else if (width == 2) ((u16*)to)[at] = ((const u16*)values)[change];
            else if (width == 4) ((u32*)to)[at] = ((const u32*)values)[change];
            else ((u64*)to)[at] = ((const u64*)values)[change];
        }
    }
}
