// Casts between float types, each by way of f32.

#include "common.cuh"
#include "floats.cuh"

// A thread takes this many neighbouring elements at once, in loads and stores of 16 bytes.
#define LANES 8

template <typename T> struct alignas(16) Lanes { T at[LANES]; };

// The first `groups` times LANES elements go together, so both addresses are multiples of 16 unless
// there are no groups. The rest go one by one.
template <typename To, typename From>
__device__ inline void cast(To* __restrict__ to, const From* __restrict__ from, u64 groups, u64 count) {
#pragma unroll 1
    for (u64 i = first_index(); i < groups; i += grid_threads()) {
        const Lanes<From> in = ((const Lanes<From>*)from)[i];
        Lanes<To> out;
#pragma unroll
        for (int lane = 0; lane < LANES; lane++) out.at[lane] = from_f32<To>(to_f32(in.at[lane]));
        ((Lanes<To>*)to)[i] = out;
    }
#pragma unroll 1
    for (u64 i = groups * LANES + first_index(); i < count; i += grid_threads()) {
        to[i] = from_f32<To>(to_f32(from[i]));
    }
}

typedef float f32;
typedef double f64;

#define CAST(From, To)                                                                      \
    extern "C" __global__ void cast_##From##_to_##To(To* to, const From* from, u64 groups, \
                                                     u64 count) {                          \
        cast(to, from, groups, count);                                                     \
    }

CAST(f16, bf16) CAST(f16, f32) CAST(f16, f64)
CAST(bf16, f16) CAST(bf16, f32) CAST(bf16, f64)
CAST(f32, f16) CAST(f32, bf16) CAST(f32, f64)
CAST(f64, f16) CAST(f64, bf16) CAST(f64, f32)
