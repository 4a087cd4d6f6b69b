//! A stage that does what the test tells it, on its own device.

use std::path::PathBuf;
use std::time::Duration;

use futures::FutureExt;
use futures::future::try_join_all;
use stayput::pipeline::{Backend, Message, Pipeline, PipelineError, Received, Receiving};
use stayput::prelude::*;

use crate::collectives::rank::{Rig, ramp};
use crate::support::Gate;

/// The lengths of a tensor that rides with its header, and of one that does not.
pub const LENS: [usize; 2] = [10, LARGE];
pub const LARGE: usize = 50_000;

/// In a tuple, the error keeps its type on the way to the test.
pub type Outcome<T> = (Result<T, PipelineError>,);

#[derive(Clone, Copy)]
pub struct Line {
    pub rig: Rig,
    pub backend: Backend,
}

impl Line {
    pub fn spawn(self) -> stayput::Spawn<StageHandle> {
        let Rig { kind, amount, transport, .. } = self.rig;
        Stage::spawn().accelerator(kind, amount).transport(transport)
    }

    pub async fn stages<const N: usize>(self) -> [StageHandle; N] {
        try_join_all((0..N).map(|_| self.spawn().into_future())).await.unwrap().try_into().unwrap()
    }

    pub async fn form<const N: usize>(self, capacity: usize) -> ([StageHandle; N], Pipeline) {
        let stages = self.stages().await;
        let pipeline = Pipeline::of(&stages).backend(self.backend).capacity(capacity);
        (stages, pipeline.await.unwrap())
    }
}

/// A message, as it is to be sent or as it was received.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mail {
    pub queue: String,
    pub tag: u64,
    pub text: Option<String>,
    pub tensors: Vec<Tensor>,
}

impl Mail {
    /// Its contents depend on all three.
    pub fn new(queue: &str, tag: u64, len: usize) -> Self {
        let tensors = vec![ramp(len, queue.len() + 10 * tag as usize)];
        Self { queue: queue.into(), tag, text: Some(format!("{queue} {tag}")), tensors }
    }

    /// With no text, it is sent with no header.
    pub fn bare(self) -> Self {
        Self { text: None, ..self }
    }

    pub fn message(&self) -> Message {
        let here = |tensor: &Tensor| tensor.to_device(Device::current()).unwrap();
        let message = Message::new(&self.queue, self.tag).tensors(self.tensors.iter().map(here));
        match &self.text {
            Some(text) => message.args(text),
            None => message.skip_header(),
        }
    }

    /// With its source.
    pub fn of(Received { header, tensors, .. }: Received) -> (usize, Self) {
        assert!(tensors.iter().all(|t| t.is_contiguous() && t.device() == Device::current()));
        let tensors = tensors.iter().map(on_host).collect();
        assert!(header.args::<Vec<u8>>().is_err(), "text is read as another type");
        let (queue, text) = (header.queue().to_owned(), Some(header.args().unwrap()));
        (header.source(), Self { queue, tag: header.tag(), text, tensors })
    }
}

pub fn on_host(tensor: &Tensor) -> Tensor {
    tensor.to_device(Device::CPU).unwrap().copy().unwrap()
}

/// What a receive asks for.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Ask {
    pub queue: String,
    pub from: Option<usize>,
    pub tag: Option<u64>,
    pub timeout: Option<Duration>,
}

impl Ask {
    pub fn any(queue: &str) -> Self {
        Self { queue: queue.into(), ..Self::default() }
    }

    pub fn tag(queue: &str, tag: u64) -> Self {
        Self { tag: Some(tag), ..Self::any(queue) }
    }

    pub fn from(queue: &str, source: usize) -> Self {
        Self { from: Some(source), ..Self::any(queue) }
    }

    fn of<'a>(&'a self, pipeline: &'a Pipeline) -> Receiving<'a> {
        let receive = self.from.into_iter().fold(pipeline.recv(&self.queue), Receiving::from);
        let receive = self.tag.into_iter().fold(receive, Receiving::tag);
        self.timeout.into_iter().fold(receive, Receiving::timeout)
    }
}

#[derive(Default)]
pub struct Stage;

/// Calls on the lane `side` start in their order, and wait side by side.
#[stayput::actor(lane(side, limit = 16))]
impl Stage {
    #[stayput(lane = side)]
    pub async fn send(&self, pipeline: Pipeline, to: usize, mail: Mail) -> Outcome<()> {
        (pipeline.send(to, mail.message()).await.map(drop),)
    }

    #[stayput(lane = side)]
    pub async fn send_within(
        &self,
        pipeline: Pipeline,
        to: usize,
        mail: Mail,
        timeout: Duration,
    ) -> Outcome<()> {
        (pipeline.send(to, mail.message()).timeout(timeout).await.map(drop),)
    }

    pub fn send_now(&self, pipeline: Pipeline, to: usize, mail: Mail) -> Outcome<()> {
        (pipeline.send(to, mail.message()).now().map(drop),)
    }

    /// Ends when the message has been received.
    #[stayput(lane = side)]
    pub async fn hand_over(&self, pipeline: Pipeline, to: usize, mail: Mail) -> Outcome<()> {
        (async { pipeline.send(to, mail.message()).await?.received().await }.await,)
    }

    #[stayput(lane = side)]
    pub async fn recv(&self, pipeline: Pipeline, ask: Ask) -> Outcome<(usize, Mail)> {
        (ask.of(&pipeline).await.map(Mail::of),)
    }

