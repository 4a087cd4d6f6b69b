//! Devices, contexts, and the functions for tests.

use std::ffi::{CStr, c_char};
use std::ptr::null_mut;

use cudarc::driver::{CudaContext, result, sys};

use crate::support::{isolated, stream_on};

#[test]
fn only_the_version_is_available_before_init() {
    isolated(&[("STAYPUT_DOUBLE_DRIVER_VERSION", "12040")], || {
        assert_eq!(get!(cuDriverGetVersion()), 12040);
        fails!(CUDA_ERROR_NOT_INITIALIZED, cuDeviceGetCount(&mut 0));
        let context = CudaContext::new(1).unwrap();
        assert_eq!(context.name().unwrap(), "Stayput test double");
        assert_eq!(context.total_mem().unwrap(), 8 << 30);
        let missing = CudaContext::new(2).unwrap_err();
        assert_eq!(missing.error_name().unwrap(), c"CUDA_ERROR_INVALID_DEVICE");
    });
}

#[test]
fn visible_devices_are_chosen_by_index_or_uuid() {
    let on = |list| [("STAYPUT_DOUBLE_DEVICES", "3"), ("CUDA_VISIBLE_DEVICES", list)];
    for (list, expected) in [
        ("2,0", &[2, 0][..]),
        ("1,-1,0", &[1]),
        ("0,3,1", &[0]),
        ("GPU-d00b1e02-57a7-4907-8e57-c0ffee000002,GPU-d00b1e01", &[2, 1]),
        ("GPU-d00b1e01,GPU-d00b,GPU-d00b1e00", &[1]),
    ] {
        isolated(&on(list), || {
            let ordinals = 0..CudaContext::device_count().unwrap();
            let places: Vec<_> =
                ordinals.map(|i| result::device::get_uuid(i).unwrap().bytes[15]).collect();
            assert_eq!(places, expected);
        });
    }
    for list in ["", "none", "GPU-d00b"] {
        isolated(&on(list), || fails!(CUDA_ERROR_NO_DEVICE, cuInit(0)));
    }
    isolated(&on("1,1"), || fails!(CUDA_ERROR_INVALID_DEVICE, cuInit(0)));
}

#[test]
fn work_needs_its_own_context_on_its_own_thread() {
    isolated(&[], || {
        let (first, second) = (stream_on(0), stream_on(1));
        let pointer = get!(cuMemAlloc_v2(8));
        fails!(CUDA_ERROR_INVALID_CONTEXT, cuMemsetD8Async(pointer, 0, 8, first.cu_stream()));
        let elsewhere = || fails!(CUDA_ERROR_INVALID_CONTEXT, cuMemAlloc_v2(&mut 0, 8));
        std::thread::spawn(elsewhere).join().unwrap();

        let event = get!(cuEventCreate(0));
        ok!(cuCtxPushCurrent_v2(first.context().cu_ctx()));
        fails!(CUDA_ERROR_INVALID_HANDLE, cuEventRecord(event, first.cu_stream()));
        ok!(cuStreamWaitEvent(first.cu_stream(), event, 0));
        ok!(cuCtxPopCurrent_v2(null_mut()));
        assert_eq!(get!(cuCtxGetDevice()), 1);
        drop(second);
        fails!(CUDA_ERROR_CONTEXT_IS_DESTROYED, cuEventQuery(event));
    });
}

#[test]
fn calls_are_counted_and_faults_injected() {
    fn symbol<F: Copy>(name: &str) -> F {
        // SAFETY: both callers give the documented signature.
        unsafe { *sys::culib().get::<F>(name).unwrap() }
    }
    isolated(&[], || {
        let calls: extern "C" fn(*const c_char) -> u64 = symbol("stayput_double_calls");
        let fail: extern "C" fn(*const c_char, i32, u32, u32) = symbol("stayput_double_fail");
        let calls = |name: &CStr| calls(name.as_ptr());
        let _stream = stream_on(0);
        assert_eq!((calls(c"cuMemAlloc"), calls(c"cuMemAloc")), (0, u64::MAX));
        fail(c"cuMemAlloc".as_ptr(), 2, 1, 2);
        let codes = [(); 4].map(|()| code!(cuMemAlloc_v2(&mut 0, 8)) as i32);
        assert_eq!((codes, calls(c"cuMemAlloc")), ([0, 2, 2, 0], 4));
    });
}
