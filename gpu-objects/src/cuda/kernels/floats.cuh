// Floats to and from f32. Each gives the bits that the host's conversion gives, for a NaN too,
// which the GPU's own instructions do not. All round to the nearest even.

struct f16 { u16 bits; };
struct bf16 { u16 bits; };

#define F32_INFINITY 0x7f800000u
#define F32_QUIET 0x00400000u

__device__ inline float to_f32(float x) { return x; }

__device__ inline float to_f32(bf16 x) {
    const u32 bits = (u32)x.bits << 16;
    return __uint_as_float((bits & 0x7fffffff) > F32_INFINITY ? bits | F32_QUIET : bits);
}

__device__ inline float to_f32(f16 x) {
    const u32 sign = (u32)(x.bits & 0x8000) << 16, size = x.bits & 0x7fff, moved = size << 13;
    // The product moves the exponent's bias by 112, and makes subnormal numbers normal.
    const u32 finite = __float_as_uint(__uint_as_float(moved) * __uint_as_float((127 + 112) << 23));
    const u32 other = F32_INFINITY | moved | (size > 0x7c00 ? F32_QUIET : 0);
    return __uint_as_float(sign | (size < 0x7c00 ? finite : other));
}

__device__ inline float to_f32(double x) {
    const u64 bits = __double_as_longlong(x);
    const u32 sign = (u32)(bits >> 63) << 31, payload = (u32)(bits >> 29) & 0x7fffff;
    return x == x ? (float)x : __uint_as_float(sign | F32_INFINITY | F32_QUIET | payload);
}

template <typename T> __device__ inline T from_f32(float x);

template <> __device__ inline float from_f32(float x) { return x; }

template <> __device__ inline bf16 from_f32(float x) {
    const u32 bits = __float_as_uint(x);
    const u32 rounded = x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | F32_QUIET;
    return {(u16)(rounded >> 16)};
}

template <> __device__ inline f16 from_f32(float x) {
    const u32 bits = __float_as_uint(x), size = bits & 0x7fffffff;
    u32 half = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    // Below 2^-14. In a sum with one half, the last bit is worth the least f16.
    if (size < 0x38800000) half = __float_as_uint(__uint_as_float(size) + 0.5f) - 0x3f000000;
    // From 65520 on.
    if (size >= 0x477ff000) half = 0x7c00;
    if (size > F32_INFINITY) half = 0x7e00 | (size >> 13 & 0x3ff);
    return {(u16)((bits >> 16 & 0x8000) | half)};
}

template <> __device__ inline double from_f32(float x) {
    const u64 bits = __float_as_uint(x);
    const u64 nan = bits >> 31 << 63 | 0x7ff8ull << 48 | (bits & 0x7fffff) << 29;
    return x == x ? (double)x : __longlong_as_double(nan);
}
