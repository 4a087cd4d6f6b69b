//! Starts test processes on the doubles, and runs ranks as threads, each on a device of its own.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::process::Command;
use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use bytemuck::Pod;
use stayput_gpu_objects::{CollectiveBackend, Communicator, Device, Operation, Region, RegionMut};

pub const ROLE: &str = "DOUBLE_TEST_ROLE";

/// A command that runs the current test again, as `role`.
pub fn rerun(role: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env(ROLE, role);
    command
}

/// Runs `body` in a process of its own. A test may call this once for each set of `settings`.
pub fn isolated(settings: &[(&str, &str)], body: impl FnOnce()) {
    let this = format!("{settings:?}");
    if let Ok(role) = std::env::var(ROLE) {
        if role == this {
            let nccl = std::env::var_os("STAYPUT_NCCL_LIBRARY").map(Into::into);
            stayput_gpu_objects::LibraryPaths { nccl, nixl: None }.set_for_process();
            body();
        }
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    for (name, link) in [("cuda", "libcuda.so"), ("cuda", "libcuda.so.1"), ("nccl", "libnccl.so.2")]
    {
        let file = format!("libstayput_{name}_double.so");
        let library = std::env::current_exe().unwrap().with_file_name(file);
        std::os::unix::fs::symlink(library, folder.path().join(link)).unwrap();
    }
    let inherited = std::env::var("LD_LIBRARY_PATH").unwrap_or_default();
    let output = rerun(&this)
        .env("LD_LIBRARY_PATH", format!("{}:{inherited}", folder.path().display()))
        .env_remove("CUDA_VISIBLE_DEVICES")
        .env_remove("STAYPUT_NCCL_LIBRARY")
        .envs([("STAYPUT_DOUBLE_DEVICES", "4"), ("STAYPUT_DOUBLE_LATENESS_US", "20")])
        .env("NCCL_SOCKET_IFNAME", "=lo")
        .envs(settings.iter().copied())
        .output()
        .unwrap();
    let passed = String::from_utf8_lossy(&output.stdout).contains("1 passed");
    assert!(passed, "{this}\n{}", String::from_utf8_lossy(&output.stderr));
}

/// A function of the double.
///
/// # Safety
///
/// `F` must be its type.
pub unsafe fn function<F: Copy>(name: &str) -> F {
    static DOUBLE: LazyLock<libloading::Library> =
        // SAFETY: the double has no initialisers.
        LazyLock::new(|| unsafe { libloading::Library::new("libnccl.so.2") }.unwrap());
    // SAFETY: the caller's promise.
    *unsafe { DOUBLE.get(name) }.unwrap()
}

macro_rules! hooks {
    ($($name:ident($($argument:ident: $type:ty => $c:ty = $value:expr),*) -> $result:ty;)*) => {$(
        pub fn $name($($argument: $type),*) -> $result {
            let name = concat!("stayput_nccl_double_", stringify!($name));
            // SAFETY: the double documents this signature.
            unsafe { function::<unsafe extern "C" fn($($c),*) -> $result>(name)($($value),*) }
        }
    )*};
}

hooks! {
    calls(name: &CStr => *const c_char = name.as_ptr()) -> u64;
    communicators() -> u64;
    largest_group() -> u64;
    fail(
        name: &CStr => *const c_char = name.as_ptr(),
        code: i32 => i32 = code,
        after: u32 => u32 = after,
        times: u32 => u32 = times
    ) -> ();
    stall(point: &CStr => *const c_char = point.as_ptr()) -> ();
    stalled() -> u64;
    release() -> ();
}

pub fn gpu(index: usize) -> Device {
    format!("cuda:{index}").parse().unwrap()
}

pub fn nccl() -> &'static dyn CollectiveBackend {
    gpu(0).backend().unwrap().collective_backend().unwrap()
}

/// Becomes true after `limit`.
pub fn after(limit: Duration) -> impl Fn() -> bool + Sync {
    let start = Instant::now();
    move || start.elapsed() > limit
}

/// For a wait that must end by itself.
pub fn patient() -> impl Fn() -> bool + Sync {
    after(Duration::from_secs(60))
}

/// For a wait that must never end by itself.
pub fn impatient() -> impl Fn() -> bool + Sync {
    after(Duration::from_millis(300))
}

pub fn until(condition: impl Fn() -> bool) {
    let too_long = patient();
    while !condition() {
        assert!(!too_long(), "the condition never held");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Runs `body` for all items at once.
pub fn each<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    body: impl Fn(usize, T) -> R + Sync,
) -> Vec<R> {
    thread::scope(|scope| {
        let body = &body;
        let start = |(index, item)| scope.spawn(move || body(index, item));
        let threads: Vec<_> = items.into_iter().enumerate().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub fn group(size: usize) -> Vec<Box<dyn Communicator>> {
    let id = nccl().rendezvous(gpu(0)).unwrap();
    each(0..size, |rank, _| nccl().join(gpu(rank), &id, rank, size, &patient()).unwrap())
}

/// Two ranks that are connected both ways.
pub fn pair() -> Vec<Box<dyn Communicator>> {
    each(group(2), |rank, mut comm| {
        let mut both = [send(rank, 1 - rank, &[0u8]), receive(rank, 1 - rank, 1)];
        comm.run(&mut both, &patient()).unwrap();
        comm
    })
}

pub fn room(rank: usize, len_bytes: usize) -> RegionMut {
    RegionMut::allocate(gpu(rank), len_bytes).unwrap()
}

pub fn filled<T: Pod>(rank: usize, values: &[T]) -> Region {
    let mut region = room(rank, size_of_val(values));
    region.write(0, bytemuck::cast_slice(values)).unwrap();
    region.freeze()
}

pub fn send<T: Pod>(rank: usize, to: usize, values: &[T]) -> Operation {
    Operation::Send { to, source: filled(rank, values) }
}

pub fn receive(rank: usize, from: usize, len_bytes: usize) -> Operation {
    Operation::Receive { from, target: room(rank, len_bytes) }
}

/// What is in an operation's target.
pub fn result<T: Pod>(operation: &Operation) -> Vec<T> {
    let (Operation::Receive { target, .. }
    | Operation::BroadcastFrom { target, .. }
    | Operation::AllReduce { target, .. }
    | Operation::Reduce { target: Some(target), .. }
    | Operation::AllGather { target, .. }
    | Operation::ReduceScatter { target, .. }) = operation
    else {
        panic!("{operation:?} has no target")
    };
    let mut values = vec![T::zeroed(); target.len_bytes() / size_of::<T>()];
    if !values.is_empty() {
        target.as_region().read(0, bytemuck::cast_slice_mut(&mut values)).unwrap();
    }
    values
}

#[track_caller]
pub fn assert_fails<T>(outcome: Result<T, impl ToString>, text: &str) {
    let error = outcome.err().expect("it succeeded").to_string();
    assert!(error.contains(text), "{error}");
}
