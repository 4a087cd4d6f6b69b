//! A strict test double of NCCL, which runs on the test double of the CUDA driver.
//!
//! It checks that a program keeps NCCL's rules. A pass on it is not a pass on NCCL, and its timings
//! mean nothing. It reports version 2.99.0, or the code in `STAYPUT_DOUBLE_NCCL_VERSION`. To load
//! it, put a symlink `libnccl.so.2` to `libstayput_nccl_double.so` beside the driver double's.
//!
//! # What it models
//!
//! 1. **Init** waits for all ranks, and fails on each if two are on one GPU.
//! 2. **A non-blocking call** returns `ncclInProgress`, and its kernel reaches the stream later.
//!    Another call on the communicator meanwhile is an error, which the communicator keeps.
//! 3. **Connections are lazy.** The first send to a peer, receive from a peer or collective stays
//!    in progress, with an idle stream, until the other side has issued its own.
//! 4. **Operations match by order alone**: sends with receives for each pair, and collectives with
//!    collectives. Ranks that group their collectives differently hang, since NCCL sorts a group's
//!    and picks their algorithm together. Given too many bytes, a rank silently drops the rest. Given
//!    too few, it hangs.
//! 5. **A send holds its stream** until its receive has run, and a collective until every rank's
//!    has started. The operations of one group progress together.
//! 6. **A device runs one group at a time** in each process, in the order of their launches,
//!    whatever their communicators and streams.
//! 7. **A dead or aborted peer is not noticed.** The wait for it lasts until `ncclCommAbort`.
//! 8. **An abort** returns once the communicator's kernels have ended, so it waits for whatever is
//!    ahead of them. Using the communicator afterwards aborts the process.
//! 9. **It listens on TCP**, even within one host: for each id and each communicator, on the interface
//!    that `NCCL_SOCKET_IFNAME` gives at the first call, or else on one that is not loopback. A rank
//!    that cannot reach another keeps trying.
//! 10. **RAS** has a listener too, unless `NCCL_RAS_ENABLE` is 0 at the first init. Its port is any.
//! 11. **A communicator takes RDMA** unless `NCCL_IB_DISABLE` is 1, or its network is `Socket` by
//!     `NCCL_NET` or else by its configuration. That is only counted.
//! 12. **A launch fails** if there are several ranks and `/dev/shm` has under 34 MB free. The last
//!     warning does not say why.
//!
//! Device memory is reached by `cuMemcpyDtoDAsync`, to and from pinned memory.
//!
//! # What it does not model
//!
//! Groups over several communicators or streams, init inside a group, the orderly end of a
//! communicator, and sends that finish before their receives start, as small real ones may.
//!
//! # Hooks
//!
//! Extra C functions serve tests. Each concerns the calling process, and an unknown name aborts it.
//!
//! - `u64 stayput_nccl_double_calls(const char* function)` counts calls, failed ones included.
//! - `u64 stayput_nccl_double_communicators()` counts those that are live.
//! - `u64 stayput_nccl_double_largest_group()` gives the most operations in one group so far.
//! - `u64 stayput_nccl_double_ras_ports()` and `u64 stayput_nccl_double_rdma_users()` count RAS's
//!   listeners, and the communicators so far that took RDMA.
//! - `void stayput_nccl_double_fail(const char* function, i32 code, u32 after, u32 times)` lets
//!   `after` calls through, then makes `times` calls return `code` and do nothing. The name
//!   `kernel` makes running groups hang with `code` as their communicator's asynchronous error.
//! - `void stayput_nccl_double_stall(const char* point)` holds up the next to reach a point:
//!   `launch` (in progress, with an idle stream), `kernel` (on the stream, with nothing moved) or
//!   `abort` (with nothing released). An abort ends its communicator's `launch` or `kernel` stall.
//! - `u64 stayput_nccl_double_stalled()` counts those that are held up now.
//! - `void stayput_nccl_double_release()` ends every stall, and those not yet reached.

mod api;
mod communicator;
mod device;
mod error;
mod hooks;
mod kernel;
mod mesh;
mod network;
mod reduce;
