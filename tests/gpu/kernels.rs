//! Launches the kernels of `kernels.cu` on the current device's stream, or on another. None of these waits.

#![allow(unsafe_code)]
#![allow(dead_code, reason = "the benchmarks use a part")]

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use stayput::cuda::cudarc::driver::{
    CudaContext, CudaModule, CudaStream, LaunchArgs, LaunchConfig, PushKernelArg,
};
use stayput::cuda::cudarc::nvrtc::Ptx;
use stayput::{DType, Device, Tensor};

/// Names the compiled `kernels.cu`. A GPU machine need not have NVRTC.
pub const PTX_VARIABLE: &str = "STAYPUT_TEST_PTX";

static MODULE: LazyLock<Arc<CudaModule>> = LazyLock::new(|| {
    let path = std::env::var(PTX_VARIABLE)
        .expect("tests/run and the packed run script set STAYPUT_TEST_PTX");
    let ptx = Ptx::from_src(std::fs::read_to_string(path).unwrap());
    let module =
        stayput::cuda::stream(Device::current()).unwrap().context().load_module(ptx).unwrap();
    // The driver loads a kernel on first use, and may wait for running ones as it does.
    for name in ["fill", "scale_add", "spin", "fault"] {
        module.load_function(name).unwrap();
    }
    module
});

macro_rules! launch {
    ($name:literal, $($rest:tt)*) => {
        launch!(stayput::cuda::stream(Device::current()).unwrap() => $name, $($rest)*)
    };
    ($stream:expr => $name:literal, $threads:expr $(, $argument:expr)*) => {{
        let stream = $stream;
        let function = MODULE.load_function($name).unwrap();
        let mut launch: LaunchArgs<'_> = stream.launch_builder(&function);
        $(launch.arg($argument);)*
        let threads: u64 = $threads;
        let config = LaunchConfig {
            grid_dim: (threads.div_ceil(256).clamp(1, 4096) as u32, 1, 1),
            block_dim: (threads.clamp(1, 256) as u32, 1, 1),
            shared_mem_bytes: 0,
        };
        // SAFETY: the arguments are the kernel's, and each address has that many floats behind it.
        unsafe { launch.launch(config) }.unwrap();
    }};
}

pub fn filled(len: usize, value: f32) -> stayput::Result<Tensor> {
    let mut tensor = Tensor::allocate(Device::current(), DType::F32, &[len])?;
    fill(&mut tensor, value);
    Ok(tensor)
}

pub fn fill(tensor: &mut Tensor, value: f32) {
    assert_eq!(tensor.dtype(), DType::F32);
    let (address, len) = (tensor.device_address_mut().unwrap(), tensor.numel() as u64);
    launch!("fill", len, &address, &value, &len);
}

/// A new tensor, of each element times `scale`.
pub fn scaled(source: &Tensor, scale: f32) -> Tensor {
    assert!(source.dtype() == DType::F32 && source.is_contiguous());
    let mut target = Tensor::allocate(source.device(), DType::F32, source.shape()).unwrap();
    let (from, to) = (source.device_address().unwrap(), target.device_address_mut().unwrap());
    let len = source.numel() as u64;
    launch!("scale_add", len, &from, &to, &scale, &0f32, &len);
    target
}

pub fn add_one_to_first(tensor: &mut Tensor) {
    assert!(tensor.dtype() == DType::F32 && tensor.numel() > 0);
    let address = tensor.device_address_mut().unwrap();
    launch!("scale_add", 1, &address, &address, &1f32, &1f32, &1u64);
}

/// Holds the stream up, so that what is queued next is certain to run late.
pub fn spin(time: Duration) {
    let nanos = time.as_nanos() as u64;
    launch!("spin", 1, &nanos);
}

pub fn fault() {
    launch!("fault", 1);
}

/// Another library's stream on the current device. Addresses are of `len` floats.
pub struct Other(pub Arc<CudaStream>);

impl Other {
    pub fn new() -> Self {
        Self(Self::context().new_stream().unwrap())
    }

    /// The calling thread's default stream, which candle uses.
    pub fn per_thread() -> Self {
        Self(Self::context().per_thread_stream())
    }

    fn context() -> Arc<CudaContext> {
        let context = CudaContext::new(Device::current().index() as usize).unwrap();
        // SAFETY: no slice is made. With tracking on, making a stream awaits all the others.
        unsafe { context.disable_event_tracking() };
        context
    }

    pub fn spin(&self, time: Duration) {
        let nanos = time.as_nanos() as u64;
        launch!(&self.0 => "spin", 1, &nanos);
    }

    pub fn fill(&self, to: u64, len: usize, value: f32) {
        let len = len as u64;
        launch!(&self.0 => "fill", len, &to, &value, &len);
    }

    pub fn copy(&self, from: u64, to: u64, len: usize) {
        let len = len as u64;
        launch!(&self.0 => "scale_add", len, &from, &to, &1f32, &0f32, &len);
    }
}
