//! DLPack with GPU tensors.

#![allow(unsafe_code)]

use stayput::dlpack::{from_dlpack, to_dlpack};

use crate::actor::{SLOW, uniform};
use crate::driver::{has_gpus, is_busy};
use crate::kernels;

#[derive(Default)]
struct Lender;

#[stayput::actor]
impl Lender {
    fn lend_and_take_back(&self) -> anyhow::Result<Option<f32>> {
        kernels::spin(SLOW);
        let tensor = kernels::filled(1000, 3.0)?;
        let lent = to_dlpack(&tensor)?;
        assert!(!is_busy());
        assert_eq!(lent.validate()?.data_ptr().addr() as u64, tensor.device_address()?);
        // SAFETY: the export holds the tensor, and its kernel has ended.
        let back = unsafe { from_dlpack(&lent) }?;
        assert!(back.device() == tensor.device() && !back.shares_storage(&tensor));
        Ok(uniform(&back)?)
    }
}

#[stayput::test]
async fn a_gpu_tensor_is_lent_in_place_once_its_kernel_has_ended_and_is_taken_on_its_gpu() {
    if has_gpus(1) {
        let lender = Lender::spawn().gpus(1.0).await.unwrap();
        assert_eq!(lender.lend_and_take_back().await, Ok(Some(3.0)));
    }
}