    #[stayput(lane = side)]
    pub async fn recv_now(&self, pipeline: Pipeline, ask: Ask) -> Outcome<Option<(usize, Mail)>> {
        (ask.of(&pipeline).now().await.map(|received| received.map(Mail::of)),)
    }

    /// Sends all, then receives as many, blocking its thread.
    pub fn exchange(&self, pipeline: Pipeline, to: usize, mails: Vec<Mail>) -> Outcome<Vec<Mail>> {
        let send = |mail: &Mail| pipeline.send(to, mail.message()).wait().map(drop);
        let receive = |mail: &Mail| pipeline.recv(&mail.queue).wait().map(|got| Mail::of(got).1);
        (mails.iter().try_for_each(send).and_then(|()| mails.iter().map(receive).collect()),)
    }

    /// Receives `count` messages into one buffer, which must stay where it is.
    pub async fn refill(
        &self,
        pipeline: Pipeline,
        ask: Ask,
        len: usize,
        count: usize,
    ) -> Outcome<Vec<(u64, Tensor)>> {
        let address = |tensor: &Tensor| match tensor.as_bytes() {
            Ok(bytes) => bytes.as_ptr().addr() as u64,
            Err(_) => tensor.device_address().unwrap(),
        };
        let mut buffers = [Tensor::allocate(Device::current(), DType::F32, &[len]).unwrap()];
        let (first, mut all) = (address(&buffers[0]), Vec::new());
        for _ in 0..count {
            let received = ask.of(&pipeline).into_buffers(&mut buffers).await;
            assert_eq!(address(&buffers[0]), first);
            match received {
                Ok(header) => all.push((header.tag(), on_host(&buffers[0]))),
                Err(error) => return (Err(error),),
            }
        }
        (Ok(all),)
    }

    /// Gives the shapes in a header, how many bytes had come by then, and the message.
    pub async fn recv_in_steps(
        &self,
        pipeline: Pipeline,
        ask: Ask,
    ) -> stayput::Result<(Vec<Vec<usize>>, u64, Mail)> {
        let moved = async || {
            let moved = stayput::local_store_stats().await.unwrap().moved;
            moved.values().map(|moved| moved.received_bytes).sum::<u64>()
        };
        let before = moved().await;
        let incoming = ask.of(&pipeline).header().await.unwrap();
        let shapes = incoming.header().layouts().map(|(_, shape)| shape.to_vec()).collect();
        Ok((shapes, moved().await - before, Mail::of(incoming.tensors().await.unwrap()).1))
    }

    /// Takes two headers, and gives up on the tensors of both once they have begun to move.
    pub async fn give_up_twice(&self, pipeline: Pipeline, ask: Ask) {
        let (first, second) = (ask.of(&pipeline).header().await, ask.of(&pipeline).header().await);
        let mut buffers = [Tensor::allocate(Device::current(), DType::F32, &[LARGE]).unwrap()];
        assert!(first.unwrap().tensors().now_or_never().is_none());
        assert!(second.unwrap().into_buffers(&mut buffers).now_or_never().is_none());
    }

    pub async fn drop_after_header(&self, pipeline: Pipeline, ask: Ask) -> Outcome<u64> {
        (ask.of(&pipeline).header().await.map(|incoming| incoming.header().tag()),)
    }

    /// Sends a transposed view and a slice on its device, and a broadcast view on the host.
    pub fn send_views(&self, pipeline: Pipeline, to: usize, matrix: Tensor) -> anyhow::Result<()> {
        let here = matrix.to_device(Device::current())?;
        let broadcast = matrix.slice(0, ..1)?.broadcast_to(matrix.shape())?;
        let views = [here.transpose(0, 1)?, here.slice(1, 1..3)?, broadcast];
        pipeline.send(to, Message::new("views", 0).args("").tensors(views)).now()?;
        Ok(())
    }

    pub async fn recv_on_host(&self, pipeline: Pipeline, ask: Ask) -> anyhow::Result<Vec<Tensor>> {
        let tensors = ask.of(&pipeline).device(Device::CPU).await?.tensors;
        assert!(tensors.iter().all(|tensor| tensor.is_contiguous() && tensor.device().is_cpu()));
        Ok(tensors)
    }

    /// Why each of some bad messages was refused.
    pub fn refusals(&self, pipeline: Pipeline) -> Vec<String> {
        let message = || Message::new("q", 0);
        let bad = [
            Message::new("q".repeat(257), 0),
            message().args(&"a".repeat(1 << 20)),
            message().args(&ramp(1, 0)),
            message().tensors(vec![ramp(1, 0); 4097]),
            message().args(&1).skip_header(),
        ];
        bad.map(|message| pipeline.send(0, message).now().unwrap_err().to_string()).into()
    }

    pub fn block(&self, gate: PathBuf) {
        Gate::pass(&gate);
    }

    pub fn panic(&self) {
        panic!("as the test asked");
    }

    /// Ends after the calls that were made before it on its lane have started.
    #[stayput(lane = side)]
    pub async fn flush(&self) {}
}

/// What a call gave.
pub async fn outcome<T>(call: ObjectRef<Outcome<T>>) -> Result<T, PipelineError>
where
    T: serde::de::DeserializeOwned + Send + 'static,
{
    call.await.unwrap().0
}

pub async fn ok<T: serde::de::DeserializeOwned + Send + 'static>(call: ObjectRef<Outcome<T>>) -> T {
    outcome(call).await.unwrap()
}
