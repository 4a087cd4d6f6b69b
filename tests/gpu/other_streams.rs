//! Tensors that another library's stream writes and reads. Its work always runs late.

use stayput::Result;
use stayput::cuda::Stream;
use stayput::prelude::*;

use crate::actor::{ENDLESS, Gpu, SLOW, sharing, uniform};
use crate::driver::has_gpus;
use crate::kernels::{self, Other};
use crate::support::{promptly, until_empty, until_stats};

const LEN: usize = 1000;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Use {
    Publish,
    PublishWithGaps,
    Read,
    Copy,
    Cast,
    Unpack,
    AnotherStream,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Overwrite {
    FromTheHost,
    FromTheGpu,
    Block,
    Fetch,
}

struct Library {
    other: Other,
    stream: Stream,
    /// What the other stream has read.
    output: Tensor,
}

impl Library {
    fn read_late(&mut self, tensor: &Tensor) -> Result<()> {
        self.other.spin(SLOW);
        self.other.copy(tensor.device_address()?, self.output.device_address_mut()?, LEN);
        Ok(())
    }
}

#[stayput::actor]
impl Library {
    fn new(is_per_thread: bool) -> Result<Self> {
        let other = if is_per_thread { Other::per_thread() } else { Other::new() };
        let (stream, output) = (Stream::try_from(&other.0)?, kernels::filled(LEN, 0.0)?);
        stream.track(&output)?;
        Ok(Self { other, stream, output })
    }

    /// Twos that the other stream writes over ones, after they have been through `how`.
    fn written(&self, how: Use, is_shared: bool) -> Result<Tensor> {
        let mut tensor = kernels::filled(LEN, 1.0)?;
        self.stream.track(&("in any value", [&tensor]))?;
        // With a clone, the write goes to a copy.
        let _clone = is_shared.then(|| tensor.clone());
        self.other.spin(SLOW);
        self.other.fill(tensor.device_address_mut()?, LEN, 2.0);
        Ok(match how {
            Use::Publish => tensor,
            Use::PublishWithGaps => tensor.reshape(&[10, LEN / 10])?.slice(1, 3..9)?,
            Use::Read => tensor.to_device(Device::CPU)?,
            Use::Copy => tensor.copy()?,
            Use::Cast => tensor.to_dtype(DType::F16)?.to_dtype(DType::F32)?,
            Use::Unpack => {
                let mut target = kernels::filled(LEN, 0.0)?;
                target.write_block(&[0], &tensor)?;
                target
            }
            Use::AnotherStream => {
                let (next, mut target) = (Other::new(), kernels::filled(LEN, 0.0)?);
                Stream::try_from(&next.0)?.track(&[&tensor, &target])?;
                next.copy(tensor.device_address()?, target.device_address_mut()?, LEN);
                target
            }
        })
    }

    /// The other stream reads at once what the runtime's writes late.
    fn read_early(&mut self) -> Result<()> {
        kernels::spin(SLOW);
        let tensor = kernels::filled(LEN, 3.0)?;
        self.stream.track(&tensor)?;
        self.other.copy(tensor.device_address()?, self.output.device_address_mut()?, LEN);
        Ok(())
    }

    /// Likewise, when the late write is a copy of the runtime's own, after the tracking.
    fn read_after_a_copy(&mut self) -> Result<()> {
        let mut tensor = kernels::filled(LEN, 1.0)?;
        self.stream.track(&tensor)?;
        kernels::spin(SLOW);
        tensor.copy_from(&kernels::filled(LEN, 4.0)?)?;
        self.other.copy(tensor.device_address()?, self.output.device_address_mut()?, LEN);
        Ok(())
    }

    async fn fetch_and_drop(&mut self, source: ObjectRef<Tensor>) -> Result<()> {
        self.read_late(&source.fetch().stream(&self.stream).await?)
    }

    /// Gives what it has been overwritten with.
    async fn read_and_overwrite(
        &mut self,
        how: Overwrite,
        twos: ObjectRef<Tensor>,
    ) -> Result<Tensor> {
        let mut tensor = kernels::filled(LEN, 1.0)?;
        uniform(&tensor)?;
        if !matches!(how, Overwrite::Fetch) {
            self.stream.track(&tensor)?;
        }
        self.read_late(&tensor)?;
        match how {
            Overwrite::FromTheHost => tensor.copy_from(&Tensor::full(&[LEN], 2f32)?)?,
            Overwrite::FromTheGpu => tensor.copy_from(&twos.await?)?,
            Overwrite::Block => tensor.write_block(&[0], &twos.await?)?,
            Overwrite::Fetch => {
                tensor = twos.fetch().stream(&self.stream).into_buffers(tensor).await?
            }
        }
        Ok(tensor)
    }

    fn output(&self) -> Result<Option<f32>> {
        uniform(&self.output)
    }

    /// Drops a tensor of a stream that never ends, and returns one that is not that stream's.
    fn abandon(&self) -> Result<Tensor> {
        let tensor = kernels::filled(LEN, 1.0)?;
        self.stream.track(&tensor)?;
        self.other.spin(ENDLESS);
        drop(tensor);
        kernels::filled(LEN, 5.0)
    }
}

async fn library(is_per_thread: bool) -> LibraryHandle {
    Library::spawn(is_per_thread).gpus(0.1).await.unwrap()
}

#[stayput::test]
async fn whatever_reads_a_tensor_waits_for_the_stream_that_writes_it() {
    if has_gpus(1) {
        use Use::*;
        let consumer = sharing().await;
        let ways = [Publish, PublishWithGaps, Read, Copy, Cast, Unpack, AnotherStream];
        let cases = ways.map(|how| (how, false, false)).into_iter();
        let mut results = Vec::new();
        for case in cases.chain([(Publish, true, false), (Publish, false, true)]) {
            let (how, is_shared, is_per_thread) = case;
            let library = library(is_per_thread).await;
            results.push((case, consumer.inspect(library.written(how, is_shared)).await));
        }
        results.retain(|(_, result)| !matches!(result, Ok((_, Some(2.0)))));
        assert!(results.is_empty(), "{results:?}");
    }
}

#[stayput::test]
async fn a_tracked_stream_waits_for_the_work_that_makes_its_tensor() {
    if has_gpus(1) {
        let library = library(false).await;
        library.read_early().await.unwrap();
        assert_eq!(library.output().await, Ok(Some(3.0)));
        library.read_after_a_copy().await.unwrap();
        assert_eq!(library.output().await, Ok(Some(4.0)));
    }
}

#[stayput::test]
async fn a_fetched_view_is_not_reused_while_the_named_stream_still_reads_it() {
    if has_gpus(1) {
        for is_per_thread in [false, true] {
            let (producer, library) = (sharing().await, library(is_per_thread).await);
            library.fetch_and_drop(producer.filled(LEN, 1.0)).await.unwrap();
            until_empty(&producer).await;
            producer.keep_filled(LEN, 9.0).await.unwrap();
            assert_eq!(library.output().await, Ok(Some(1.0)));
        }
    }
}

#[stayput::test]
async fn a_tensor_is_not_overwritten_while_a_tracked_stream_still_reads_it() {
    if has_gpus(1) {
        use Overwrite::*;
        let (producer, library) = (sharing().await, library(false).await);
        let twos = producer.filled(LEN, 2.0);
        for how in [FromTheHost, FromTheGpu, Block, Fetch] {
            let written = library.read_and_overwrite(how, &twos).await.unwrap();
            let seen = (library.output().await, uniform(&written));
            assert_eq!(seen, (Ok(Some(1.0)), Ok(Some(2.0))), "{how:?}");
        }
    }
}

#[stayput::test]
async fn a_stream_holds_up_only_the_tensors_that_it_is_tracked_for() {
    if has_gpus(1) {
        let library = library(false).await;
        assert_eq!(uniform(&promptly(library.abandon()).await.unwrap()), Ok(Some(5.0)));
        until_stats(&library, |stats| stats.objects == 0).await;
        let neighbour = Gpu::spawn().beside(&library).await.unwrap();
        assert_eq!(uniform(&promptly(neighbour.filled(LEN, 6.0)).await.unwrap()), Ok(Some(6.0)));
        stayput::kill(&library).await;
    }
}
