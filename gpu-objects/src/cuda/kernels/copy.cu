// Copies between two strided layouts, in units of 1 to 16 bytes. `walk.rs` plans them.

#include "common.cuh"

#define DIMS_LIMIT 17
#define TILE 64

// Strides are in bytes. They wrap around, so they may be negative.
struct Dim { u64 len, to_stride, from_stride; };

// The dimensions, innermost first.
struct Walk { u64 count; Dim dims[DIMS_LIMIT]; };

// Moves both pointers to a position among the dimensions from `first` on.
__device__ inline void seek(char*& to, const char*& from, const Walk& walk, u64 first, u64 position) {
#pragma unroll 1
    for (u64 d = first; d < walk.count; d++) {
        const u64 outer = d + 1 < walk.count ? position / walk.dims[d].len : 0;
        const u64 index = position - outer * walk.dims[d].len;
        to += index * walk.dims[d].to_stride;
        from += index * walk.dims[d].from_stride;
        position = outer;
    }
}

// A thread copies a unit.
template <typename Unit>
__device__ inline void copy(char* to, const char* from, const Walk& walk, u64 units) {
#pragma unroll 1
    for (u64 i = first_index(); i < units; i += grid_threads()) {
        char* target = to;
        const char* source = from;
        seek(target, source, walk, 0, i);
        *(Unit*)target = *(const Unit*)source;
    }
}

// The target's neighbours lie along dimension 0, and the source's along dimension 1. A block turns
// a square tile in shared memory, so that a warp both reads and writes neighbours.
template <typename Unit>
__device__ inline void transpose(char* to, const char* from, const Walk& walk, u64 tiles) {
    // With the padding, a column lies in many banks.
    __shared__ Unit tile[TILE][TILE + (sizeof(Unit) < 4 ? 4 / sizeof(Unit) : 1)];
    const u32 ROWS = BLOCK_THREADS / TILE, lane = threadIdx.x % TILE, row = threadIdx.x / TILE;
    const Dim x = walk.dims[0], y = walk.dims[1];
    const u64 across = (x.len + TILE - 1) / TILE, down = (y.len + TILE - 1) / TILE;

#pragma unroll 1
    for (u64 t = blockIdx.x; t < tiles; t += gridDim.x) {
        const u64 x0 = t % across * TILE, y0 = t / across % down * TILE;
        const u32 width = x.len - x0 < TILE ? x.len - x0 : TILE;
        const u32 height = y.len - y0 < TILE ? y.len - y0 : TILE;
        char* target = to + (x0 + lane) * sizeof(Unit) + (y0 + row) * y.to_stride;
        const char* source = from + (y0 + lane) * sizeof(Unit) + (x0 + row) * x.from_stride;
        seek(target, source, walk, 2, t / across / down);

        // All of a thread's loads are under way before it needs the first.
        Unit held[TILE / ROWS];
#pragma unroll
        for (u32 k = 0; k < TILE / ROWS; k++) {
            const bool is_inside = lane < height && row + k * ROWS < width;
            held[k] = is_inside ? *(const Unit*)(source + k * ROWS * x.from_stride) : 0;
        }
#pragma unroll
        for (u32 k = 0; k < TILE / ROWS; k++) tile[row + k * ROWS][lane] = held[k];
        __syncthreads();
#pragma unroll
        for (u32 k = 0; k < TILE / ROWS; k++) {
            if (lane < width && row + k * ROWS < height) {
                *(Unit*)(target + k * ROWS * y.to_stride) = tile[lane][row + k * ROWS];
            }
        }
        __syncthreads();
    }
}

#define KERNEL(name, bytes, Unit)                                                              \
    extern "C" __global__ void name##_##bytes(char* to, const char* from, Walk walk, u64 n) { \
        name<Unit>(to, from, walk, n);                                                        \
    }

KERNEL(copy, 1, u8) KERNEL(copy, 2, u16) KERNEL(copy, 4, u32) KERNEL(copy, 8, u64)
KERNEL(copy, 16, uint4)
KERNEL(transpose, 1, u8) KERNEL(transpose, 2, u16) KERNEL(transpose, 4, u32)
KERNEL(transpose, 8, u64)
