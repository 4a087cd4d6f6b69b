//! GPU tensors to candle and back. Whichever stream writes is held up, so a missing wait shows.

use anyhow::Result;
use stayput::candle::candle_core::{self, Device as Theirs};
use stayput::candle::{Candle, from_candle, into_candle, into_tensor, to_candle};
use stayput::prelude::*;

use crate::actor::{SLOW, sharing, uniform};
use crate::driver::{calls, has_double, has_gpus};
use crate::kernels::{self, Other};
use crate::support::{until_empty, until_stats};

const LEN: usize = 1000;

fn values(tensor: &candle_core::Tensor) -> Result<Option<f32>> {
    Ok(uniform(&from_candle(&tensor.to_device(&Theirs::Cpu)?)?)?)
}

/// Writes in place, as any clone of a candle tensor may.
fn overwrite(tensor: &candle_core::Tensor, value: f64) -> Result<()> {
    Ok(tensor.slice_set(&(tensor.zeros_like()? + value)?, 0, 0)?)
}

struct Model {
    device: Theirs,
    stream: Other,
    kept: Vec<candle_core::Tensor>,
}

#[stayput::actor]
impl Model {
    fn new(has_own_stream: bool) -> Result<Self> {
        let device =
            if has_own_stream { Theirs::new_cuda_with_stream(0) } else { Theirs::new_cuda(0) }?;
        let stream = Other(device.as_cuda_device()?.cuda_stream());
        // Loading a kernel may wait for the GPU.
        overwrite(&to_candle(&kernels::filled(LEN, 0.0)?, &device)?, 1.0)?;
        Ok(Self { device, stream, kept: Vec::new() })
    }

    fn cross_every_type_and_layout(&self) -> Result<()> {
        use DType::*;
        for dtype in [U8, U32, I16, I32, I64, F8E4M3, BF16, F16, F32, F64] {
            let bytes = Vec::from_iter((0..20 * 30 * dtype.bits() / 8).map(|i| (i % 251) as u8));
            let host = Tensor::from_bytes(dtype, &[20, 30], &bytes)?;
            let ours = host.to_device(Device::current())?;
            let theirs = to_candle(&host, &self.device)?;
            for (view, same) in [
                (theirs.clone(), ours.clone()),
                (theirs.t()?, ours.transpose(0, 1)?),
                (theirs.narrow(0, 3, 5)?, ours.slice(0, 3..8)?),
                (theirs.narrow(1, 1, 2)?, ours.slice(1, 1..3)?),
                (theirs.narrow(1, 1, 0)?, ours.slice(1, 1..1)?),
                (theirs.get(2)?.get(3)?, ours.slice(0, 2..3)?.slice(1, 3..4)?.reshape(&[])?),
                (theirs.broadcast_left(2)?, ours.broadcast_to(&[2, 20, 30])?),
            ] {
                let back = from_candle(&view)?;
                assert!(back == same && back.device() == Device::current(), "{same:?}");
                for there in [to_candle(&same, &self.device)?, into_candle(back, &self.device)?] {
                    assert!(from_candle(&there.to_device(&Theirs::Cpu)?)? == same, "{same:?}");
                }
            }
        }
        Ok(())
    }

    /// Twice what the runtime's stream writes late, which candle's computes late.
    fn doubled(&self, is_given: bool) -> Result<Candle> {
        kernels::spin(SLOW);
        let ones = kernels::filled(LEN, 1.5)?;
        let ones = if is_given {
            into_candle(ones, &self.device)
        } else {
            to_candle(&ones, &self.device)
        }?;
        let twice = (ones * 2.0)?;
        self.stream.spin(SLOW);
        Ok((twice + 4.0)?.into())
    }

    /// Whether a tensor that candle overwrites late comes back at its own address.
    fn there_and_back(&mut self, keeps_a_view: bool) -> Result<(Tensor, bool)> {
        let tensor = kernels::filled(2 * LEN, 1.0)?;
        let address = tensor.device_address()? + 4 * LEN as u64;
        let theirs = into_candle(tensor, &self.device)?.narrow(0, LEN, LEN)?;
        self.stream.spin(SLOW);
        overwrite(&theirs, 2.0)?;
        self.kept.extend(keeps_a_view.then(|| theirs.clone()));
        let back = into_tensor(theirs)?;
        self.kept.iter().try_for_each(|view| overwrite(view, 9.0))?;
        Ok((kernels::scaled(&back, 1.0), back.device_address()? == address))
    }

    /// Gives candle a view of another process's memory, and then a clone, and writes to both.
    fn scribble(&self, received: Tensor) -> Result<Option<f32>> {
        let own = received.copy()?;
        for tensor in [received, own.clone()] {
            let theirs = into_candle(tensor, &self.device)?;
            overwrite(&theirs, 9.0)?;
            assert_eq!(values(&theirs)?, Some(9.0));
        }
        Ok(uniform(&own)?)
    }

