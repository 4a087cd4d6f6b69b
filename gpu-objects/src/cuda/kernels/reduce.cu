// Reductions of several tensors into one. As on the host, the parts are combined in their order,
// integers wrap around, 16-bit floats are combined as f32, and a NaN wins a minimum or a maximum.

#include "common.cuh"
#include "floats.cuh"

enum Op : u64 { SUM, PRODUCT, MIN, MAX, MEAN };

template <typename T> __device__ inline T widen(T x) { return x; }
__device__ inline float widen(f16 x) { return to_f32(x); }
__device__ inline float widen(bf16 x) { return to_f32(x); }

template <typename T> __device__ inline void store(T* to, T x) { *to = x; }
__device__ inline void store(f16* to, float x) { *to = from_f32<f16>(x); }
__device__ inline void store(bf16* to, float x) { *to = from_f32<bf16>(x); }

// Sums and products are taken in `Ring`, which is unsigned for an integer, so that it may overflow.
template <typename T, typename Ring>
__device__ inline void reduce(T* to, const T* const* parts, u64 part_count, Op op, u64 count) {
#pragma unroll 1
    for (u64 i = first_index(); i < count; i += grid_threads()) {
        auto a = widen(parts[0][i]);
#pragma unroll 1
        for (u64 part = 1; part < part_count; part++) {
            const auto b = widen(parts[part][i]);
            if (op == MIN) a = a < b || a != a ? a : b;
            else if (op == MAX) a = a > b || a != a ? a : b;
            else if (op == PRODUCT) a = (Ring)a * (Ring)b;
            else a = (Ring)a + (Ring)b;
        }
        if (op == MEAN) a = (Ring)a / (Ring)part_count;
        store(to + i, a);
    }
}

#define REDUCE(name, T, Ring)                                                              \
    extern "C" __global__ void reduce_##name(T* to, const T* const* parts, u64 part_count, \
                                             Op op, u64 count) {                          \
        reduce<T, Ring>(to, parts, part_count, op, count);                                \
    }

REDUCE(u8, u8, u32) REDUCE(i8, signed char, u32)
REDUCE(u32, u32, u32) REDUCE(i32, int, u32)
REDUCE(u64, u64, u64) REDUCE(i64, long long, u64)
REDUCE(f16, f16, float) REDUCE(bf16, bf16, float)
REDUCE(f32, float, float) REDUCE(f64, double, double)
