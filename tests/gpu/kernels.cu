// Kernels for the device tests. They need no headers, so NVRTC compiles them as they are.

__device__ static unsigned long long first_index() {
    return (unsigned long long)blockIdx.x * blockDim.x + threadIdx.x;
}

__device__ static unsigned long long grid_stride() {
    return (unsigned long long)gridDim.x * blockDim.x;
}

__device__ static unsigned long long clock_ns() {
#ifdef __CUDACC__
    unsigned long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
#else
    return host_clock_ns();
#endif
}

// out[i] = value
extern "C" __global__ void fill(float* out, float value, unsigned long long n) {
    for (unsigned long long i = first_index(); i < n; i += grid_stride()) {
        out[i] = value;
    }
}

// out[i] = in[i] * scale + add, rounded once whatever the compiler's options. `in` may equal `out`.
extern "C" __global__ void scale_add(const float* in, float* out, float scale, float add,
                                     unsigned long long n) {
    for (unsigned long long i = first_index(); i < n; i += grid_stride()) {
        out[i] = fmaf(in[i], scale, add);
    }
}

// Holds up its stream.
extern "C" __global__ void spin(unsigned long long nanoseconds) {
    unsigned long long start = clock_ns();
    while (clock_ns() - start < nanoseconds) {
        __nanosleep(1000000);
    }
}

// Leaves its context with a sticky CUDA_ERROR_ILLEGAL_ADDRESS. The compiler may delete a store
// through a null pointer, but not this one.
extern "C" __global__ void fault() {
    *(volatile int*)8 = 1;
}
