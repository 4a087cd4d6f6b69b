use stayput::BoxError;
use stayput::device::{DeviceBackend, DeviceContext, DeviceInfo};

struct Trainer;

#[stayput::actor]
impl Trainer {
    fn new(model: String) -> Self {
        Self
    }
}

#[derive(Default)]
struct Generator;

#[stayput::actor]
impl Generator {}

/// It needs three GPUs.
async fn giving_an_actor_devices(model: &str) -> stayput::Result<()> {
    example!(1);
    Ok(())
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

example!(2);
