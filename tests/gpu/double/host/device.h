// What CUDA gives a kernel, for the host's compiler. `compile` puts this before a kernel's source.

#pragma once

#include <cmath>
#include <cstring>
#include <tuple>
#include <utility>

#include "run.h"

// Kernels that include the toolkit's headers get its vector types.
#ifdef WITH_TOOLKIT
#include <vector_functions.h>
#else
struct alignas(16) uint4 { unsigned x, y, z, w; };
#endif

#define __global__ __attribute__((used))
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
// A launch runs on one thread of the host, one block after another.
#define __shared__ static thread_local

constexpr int warpSize = WARP_THREADS;

template <typename To, typename From> inline To same_bits(From from) {
    return __builtin_bit_cast(To, from);
}
inline unsigned __float_as_uint(float x) { return same_bits<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return same_bits<float>(x); }
inline long long __double_as_longlong(double x) { return same_bits<long long>(x); }
inline double __longlong_as_double(long long x) { return same_bits<double>(x); }

// Threads take turns only at barriers, so nothing else can come between a load and a store.
template <typename T, typename X> inline T atomicMin(T* at, X x) {
    return std::exchange(*at, (T)x < *at ? x : *at);
}

template <typename T, typename X> inline T atomicMax(T* at, X x) {
    return std::exchange(*at, (T)x > *at ? x : *at);
}
template <typename T, typename X> inline T atomicAdd(T* at, X x) { return std::exchange(*at, *at + x); }

template <typename T> inline T __shfl_xor_sync(unsigned, T x, int lanes, int = warpSize) {
    unsigned long long bits = 0;
    memcpy(&bits, &x, sizeof x);
    bits = swap_in_warp(bits, lanes);
    memcpy(&x, &bits, sizeof x);
    return x;
}

// A kernel with a copy of its arguments.
template <typename... Parameters> struct Call {
    void (*kernel)(Parameters...);
    std::tuple<Parameters...> arguments;
};

template <typename... Parameters> Bound* bind(void (*kernel)(Parameters...), void** given) {
    Call<Parameters...> call{kernel, {}};
    std::apply([&](auto&... each) { (memcpy(&each, *given++, sizeof each), ...); }, call.arguments);
    const auto run = [](const void* bytes) {
        const auto* call = (const Call<Parameters...>*)bytes;
        std::apply(call->kernel, call->arguments);
    };
    return new_bound(run, &call, sizeof call);
}

#define EXPORT_KERNEL(name) \
    extern "C" Bound* bind_##name(void** given) { return bind(name, given); }
