use std::sync::Arc;

use stayput::cuda::cudarc::driver::CudaStream;
use stayput::device::{DeviceBackend, DeviceContext, DeviceInfo};
use stayput::{BoxError, ObjectRef, Tensor};

/// It needs a GPU. Inside a function, the program is compiled and not run.
#[allow(unnameable_test_items)]
fn program() {
    example!(1);
}

/// It needs a GPU.
async fn other_streams(
    their_stream: Arc<CudaStream>,
    input: ObjectRef<Tensor>,
    launch_on: fn(&CudaStream, u64, u64),
) -> stayput::Result<Tensor> {
    example!(2);
}

/// It finds no device. `tests/devices` runs a backend that does.
struct Npu;

impl DeviceBackend for Npu {
    fn resource_name(&self) -> &'static str {
        "NPU"
    }

    fn visibility_variable(&self) -> &'static str {
        "NPU_VISIBLE_DEVICES"
    }

    fn discover(&self) -> Result<Vec<DeviceInfo>, BoxError> {
        Ok(Vec::new())
    }

    fn open(&self, _: u32) -> Result<Box<dyn DeviceContext>, BoxError> {
        Err("there is no such device".into())
    }
}

example!(3);
