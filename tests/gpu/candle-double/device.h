// What candle's kernels use of CUDA, besides what the project's own do.

#pragma once

#include <algorithm>
#include <cstdint>

using std::isnan, std::signbit;

template <typename T> inline T min(T a, T b) { return b < a ? b : a; }
template <typename T> inline T max(T a, T b) { return a < b ? b : a; }

inline double normcdf(double x) { return 0.5 * erfc(-x / sqrt(2.0)); }
inline float normcdff(float x) { return normcdf(x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }

template <typename T, typename X> inline T atomicCAS(T* at, T old, X x) {
    return std::exchange(*at, *at == old ? x : *at);
}

inline int __float_as_int(float x) { return same_bits<int>(x); }
inline float __int_as_float(int x) { return same_bits<float>(x); }
