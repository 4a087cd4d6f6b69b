//! Where an actor's arithmetic is done.

use anyhow::Result;
use stayput::Device;
use stayput::candle::candle_core;

/// With the feature `cuda`, this actor's GPU if it has one. Otherwise the CPU.
pub fn compute_device() -> Result<candle_core::Device> {
    let own = Device::current();
    if cfg!(feature = "cuda") && own.kind() == "cuda" {
        // With a stream of its own, any of the actor's threads may use it.
        return Ok(candle_core::Device::new_cuda_with_stream(own.index() as usize)?);
    }
    Ok(candle_core::Device::Cpu)
}
