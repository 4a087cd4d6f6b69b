//! Starts test processes, and wraps the calls that many tests make.

use std::ffi::c_void;
use std::process::Command;
use std::ptr::null_mut;
use std::sync::{Arc, mpsc};

use cudarc::driver::{CudaContext, CudaStream, sys};

pub const KERNELS: &str = "STAYPUT_DOUBLE_KERNELS";
pub const GRANULE: usize = 2 << 20;
pub const READ: sys::CUmemAccess_flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ;
pub const WRITE: sys::CUmemAccess_flags =
    sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
pub const DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// The part that this process plays in its test, unless it is the test runner.
pub fn role() -> Option<String> {
    std::env::var("DOUBLE_TEST_ROLE").ok()
}

/// A command that runs the current test again, as `role`.
pub fn rerun(role: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap()]);
    command.arg("--nocapture").env("DOUBLE_TEST_ROLE", role);
    command
}

/// Runs the current test again with the double as its driver.
pub fn run_on_double(role: &str, settings: &[(&str, &str)]) -> std::process::Output {
    let directory = tempfile::tempdir().unwrap();
    let library = std::env::current_exe().unwrap().with_file_name("libstayput_cuda_double.so");
    assert!(library.exists(), "{library:?} was not built");
    std::os::unix::fs::symlink(library, directory.path().join("libcuda.so")).unwrap();
    let inherited = std::env::var("LD_LIBRARY_PATH").unwrap_or_default();
    let mut command = rerun(role);
    command.env("LD_LIBRARY_PATH", format!("{}:{inherited}", directory.path().display()));
    for (name, _) in std::env::vars() {
        if name == "CUDA_VISIBLE_DEVICES"
            || (name.starts_with("STAYPUT_DOUBLE_") && name != KERNELS)
        {
            command.env_remove(name);
        }
    }
    command.envs(settings.iter().copied()).output().unwrap()
}

/// Runs `body` in a process of its own. A test may call this once for each set of `settings`.
pub fn isolated(settings: &[(&str, &str)], body: impl FnOnce()) {
    let this = format!("{settings:?}");
    match role() {
        Some(role) if role == this => body(),
        Some(_) => {}
        None => {
            let output = run_on_double(&this, settings);
            let passed = String::from_utf8_lossy(&output.stdout).contains("1 passed");
            assert!(passed, "{this}\n{}", String::from_utf8_lossy(&output.stderr));
        }
    }
}

/// A new non-blocking stream, whose context becomes current.
pub fn stream_on(ordinal: usize) -> Arc<CudaStream> {
    CudaContext::new(ordinal).unwrap().new_stream().unwrap()
}

/// Holds up a stream until the result is dropped.
pub fn hold(stream: sys::CUstream) -> mpsc::Sender<()> {
    unsafe extern "C" fn wait(receiver: *mut c_void) {
        // SAFETY: this is the box from below, and a host function runs at most once.
        let _ = unsafe { Box::from_raw(receiver.cast::<mpsc::Receiver<()>>()) }.recv();
    }
    let (sender, receiver) = mpsc::channel();
    ok!(cuLaunchHostFunc(stream, Some(wait), Box::into_raw(Box::new(receiver)).cast()));
    sender
}

pub fn byte_at(pointer: u64, stream: sys::CUstream) -> u8 {
    let mut byte = 0u8;
    ok!(cuMemcpyDtoHAsync_v2((&raw mut byte).cast(), pointer, 1, stream));
    byte
}

fn location(id: i32) -> sys::CUmemLocation {
    let kind = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32;
    // SAFETY: it is a type and an index under every release of CUDA, whatever their names.
    unsafe { std::mem::transmute([kind, id]) }
}

pub fn properties(ordinal: i32) -> sys::CUmemAllocationProp {
    sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: DESCRIPTOR,
        location: location(ordinal),
        win32HandleMetaData: null_mut(),
        allocFlags: sys::CUmemAllocationProp_st__bindgen_ty_1 {
            compressionType: 0,
            gpuDirectRDMACapable: 1,
            usage: 0,
            reserved: [0; 4],
        },
    }
}

pub fn grant(ordinal: i32, flags: sys::CUmemAccess_flags) -> sys::CUmemAccessDesc {
    sys::CUmemAccessDesc { location: location(ordinal), flags }
}

/// One exportable granule.
pub fn create(ordinal: i32) -> u64 {
    get!(cuMemCreate(GRANULE, &properties(ordinal), 0))
}

/// Maps a granule for one device.
pub fn map(handle: u64, ordinal: i32, flags: sys::CUmemAccess_flags) -> u64 {
    let pointer = get!(cuMemAddressReserve(GRANULE, 0, 0, 0));
    ok!(cuMemMap(pointer, GRANULE, 0, handle, 0));
    ok!(cuMemSetAccess(pointer, GRANULE, &grant(ordinal, flags), 1));
    pointer
}
