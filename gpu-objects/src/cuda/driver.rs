//! Finding `libcuda.so.1`, and the table of its functions.
//!
//! The runtime calls the driver through this table alone. So it does not depend on which release of
//! CUDA a program's other crates select, or on how they link it. Handles and enums are plain
//! numbers here, since a later driver may return values that no enum of today has.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::ManuallyDrop;
use std::sync::LazyLock;
use std::{fmt, ptr};

use crate::Unavailable;

/// A `CUdeviceptr`.
pub(super) type Address = u64;
/// A context, stream, event, module or function.
pub(super) type Handle = usize;

pub(super) const OUT_OF_MEMORY: c_uint = 2;
pub(super) const NO_DEVICE: c_uint = 100;
pub(super) const NOT_READY: c_uint = 600;

const OLDEST: (i32, i32) = (12, 0);

/// A `CUmemLocation`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Location {
    pub kind: c_uint,
    pub ordinal: c_int,
}

/// A `CUmemAllocationProp`.
#[repr(C)]
pub(super) struct Properties {
    pub kind: c_uint,
    pub handle_types: c_uint,
    pub location: Location,
    pub windows_metadata: usize,
    pub compression: u8,
    pub is_rdma_capable: u8,
    pub unused: [u8; 6],
}

/// A `CUmemAccessDesc`.
#[repr(C)]
pub(super) struct Grant {
    pub location: Location,
    pub access: c_uint,
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(super) struct Driver {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> c_uint,)*
        }

        impl Driver {
            fn resolve(file: &libloading::Library) -> Result<Self, Unavailable> {
                let missing = |name| format!("libcuda.so.1 has no {name}; reinstall NVIDIA's driver");
                // SAFETY: each signature is that of `cuda.h`, and the file is never unloaded.
                Ok(unsafe {
                    Self {$(
                        $name: *file.get(stringify!($name)).map_err(|_| missing(stringify!($name)))?,
                    )*}
                })
            }
        }
    };
}

functions! {
    cuInit(c_uint);
    cuGetErrorName(c_uint, *mut *const c_char);

    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetName(*mut c_char, c_int, c_int);
    cuDeviceGetUuid_v2(*mut [u8; 16], c_int);
    cuDeviceTotalMem_v2(*mut usize, c_int);
    cuDeviceGetAttribute(*mut c_int, c_uint, c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    cuCtxSetCurrent(Handle);
    cuCtxSynchronize();

    cuStreamCreate(*mut Handle, c_uint);
    cuStreamDestroy_v2(Handle);
    cuStreamQuery(Handle);
    cuStreamSynchronize(Handle);
    cuStreamWaitEvent(Handle, Handle, c_uint);
    cuEventCreate(*mut Handle, c_uint);
    cuEventDestroy_v2(Handle);
    cuEventRecord(Handle, Handle);
    cuEventQuery(Handle);
    cuEventSynchronize(Handle);

    cuMemGetAllocationGranularity(*mut usize, *const Properties, c_uint);
    cuMemCreate(*mut u64, usize, *const Properties, u64);
    cuMemRelease(u64);
    cuMemAddressReserve(*mut Address, usize, usize, Address, u64);
    cuMemAddressFree(Address, usize);
    cuMemMap(Address, usize, usize, u64, u64);
    cuMemUnmap(Address, usize);
    cuMemSetAccess(Address, usize, *const Grant, usize);
    cuMemExportToShareableHandle(*mut c_int, u64, c_uint, u64);
    cuMemImportFromShareableHandle(*mut u64, usize, c_uint);

    cuMemHostAlloc(*mut *mut u8, usize, c_uint);
    cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    cuMemHostUnregister(*mut c_void);
    cuMemHostGetDevicePointer_v2(*mut Address, *mut c_void, c_uint);

    cuMemcpyDtoDAsync_v2(Address, Address, usize, Handle);
    cuMemcpyDtoHAsync_v2(*mut u8, Address, usize, Handle);
    cuMemcpyHtoDAsync_v2(Address, *const u8, usize, Handle);

    cuModuleLoadData(*mut Handle, *const c_char);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuLaunchKernel(
        Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle,
        *const *const c_void, *const *const c_void
    );
}

/// Calls a function of the driver, in an `unsafe` block, and gives a `Result`.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        match ($crate::cuda::driver::loaded().$name)($($argument),*) {
            0 => Ok(()),
            code => Err($crate::cuda::driver::DriverError { code, call: stringify!($name) }),
        }
    };
}
pub(super) use call;

/// A `CUresult`, and the function that returned it.
#[derive(Clone, Copy, Debug)]
pub(super) struct DriverError {
    pub code: c_uint,
    pub call: &'static str,
}

impl fmt::Display for DriverError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { code, call }, mut name) = (*self, ptr::null());
        // SAFETY: the pointer is to a live pointer, which gets a string in static storage.
        let name = unsafe { call!(cuGetErrorName(code, &mut name)).map(|()| CStr::from_ptr(name)) };
        match name {
            Ok(name) => write!(f, "{} in {call}", name.to_string_lossy()),
            Err(_) => write!(f, "CUDA error {code} in {call}"),
        }
    }
}

impl std::error::Error for DriverError {}

struct Found {
    version: (i32, i32),
    driver: Result<Driver, Unavailable>,
}

static FOUND: LazyLock<Result<Found, &str>> = LazyLock::new(|| {
    const NONE: &str = "no CUDA driver: libcuda.so.1 cannot be loaded; install NVIDIA's driver, or \
                        start the container with its GPUs";
    // SAFETY: the driver's initialisers are safe to run on any thread. Its finalisers never run.
    let file = unsafe { libloading::Library::new("libcuda.so.1") };
    let (file, mut number) = (ManuallyDrop::new(file.map_err(|_| NONE)?), 0);
    // SAFETY: the signature is that of `cuda.h`, and the pointer is to a live integer. Every driver
    // has this function, and it needs no set-up.
    let code = unsafe {
        let get = file.get::<unsafe extern "C" fn(*mut c_int) -> c_uint>("cuDriverGetVersion");
        get.map_err(|_| NONE)?(&mut number)
    };
    if code != 0 {
        return Err("no CUDA driver: libcuda.so.1 does not give its version, so it may be the \
                    toolkit's stub; take the folder `stubs` off LD_LIBRARY_PATH");
    }
    let version @ (major, minor) = (number / 1000, number % 1000 / 10);
    let driver = match version < OLDEST {
        true => {
            Err(format!("the driver is for CUDA {major}.{minor}; upgrade it to 12.0 or later")
                .into())
        }
        false => Driver::resolve(&file),
    };
    Ok(Found { version, driver })
});

/// The latest release of CUDA that the driver supports: its major and minor number.
pub fn driver_version() -> Result<(i32, i32), crate::BoxError> {
    Ok(FOUND.as_ref().map_err(|&cause| cause)?.version)
}

/// The driver, or why it cannot be used. It is looked for once.
pub(super) fn load() -> Result<&'static Driver, &'static str> {
    FOUND.as_ref().map_err(|&cause| cause)?.driver.as_ref().map_err(|cause| &**cause)
}

/// For code that has a GPU, and so has had [`load`] succeed.
pub(super) fn loaded() -> &'static Driver {
    load().expect("a GPU was found through this driver")
}
