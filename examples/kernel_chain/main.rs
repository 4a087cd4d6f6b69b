//! One actor's kernel feeds another's on the same GPU. Neither waits for its kernel, and the
//! tensor between them is never copied.
//!
//! It needs a GPU, and either NVRTC or the kernels already compiled, as its one argument.
//!
//! ```text
//! $ cargo run --release --example kernel_chain
//! 1048576 elements of 20 * 2 + 2 = 42, handed over by cuda-ipc
//! ```

#![allow(unsafe_code, reason = "launching a kernel is unsafe")]

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use stayput::cuda::cudarc::driver::{CudaModule, CudaStream, LaunchConfig, PushKernelArg};
use stayput::cuda::cudarc::nvrtc::{self, Ptx};
use stayput::prelude::*;

struct Stage {
    stream: Arc<CudaStream>,
    kernels: Arc<CudaModule>,
}

#[stayput::actor]
impl Stage {
    fn new(ptx: Option<String>) -> Result<Self> {
        let ptx = match ptx {
            Some(ptx) => Ptx::from_src(ptx),
            None => {
                // With the feature `cuda`, the program is linked to it.
                #[cfg(not(feature = "cuda"))]
                {
                    // SAFETY: this only tries to load the library.
                    let has_nvrtc = unsafe { nvrtc::sys::is_culib_present() };
                    ensure!(has_nvrtc, "libnvrtc.so cannot be loaded; give a PTX file");
                }
                nvrtc::compile_ptx(include_str!("kernels.cu"))?
            }
        };
        let stream = stayput::cuda::stream(Device::current())?;
        Ok(Self { kernels: stream.context().load_module(ptx)?, stream })
    }

    fn fill(&self, len: u32, value: f32) -> Result<Tensor> {
        let mut output = Tensor::allocate(Device::current(), DType::F32, &[len as usize])?;
        let (to, count) = (output.device_address_mut()?, u64::from(len));
        let kernel = self.kernels.load_function("fill")?;
        let mut launch = self.stream.launch_builder(&kernel);
        // SAFETY: the arguments are the kernel's, and the output has `len` floats.
        unsafe {
            launch.arg(&to).arg(&value).arg(&count).launch(LaunchConfig::for_num_elems(len))
        }?;
        Ok(output) // the kernel may not have started yet
    }

    fn scale_add(&self, input: Tensor, scale: f32, add: f32) -> Result<Tensor> {
        ensure!(
            input.dtype() == DType::F32 && input.is_contiguous(),
            "the kernel takes packed floats"
        );
        let mut output = Tensor::allocate(Device::current(), DType::F32, input.shape())?;
        let (from, to) = (input.device_address()?, output.device_address_mut()?);
        let (config, count) =
            (LaunchConfig::for_num_elems(input.numel().try_into()?), input.numel() as u64);
        let kernel = self.kernels.load_function("scale_add")?;
        let mut launch = self.stream.launch_builder(&kernel);
        // SAFETY: the arguments are the kernel's, and both tensors have `count` floats.
        unsafe { launch.arg(&from).arg(&to).arg(&scale).arg(&add).arg(&count).launch(config) }?;
        Ok(output) // the input is dropped here, and freed once the kernel has read it
    }
}

#[stayput::main]
async fn main() -> Result<()> {
    let read =
        |path| std::fs::read_to_string(&path).with_context(|| format!("cannot read {path:?}"));
    let ptx = std::env::args_os().nth(1).map(read).transpose()?;
    let first = Stage::spawn(&ptx).gpus(0.5).await?;
    let second = Stage::spawn(&ptx).gpus(0.5).await?;

    let filled = first.fill(1 << 20, 20.0);
    let result = second.scale_add(filled, 2.0, 2.0).await?; // the driver has no GPU, so this is on the host

    let elements = result.as_slice::<f32>()?;
    ensure!(elements.iter().all(|&x| x == 42.0), "wrong values");
    let path = stayput::store_stats(&second).await?.paths.remove(0);
    println!(
        "{} elements of 20 * 2 + 2 = {}, handed over by {}",
        elements.len(),
        elements[0],
        path.transport
    );
    Ok(())
}