    /// Keeps only a view of what it lends.
    fn lend(&mut self) -> Result<()> {
        self.kept = vec![into_candle(kernels::filled(LEN, 1.0)?, &self.device)?.narrow(0, 1, 9)?];
        Ok(())
    }

    /// Replaces what it keeps with a copy that candle makes late.
    fn copy_late(&mut self) -> Result<()> {
        self.stream.spin(SLOW);
        self.kept = vec![(&self.kept[0] + 0.0)?];
        Ok(())
    }

    /// What it keeps, after any free memory has been written over.
    fn kept(&self) -> Result<Option<f32>> {
        uniform(&kernels::filled(LEN, 9.0)?)?;
        values(&self.kept[0])
    }

    fn lend_again_and_again(&self, len: usize) -> Result<()> {
        (0..20)
            .try_for_each(|_| Ok(into_candle(kernels::filled(len, 1.0)?, &self.device).map(drop)?))
    }

    /// For each crossing, how many copies it queues on the GPU, and how many to or from the host.
    fn count(&self, received: Tensor) -> Result<Vec<[u64; 2]>> {
        let read = || {
            [["cuLaunchKernel", "cuMemcpyDtoDAsync"], ["cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync"]]
                .map(|functions| functions.map(calls).iter().sum::<u64>())
        };
        let own = kernels::filled(LEN, 1.0)?;
        let mut readings = vec![read()];
        let own = into_tensor(into_candle(own, &self.device)?)?;
        readings.push(read());
        let turned = to_candle(&own.reshape(&[20, 50])?.transpose(0, 1)?, &self.device)?;
        readings.push(read());
        from_candle(&turned.t()?)?;
        readings.push(read());
        into_candle(received, &self.device)?;
        readings.push(read());
        Ok(readings.windows(2).map(|pair| [0, 1].map(|i| pair[1][i] - pair[0][i])).collect())
    }
}

/// On each thread's default stream, and on a stream of candle's own.
async fn models() -> Vec<ModelHandle> {
    let model = async |has_own_stream| Model::spawn(has_own_stream).gpus(0.1).await.unwrap();
    if has_gpus(1) { vec![model(false).await, model(true).await] } else { Vec::new() }
}

#[stayput::test]
async fn every_type_and_layout_crosses_both_ways_on_the_gpu() {
    for model in models().await {
        model.cross_every_type_and_layout().await.unwrap();
    }
}

#[stayput::test]
async fn each_library_sees_the_finished_values_of_the_others_stream() {
    for model in models().await {
        for is_given in [false, true] {
            let result = model.doubled(is_given).await.unwrap().to_tensor().unwrap();
            assert_eq!(uniform(&result), Ok(Some(7.0)), "{is_given}");
        }
    }
}

#[stayput::test]
async fn memory_comes_back_in_place_only_when_candle_has_no_other_hold_on_it() {
    for model in models().await {
        for keeps_a_view in [false, true] {
            let (back, is_in_place) = model.there_and_back(keeps_a_view).await.unwrap();
            assert_eq!((uniform(&back), is_in_place), (Ok(Some(2.0)), !keeps_a_view));
        }
    }
}

#[stayput::test]
async fn candle_cannot_write_to_what_something_else_holds() {
    for model in models().await {
        let producer = sharing().await;
        let published = producer.filled(LEN, 1.0);
        assert_eq!(model.scribble(&published).await, Ok(Some(1.0)));
        assert_eq!(uniform(&published.await.unwrap()), Ok(Some(1.0)));
    }
}

#[stayput::test]
async fn lent_memory_is_reused_only_after_candles_last_view_and_its_queued_work() {
    for model in models().await {
        model.lend().await.unwrap();
        until_stats(&model, |stats| stats.devices[0].used_bytes == 4 * LEN as u64).await;
        assert_eq!(model.kept().await, Ok(Some(1.0)));
        model.copy_late().await.unwrap();
        until_stats(&model, |stats| stats.devices[0].used_bytes == 0).await;
        assert_eq!(model.kept().await, Ok(Some(1.0)));
    }
}

#[stayput::test]
async fn what_candle_has_dropped_makes_room_at_once() {
    if has_gpus(1) {
        let model = Model::spawn(false).gpus(0.1).device_memory_limit_bytes(6 << 20).await.unwrap();
        model.lend_again_and_again(1usize << 20).await.unwrap();
    }
}

#[stayput::test]
async fn a_crossing_is_at_most_one_copy_and_none_through_the_host() {
    if has_double() {
        for model in models().await {
            let producer = sharing().await;
            let counts = model.count(producer.filled(LEN, 1.0)).await.unwrap();
            assert_eq!(counts, [[0, 0], [1, 0], [1, 0], [1, 0]]);
            until_empty(&producer).await;
        }
    }
}
