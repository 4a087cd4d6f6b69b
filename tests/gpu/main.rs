//! The device tests. The same binary runs on a real driver and on the test double.

mod actor;
mod budgets;
#[cfg(feature = "cuda")]
mod candle;
#[path = "../collectives/mod.rs"]
mod collectives;
mod device_work;
#[cfg(feature = "dlpack")]
mod dlpack;
mod driver;
mod drivers;
mod kernels;
mod memory;
mod nccl;
mod nixl;
mod other_streams;
mod pages;
mod paths;
#[path = "../pipelines/mod.rs"]
mod pipelines;
mod placement;
mod stream_order;
#[path = "../support/mod.rs"]
mod support;
mod unified;
#[path = "../weights/mod.rs"]
mod weights;

use stayput_conformance::{Devices, transport_suite};

fn one_gpu() -> Option<Devices> {
    driver::has_gpus(1).then(|| Devices::new("cuda", 0.25))
}

fn a_gpu_each() -> Option<Devices> {
    driver::has_gpus(4).then(|| Devices::new("cuda", 1.0))
}

transport_suite!(cuda_ipc_on_one_gpu, "cuda-ipc", one_gpu);
transport_suite!(cuda_ipc_between_gpus, "cuda-ipc", a_gpu_each);
transport_suite!(nccl_between_gpus, "nccl", || {
    nccl::rig(4).map(|_| Devices::new("cuda", 1.0).in_groups())
});
collectives::collective_suite!(nccl_backend, || nccl::rig(3));
collectives::collective_suite!(host_backend_on_one_gpu, nccl::sharing_a_gpu);
pipelines::pipeline_suite!(pipeline_over_calls, Calls, nccl::sharing_a_gpu);
pipelines::pipeline_suite!(pipeline_between_gpus, Group, || nccl::rig(3));
transport_suite!(stream_on_one_gpu, "stream", one_gpu);
weights::weights_suite!(
    weights_on_one_gpu,
    crate::driver::has_gpus(1).then_some(crate::weights::rig::Rig("cuda"))
);
