// The gather of a unified tensor.

#include "common.cuh"

struct Shard {
    u64 end;           // the number after its last row
    const char* start; // on this GPU, on a peer, or in pinned host memory
};

struct Plan {
    u64 first_bad; // the lowest position in `ids` that holds no row's id
    u64 shard_count; // they follow this struct
};

template <typename Unit>
__device__ static void copy_row(char* to, const char* from, u64 row_bytes, unsigned lane) {
    for (u64 i = lane; i < row_bytes / sizeof(Unit); i += warpSize) {
        ((Unit*)to)[i] = ((const Unit*)from)[i];
    }
}

// A warp copies a row, in the widest units that both addresses and the length allow.
// A negative id is a large one here. `places` may be null.
extern "C" __global__ void gather_rows(
    Plan* plan, const u64* ids, u64 count, const u64* places, u64 rows, u64 row_bytes, char* out
) {
    const u64 thread = first_index(), warps = grid_threads() / warpSize;
    const unsigned lane = thread % warpSize;
    const Shard* shards = (const Shard*)(plan + 1);

    for (u64 i = thread / warpSize; i < count; i += warps) {
        u64 row = ids[i];
        if (places && row < rows) row = places[row];
        if (row >= rows) {
            if (lane == 0) atomicMin(&plan->first_bad, i);
            continue;
        }
        u64 low = 0, high = plan->shard_count - 1;
        while (low < high) {
            const u64 middle = (low + high) / 2;
            if (shards[middle].end <= row) low = middle + 1; else high = middle;
        }
        const u64 first = low ? shards[low - 1].end : 0;
        const char* from = shards[low].start + (row - first) * row_bytes;
        char* to = out + i * row_bytes;

        const u64 bits = (u64)from | (u64)to | row_bytes;
        if (bits % 16 == 0) copy_row<uint4>(to, from, row_bytes, lane);
        else if (bits % 4 == 0) copy_row<unsigned>(to, from, row_bytes, lane);
        else copy_row<char>(to, from, row_bytes, lane);
    }
}
