//! A strict test double of the CUDA driver library, for machines with no GPU.
//!
//! It checks that a program keeps the driver's rules. A pass on it is not a pass on a GPU, and
//! its timings mean nothing. Its devices are named "Stayput test double".
//!
//! # Loading it
//!
//! Make symlinks `libcuda.so.1` and `libcuda.so` to `libstayput_cuda_double.so`, and start the program with the
//! symlinks' directory first on `LD_LIBRARY_PATH`. These settings are read at the first call, and
//! a malformed one aborts the process:
//!
//! | Variable | Default | Meaning |
//! |---|---|---|
//! | `STAYPUT_DOUBLE_DEVICES` | 2 | Devices on the machine, up to 255 |
//! | `STAYPUT_DOUBLE_MEMORY_BYTES` | 8 GiB | Memory of each device |
//! | `STAYPUT_DOUBLE_DRIVER_VERSION` | 13000 | The version reported; it limits the PTX version |
//! | `STAYPUT_DOUBLE_PEER_ACCESS` | 1 | 0 keeps devices from mapping each other's memory |
//! | `STAYPUT_DOUBLE_COMPUTE_CAPABILITY` | 90 | It limits the target of PTX |
//! | `STAYPUT_DOUBLE_REGISTERS_READ_ONLY` | 1 | 0 refuses to register host memory read-only, as a B300 does |
//! | `STAYPUT_DOUBLE_SLICES` | 0 | 1 makes the devices MIG slices, to which the old `cuDeviceGetUuid` gives one UUID |
//! | `STAYPUT_DOUBLE_MAPPING_WAITS` | 0 | 1 makes `cuMemSetAccess` and `cuMemUnmap` wait for the current context's work |
//! | `STAYPUT_DOUBLE_KERNELS` | none | Folders, with colons between, that have each `NAME.ptx` that may be run, and its `NAME.so` |
//! | `STAYPUT_DOUBLE_LATENESS_US` | 500 | The least time from queueing work to running it |
//!
//! Two extra C functions serve tests. Both name a driver function without its `_v2`.
//!
//! - `u64 stayput_double_calls(const char* name)` counts this process's calls, failed ones
//!   included. An unknown name gives `u64::MAX`.
//! - `void stayput_double_fail(const char* name, i32 code, u32 after, u32 times)` lets `after`
//!   more calls through, then makes `times` calls return `code` and do nothing. It replaces the
//!   function's earlier plan. The error is never sticky. An unknown name aborts the process.
//!
//! # What it models
//!
//! Each broken rule is explained on standard error.
//!
//! 1. **Devices** have the same UUIDs in every process. `cuInit` reads `CUDA_VISIBLE_DEVICES`.
//!    A hidden device's memory can be imported only with peer access. Without it the import gives
//!    `CUDA_ERROR_INVALID_DEVICE`.
//! 2. **Device pointers** crash a host that touches them, unless a kernel is using them. The first 8 MiB of a new allocation
//!    hold garbage. No address or handle is issued twice, so a stale one is always caught.
//! 3. **Streams run late.** Each operation is held for one to three times the lateness after it is
//!    queued, so streams overtake each other. To decide such a race, queue `spin` first, or a host
//!    function that blocks. A host function may not call the driver, and is dropped after a fault.
//! 4. **Pointers are resolved when work runs.** A copy of a range that is unmapped at the call
//!    gives `CUDA_ERROR_INVALID_VALUE`. Work on memory that has gone since, or that its device may
//!    not read or write, raises `CUDA_ERROR_ILLEGAL_ADDRESS`. No call that frees or unmaps waits.
//! 5. **A fault is sticky.** The context drops its queued work and fails every call until its last
//!    release. Only device queries and the calls that choose the current context still work. The
//!    last release drops queued work too, and frees all but virtual memory.
//! 6. **Queueing needs the stream's context to be current**, which is more than the real driver
//!    asks. The exceptions are `cuMemFreeAsync` and `cuMemcpyPeerAsync`, which cudarc calls under
//!    other contexts. Querying, awaiting and destroying a stream or an event need no current
//!    context, nor does virtual memory.
//! 7. **Pinned host memory** is touched when the copy runs. A copy from pageable memory is staged
//!    at the call and lands late. A copy to pageable memory is done when the call returns.
//! 8. **Virtual memory** lives while any process holds a handle, a mapping or a descriptor. An
//!    imported handle cannot be exported again. A legacy IPC view faults once its exporter has
//!    freed the memory or died.
//! 9. **Kernels** are their own sources, compiled for the host by `host/compile`, on
//!    one-dimensional grids. Each load and store is checked for its mapping, its access and its
//!    alignment. Threads run in turn, and change over only at barriers and shuffles.
//! 10. **Registered host memory** has another address on the device, which alone can reach it.
//!     Registered ranges may not overlap, and must be writable unless they are registered read-only.
//!
//! # What it does not model
//!
//! - Running PTX, or checking more of it than its version, target and entry names.
//! - Memory pressure between processes. Each is charged only for what it allocated and still holds.
//! - Contexts other than the primary ones, IPC events, graphs, managed memory, explicit
//!   pools and `cuCtxEnablePeerAccess`.
//! - A full launch queue, and the other waits that the real driver may add to any call.
//! - `cuGetProcAddress` beyond what UCX asks of it, so the CUDA runtime and NCCL cannot run on it.
//! - NVML, dma_buf and fabric handles. UCX does without them, if `libnvidia-ml.so.1` is one more symlink.
//! - The late copies of registered host memory, which is copied as pageable memory is.

mod api;
mod context;
mod devices;
mod driver;
mod error;
mod ffi;
mod kernels;
mod memory;
mod on_host;
mod probe;
mod queue;
mod region;
mod settings;
mod space;
mod window;
