//! The limit: the driver's own copy within one GPU, between two allocations of its own.

#![allow(unsafe_code)]

use anyhow::Result;
use stayput::Device;
use stayput::cuda::cudarc::driver::{result, sys};

/// The time of one `cuMemcpyDtoD` of `len_bytes`, when `queued` of them go before each wait.
pub async fn copy_seconds(len_bytes: usize, queued: u32) -> Result<f64> {
    stayput::cuda::stream(Device::current())?.context().bind_to_thread()?;
    // SAFETY: the context is current, and the memory is only given to the calls below.
    let (target, source) =
        unsafe { (result::malloc_sync(len_bytes)?, result::malloc_sync(len_bytes)?) };
    let round = async |_| {
        for _ in 0..queued {
            // SAFETY: both allocations have that size, and are freed only after the last wait.
            unsafe { sys::cuMemcpyDtoD_v2(target, source, len_bytes) }.result()?;
        }
        wait()
    };
    let seconds = super::time(round).await?;
    // SAFETY: no copy is pending.
    unsafe { result::free_sync(target).and(result::free_sync(source)) }?;
    Ok(seconds / f64::from(queued))
}

/// Waits for all of this process's work on its GPU.
pub fn wait() -> Result<()> {
    Ok(stayput::cuda::stream(Device::current())?.context().synchronize()?)
}
