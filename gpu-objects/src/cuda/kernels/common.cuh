// What the runtime's kernels share. They need no other header, so NVRTC compiles them as they are.
// After a change to any of them, run `tests/gpu/compile-kernels --update DIR` to refresh the PTX.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;

// Every kernel is launched with blocks of this many threads.
#define BLOCK_THREADS 256

__device__ inline u64 first_index() { return (u64)blockIdx.x * BLOCK_THREADS + threadIdx.x; }

__device__ inline u64 grid_threads() { return (u64)gridDim.x * BLOCK_THREADS; }
