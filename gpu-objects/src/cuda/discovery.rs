//! Finding the GPUs.

#![allow(unsafe_code)]

use std::ffi::CStr;

use super::driver::{self, DriverError, NO_DEVICE, call};
use super::gpu::Gpu;
use super::handles;
use super::nccl::Nccl;
use crate::{BoxError, CollectiveBackend, DeviceBackend, DeviceContext, DeviceInfo};

const VISIBILITY: &str = "CUDA_VISIBLE_DEVICES";

pub(crate) struct Cuda;

impl DeviceBackend for Cuda {
    fn resource_name(&self) -> &'static str {
        "GPU"
    }

    fn visibility_variable(&self) -> &'static str {
        VISIBILITY
    }

    fn collective_backend(&self) -> Option<&'static dyn CollectiveBackend> {
        Some(&Nccl)
    }

    fn discover(&self) -> Result<Vec<DeviceInfo>, BoxError> {
        driver::load()?;
        // The driver applies the variable itself, to indices and UUIDs alike.
        let visible = std::env::var(VISIBILITY).ok();
        // SAFETY: any thread may call this, any number of times.
        match (unsafe { call!(cuInit(0)) }, &visible) {
            (Err(DriverError { code: NO_DEVICE, .. }), Some(visible)) => {
                return Err(format!(
                    "{VISIBILITY} is {visible:?}, which names no GPU of this machine"
                )
                .into());
            }
            (initialised, _) => initialised?,
        }
        let mut listed = visible.iter().flat_map(|visible| visible.split(',')).map(str::trim);
        let mut count = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(cuDeviceGetCount(&mut count)) }?;
        (0..count).map(|index| describe(index, listed.next())).collect()
    }

    fn open(&self, index: u32) -> Result<Box<dyn DeviceContext>, BoxError> {
        Ok(Box::new(Gpu::open(index)?))
    }
}

/// `listed` is the device's entry in the visibility variable.
fn describe(index: i32, listed: Option<&str>) -> Result<DeviceInfo, BoxError> {
    let device = handles::device(index)?;
    let id = match listed {
        // Only this spelling selects a part of a partitioned GPU.
        Some(part) if part.starts_with("MIG-") => part.to_owned(),
        _ => {
            let hex: String =
                handles::uuid(device)?.iter().map(|byte| format!("{byte:02x}")).collect();
            format!(
                "GPU-{}-{}-{}-{}-{}",
                &hex[..8],
                &hex[8..12],
                &hex[12..16],
                &hex[16..20],
                &hex[20..]
            )
        }
    };
    let (mut name, mut memory_bytes) = ([0u8; 256], 0);
    // SAFETY: the pointers are to that many bytes, and to a live integer.
    unsafe {
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
        call!(cuDeviceTotalMem_v2(&mut memory_bytes, device))?;
    }
    let name = CStr::from_bytes_until_nul(&name)?.to_string_lossy();
    Ok(DeviceInfo::new(id, name, memory_bytes as u64))
}
