// Quantising to FP8 (E4M3), with a scale for each cell of a grid, as `cpu-kernels/src/fp8.rs` does.

#include "common.cuh"
#include "floats.cuh"

// A warp takes this many neighbouring elements of one row at a time.
#define STRIP 1024

struct Axis { u64 len, cell, skipped; };
struct Grid { u64 matrices; Axis rows, columns; };

__device__ inline u64 cells(Axis axis) { return (axis.skipped + axis.len + axis.cell - 1) / axis.cell; }

// Gives `visit` this thread's elements in each cell of a strip: the first, their end, and the cell.
// They are a warp's width apart.
template <typename Visit> __device__ inline void walk(const Grid& grid, Visit visit) {
    const Axis rows = grid.rows, columns = grid.columns;
    const u64 strips = (columns.len + STRIP - 1) / STRIP, warps = grid_threads() / warpSize;
    const u64 cell_rows = cells(rows), cell_columns = cells(columns);
#pragma unroll 1
    for (u64 i = first_index() / warpSize; i < grid.matrices * rows.len * strips; i += warps) {
        const u64 row = i / strips, first = i % strips * STRIP, start = row * columns.len;
        const u64 end = first + STRIP < columns.len ? first + STRIP : columns.len;
        const u64 cell_row = row / rows.len * cell_rows + (row % rows.len + rows.skipped) / rows.cell;
#pragma unroll 1
        for (u64 at = first, cell = (first + columns.skipped) / columns.cell; at < end; cell++) {
            const u64 edge = (cell + 1) * columns.cell - columns.skipped, next = edge < end ? edge : end;
            visit(start + at + threadIdx.x % warpSize, start + next, cell_row * cell_columns + cell);
            at = next;
        }
    }
}

// `maxima` starts as zeros. Magnitudes are in the order of their bits.
template <typename From> __device__ inline void find_maxima(const From* from, const Grid& grid, u32* maxima) {
    walk(grid, [=](u64 at, u64 end, u64 cell) {
        u32 most = 0;
#pragma unroll 4
        for (; at < end; at += warpSize) {
            const u32 size = __float_as_uint(to_f32(from[at])) & 0x7fffffff;
            most = size > most ? size : most;
        }
        if (most > maxima[cell]) atomicMax(&maxima[cell], most);
    });
}

__device__ inline u8 e4m3(float x) {
    const u32 bits = __float_as_uint(x), magnitude = bits & 0x7fffffff;
    // At most 448.
    const u32 size = magnitude < 0x43e00000 ? magnitude : 0x43e00000;
    u32 value = (size - (120u << 23) + 0x7ffff + (size >> 20 & 1)) >> 20;
    // Below 2^-6. In a sum with 2^14, the last bit is worth the least E4M3.
    if (size < 0x3c800000) value = __float_as_uint(__uint_as_float(size) + 16384.0f) - 0x46800000;
    return magnitude > F32_INFINITY ? 0x7f : value | (bits >> 24 & 0x80);
}

template <typename From>
__device__ inline void quantize(const From* __restrict__ from, const Grid& grid, const float* scales, u8* __restrict__ to) {
    walk(grid, [=](u64 at, u64 end, u64 cell) {
        const float scale = scales[cell];
#pragma unroll 4
        for (; at < end; at += warpSize) to[at] = e4m3(to_f32(from[at]) / scale);
    });
}

typedef float f32;
typedef double f64;

#define FP8(From)                                                                                     \
    extern "C" __global__ void maxima_##From(const From* from, Grid grid, u32* maxima) {              \
        find_maxima(from, grid, maxima);                                                              \
    }                                                                                                 \
    extern "C" __global__ void quantize_##From(const From* from, Grid grid, const f32* scales, u8* to) { \
        quantize(from, grid, scales, to);                                                             \
    }

FP8(f16) FP8(bf16) FP8(f32) FP8(f64)
