//! What the loaded driver is: a real one, the test double, or none.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char};
use std::sync::LazyLock;

use libloading::Library;
use stayput::Device;
use stayput::cuda::cudarc::driver::sys;

use crate::kernels::PTX_VARIABLE;

/// `CUDA_ERROR_UNKNOWN`, which is not sticky.
pub const UNKNOWN: i32 = 999;

static DRIVER: LazyLock<Library> = LazyLock::new(|| {
    // SAFETY: the driver's initialisers are safe to run, and it is never unloaded.
    unsafe { Library::new("libcuda.so.1") }.unwrap()
});

/// Says so, and gives `false`.
pub fn skip(reason: &str) -> bool {
    crate::support::skip(reason);
    false
}

/// Whether the test can run. Once the kernels have been given, having no GPU at all is a failure.
pub fn has_gpus(count: usize) -> bool {
    if std::env::var_os(PTX_VARIABLE).is_none() {
        return skip("it needs a CUDA driver or its double, and compiled kernels; use tests/run");
    }
    Device::discover("cuda").unwrap().len() >= count || skip(&format!("it needs {count} GPUs"))
}

fn is_double() -> bool {
    "cuda".parse::<Device>().unwrap().info().unwrap().name() == "Stayput test double"
}

/// Whether the test can run, given that it counts driver calls or injects faults.
pub fn has_double() -> bool {
    has_gpus(1) && (is_double() || skip("it needs the driver double"))
}

/// How often this process has called a function of the double.
pub fn calls(function: &str) -> u64 {
    let name = CString::new(function).unwrap();
    // SAFETY: the double exports this function with this signature.
    let count = unsafe {
        let calls =
            DRIVER.get::<unsafe extern "C" fn(*const c_char) -> u64>(b"stayput_double_calls\0");
        calls.unwrap()(name.as_ptr())
    };
    assert_ne!(count, u64::MAX, "the double has no {function}");
    count
}

/// Makes the next calls of a function of the double fail.
pub fn fail(function: &str, code: i32, times: u32) {
    let name = CString::new(function).unwrap();
    // SAFETY: the double exports this function with this signature.
    unsafe {
        let fail = DRIVER
            .get::<unsafe extern "C" fn(*const c_char, i32, u32, u32)>(b"stayput_double_fail\0");
        fail.unwrap()(name.as_ptr(), code, 0, times);
    }
}

/// Whether work is queued on the current device's stream.
pub fn is_busy() -> bool {
    let stream = stayput::cuda::stream(Device::current()).unwrap();
    // SAFETY: the stream is live.
    unsafe { sys::cuStreamQuery(stream.cu_stream()) == sys::CUresult::CUDA_ERROR_NOT_READY }
}
