//! DLPack with GPU tensors. The other library calls the deleter while its kernel is still queued,
//! as PyTorch does.

#![allow(unsafe_code)]

use anyhow::Result;
use stayput::cuda::Stream;
use stayput::dlpack::{
    Dlpack, from_dlpack, from_dlpack_on, into_dlpack, into_dlpack_on, to_dlpack, to_dlpack_on,
};
use stayput::{Device, Tensor};

use crate::actor::{SLOW, sharing, uniform};
use crate::driver::{has_gpus, is_busy};
use crate::kernels::{self, Other};
use crate::support::{until_empty, until_stats};

const LEN: usize = 1000;

fn address(lent: &Dlpack) -> u64 {
    lent.validate().unwrap().data_ptr().addr() as u64
}

struct Lender {
    other: Other,
    stream: Stream,
    /// What the other library has read.
    output: Tensor,
}

#[stayput::actor]
impl Lender {
    fn new() -> Result<Self> {
        let other = Other::new();
        let (stream, output) = (Stream::try_from(&other.0)?, kernels::filled(LEN, 0.0)?);
        stream.track(&output)?;
        Ok(Self { other, stream, output })
    }

    fn lend_and_take_back(&self) -> Result<Option<f32>> {
        kernels::spin(SLOW);
        let tensor = kernels::filled(LEN, 3.0)?;
        let lent = to_dlpack(&tensor)?;
        assert!(!is_busy());
        assert_eq!(address(&lent), tensor.device_address()?);
        // SAFETY: the export holds the tensor, and its kernel has ended.
        let back = unsafe { from_dlpack(&lent) }?;
        assert!(back.device() == tensor.device() && !back.shares_storage(&tensor));
        Ok(uniform(&back)?)
    }

    /// The other stream overwrites a tensor, late, and no thread waits.
    fn lend_and_take_back_on_a_stream(&self) -> Result<Option<f32>> {
        kernels::spin(2 * SLOW);
        let lent = into_dlpack_on(kernels::filled(LEN, 1.0)?, &self.stream)?;
        self.other.spin(SLOW);
        self.other.fill(address(&lent), LEN, 6.0);
        // SAFETY: only that stream writes to it.
        let back = unsafe { from_dlpack_on(&lent, &self.stream) }?;
        self.other.fill(address(&lent), LEN, 9.0);
        assert!(is_busy());
        Ok(uniform(&back)?)
    }

    fn lend_and_drop(&mut self, tensor: Tensor, is_writable: bool, is_named: bool) -> Result<()> {
        let lent = match (is_writable, is_named) {
            (false, false) => to_dlpack(&tensor),
            (false, true) => to_dlpack_on(&tensor, &self.stream),
            (true, false) => into_dlpack(tensor),
            (true, true) => into_dlpack_on(tensor, &self.stream),
        }?;
        self.other.spin(SLOW);
        self.other.copy(address(&lent), self.output.device_address_mut()?, LEN);
        Ok(())
    }

    /// Overwrites a tensor as soon as the other library has let go of it.
    fn lend_and_overwrite(&mut self, is_named: bool) -> Result<()> {
        let mut tensor = kernels::filled(LEN, 1.0)?;
        let lent = if is_named { to_dlpack_on(&tensor, &self.stream) } else { to_dlpack(&tensor) }?;
        self.other.spin(SLOW);
        self.other.copy(address(&lent), self.output.device_address_mut()?, LEN);
        drop(lent);
        Ok(tensor.copy_from(&kernels::filled(LEN, 9.0)?)?)
    }

    fn fill_and_drop(&self) -> Result<()> {
        Ok(uniform(&kernels::filled(LEN, 9.0)?).map(drop)?)
    }

    fn output(&self) -> Result<Option<f32>> {
        Ok(uniform(&self.output)?)
    }

    fn take_a_view(&self) -> Result<bool> {
        let grid = Tensor::from_fn(&[40, 50], |i| i as u16)?;
        let view = |grid: &Tensor| grid.slice(1, 3..30)?.transpose(0, 1);
        let lent = to_dlpack(&view(&grid.to_device(Device::current())?)?)?;
        // SAFETY: the export holds the tensor, and nothing writes to it.
        Ok(unsafe { from_dlpack(&lent) }? == view(&grid)?)
    }

    fn name_a_stream_for_the_host(&self) -> Result<()> {
        Ok(to_dlpack_on(&Tensor::full(&[1], 1u8)?, &self.stream).map(drop)?)
    }
}

async fn lender() -> LenderHandle {
    Lender::spawn().gpus(0.5).await.unwrap()
}

#[stayput::test]
async fn a_gpu_tensor_is_lent_in_place_once_its_kernel_has_ended_and_is_taken_on_its_gpu() {
    if has_gpus(1) {
        let lender = lender().await;
        assert_eq!(lender.lend_and_take_back().await, Ok(Some(3.0)));
        assert_eq!(lender.take_a_view().await, Ok(true));
    }
}

#[stayput::test]
async fn with_a_named_stream_both_ways_are_in_order_and_no_thread_waits() {
    if has_gpus(1) {
        let lender = lender().await;
        assert_eq!(lender.lend_and_take_back_on_a_stream().await, Ok(Some(6.0)));
        let error = lender.name_a_stream_for_the_host().await.unwrap_err().to_string();
        assert!(error.contains("the tensor is on cpu, and the stream on cuda:0"), "{error}");
    }
}

#[stayput::test]
async fn an_export_is_not_reused_until_the_other_librarys_queued_work_is_over() {
    if has_gpus(1) {
        let (producer, lender) = (sharing().await, lender().await);
        let cases = [(false, false), (false, true), (true, false), (true, true)];
        for (value, (is_writable, is_named)) in (1u8..).map(f32::from).zip(cases) {
            lender.lend_and_drop(producer.filled(LEN, value), is_writable, is_named).await.unwrap();
            // As soon as either has its memory back, it writes over it.
            until_empty(&producer).await;
            until_stats(&lender, |stats| stats.devices[0].used_bytes == 4 * LEN as u64).await;
            producer.filled(LEN, 9.0).await.unwrap();
            lender.fill_and_drop().await.unwrap();
            assert_eq!(lender.output().await, Ok(Some(value)), "{is_writable} {is_named}");
        }
    }
}

#[stayput::test]
async fn an_export_is_not_overwritten_until_then_either() {
    if has_gpus(1) {
        for is_named in [false, true] {
            let lender = lender().await;
            lender.lend_and_overwrite(is_named).await.unwrap();
            assert_eq!(lender.output().await, Ok(Some(1.0)), "{is_named}");
        }
    }
}
