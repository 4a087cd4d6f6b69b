// What `run.cpp` offers to kernels.

#pragma once

#include <cstddef>

constexpr unsigned WARP_THREADS = 32;

struct Index { unsigned x, y, z; };
extern __thread Index threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads();
void __nanosleep(unsigned nanoseconds);
unsigned long long host_clock_ns();
// Gives the value of the lane whose number differs from the caller's in the bits of `lanes`.
unsigned long long swap_in_warp(unsigned long long value, unsigned lanes);

// One launch: a function, and a copy of the bytes that it takes.
struct Bound;
Bound* new_bound(void (*run)(const void*), const void* bytes, size_t len);
