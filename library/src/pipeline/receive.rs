//! Receiving: taking a header out of a queue, then its tensors, then giving the room back.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use stayput_gpu_objects::{Device, Tensor};
use stayput_transports::block_on;

use super::cargo::{Cargo, Delivery};
use super::error::Result;
use super::message::{Head, Layouts, hash, layouts_of};
use super::queues::{Filter, Queued, Queues};
use super::station::{Frame, Letter};
use super::{Header, Pipeline, PipelineError, Received, timed_out};

/// A receive, made by [`Pipeline::recv`]. Await it for the whole message.
///
/// It is cancel safe: dropped while the tensors are moving, it puts the message back.
#[derive(Debug)]
#[must_use = "nothing is received until this is awaited"]
pub struct Receiving<'a> {
    pipeline: &'a Pipeline,
    queue: &'a str,
    filter: Filter,
    timeout: Option<Duration>,
    device: Device,
}

/// A message whose header has been received and whose tensors have not. It counts against its
/// queue's bound until they are, or it is dropped.
pub struct Incoming {
    pipeline: Pipeline,
    rank: usize,
    header: Header,
    number: u64,
    cargo: Option<Cargo>,
    /// Whether its tensors are on their way, so that a drop only cancels the wait for them.
    is_moving: bool,
    device: Device,
}

impl<'a> Receiving<'a> {
    pub(super) fn new(pipeline: &'a Pipeline, queue: &'a str) -> Self {
        let (filter, device) = (Filter::default(), Device::current());
        Self { pipeline, queue, filter, timeout: None, device }
    }

    /// Takes only a message from this rank.
    pub fn from(mut self, source: usize) -> Self {
        self.filter.source = Some(source);
        self
    }

    /// Takes only a message with this tag. Others stay queued, and keep their room.
    pub fn tag(mut self, tag: u64) -> Self {
        self.filter.tag = Some(tag);
        self
    }

    /// Gives up with [`PipelineError::Timeout`] if no such message has come by then.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// The input device, on which the tensors arrive. The default is [`Device::current`].
    pub fn device(mut self, device: Device) -> Self {
        self.device = device;
        self
    }

    /// Like awaiting it, for methods that are not async.
    pub fn wait(self) -> Result<Received> {
        block_on(self)
    }

    /// The message if it has come, and otherwise `None` at once. Cancel safe.
    pub async fn now(self) -> Result<Option<Received>> {
        match self.header_now()? {
            Some(incoming) => incoming.tensors().await.map(Some),
            None => Ok(None),
        }
    }

    /// Waits for the header alone. Cancel safe.
    pub async fn header(self) -> Result<Incoming> {
        self.claim(None).await
    }

    /// The header if it has come, and otherwise `None`.
    pub fn header_now(self) -> Result<Option<Incoming>> {
        self.check_source()?;
        let endpoint = self.pipeline.endpoint()?;
        let taken = endpoint.attempt(|queues| self.take(queues, None)).transpose()?;
        Ok(taken.map(|queued| self.incoming(endpoint.rank, queued, None)))
    }

    /// Receives a message, with or without a header, [into buffers](Incoming::into_buffers). If
    /// they do not fit it, it stays queued and they are as they were. If this is dropped, no
    /// message is lost.
    pub async fn into_buffers(self, buffers: &mut [Tensor]) -> Result<Header> {
        self.claim(Some(layouts_of(buffers))).await?.into_buffers(buffers).await
    }

    fn check_source(&self) -> Result<()> {
        self.filter.source.map_or(Ok(()), |source| self.pipeline.check_rank(source))
    }

    async fn claim(&self, buffers: Option<Layouts>) -> Result<Incoming> {
        self.check_source()?;
        let endpoint = self.pipeline.endpoint()?;
        let take = |queues: &mut _| self.take(queues, buffers.as_ref());
        let Some(taken) = endpoint.until(self.timeout, take).await else {
            let tag = self.filter.tag.map_or("a message".into(), |tag| format!("message {tag}"));
            let from = self.filter.source.map(|rank| format!(" from rank {rank}"));
            let what = format!("{tag}{} in queue {:?}", from.unwrap_or_default(), self.queue);
            return Err(timed_out(what, self.timeout));
        };
        Ok(self.incoming(endpoint.rank, taken?, buffers))
    }

    fn take(
        &self,
        queues: &mut Queues<Letter>,
        buffers: Option<&Layouts>,
    ) -> Option<Result<Queued<Letter>>> {
        queues.take(self.queue, self.filter, |Queued { source, tag, message }| {
            let reason = match (&message.head, buffers) {
                (Head::Whole { layouts, .. }, Some(ours)) if layouts != ours => {
                    misfit(layouts, ours)
                }
                (Head::Skipped { layouts_hash }, Some(ours)) if *layouts_hash != hash(ours) => {
                    format!(
                        "has no header, and other types or shapes than the buffers' {ours:?}; \
                         send a header when they change"
                    )
                }
                (Head::Skipped { .. }, None) => "has no header; use into_buffers()".into(),
                _ => return Ok(()),
            };
            let queue = self.queue.to_owned();
            Err(PipelineError::Shapes { from: *source, queue, tag: *tag, reason })
        })
    }

    fn incoming(&self, rank: usize, queued: Queued<Letter>, buffers: Option<Layouts>) -> Incoming {
        let Queued { source, tag, message: Letter { number, head, cargo } } = queued;
        let (args, layouts) = match head {
            Head::Whole { args, layouts } => (args, layouts),
            Head::Skipped { .. } => (Bytes::new(), buffers.expect("it was checked against them")),
        };
        let header = Header { source, queue: self.queue.to_owned(), tag, args, layouts };
        let (pipeline, device) = (self.pipeline.clone(), self.device);
        Incoming { pipeline, rank, header, number, cargo: Some(cargo), is_moving: false, device }
    }
}

fn misfit(theirs: &Layouts, ours: &Layouts) -> String {
    format!("has the tensors {theirs:?}, and the buffers are {ours:?}")
}

impl<'a> IntoFuture for Receiving<'a> {
    type Output = Result<Received>;
    type IntoFuture = BoxFuture<'a, Result<Received>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async { self.header().await?.tensors().await })
    }
}

impl Incoming {
    /// The message's source, tag, arguments and shapes.
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// Brings the tensors onto the input device. If this is dropped meanwhile, the message goes
    /// back to its queue.
    pub async fn tensors(mut self) -> Result<Received> {
        let (delivery, cargo) = self.start();
        let arrived = delivery.take(cargo).await;
        self.cargo = None;
        let arrived = arrived?;
        let tensors = arrived.iter().map(|tensor| tensor.to_device(self.device));
        Ok(Received { header: self.header.clone(), tensors: tensors.collect::<Result<_, _>>()? })
    }

    /// Brings the tensors into `buffers`, which have their types and shapes and may be on any
    /// device. A buffer that is not [unique](Tensor::is_unique) is replaced by fresh memory.
    ///
    /// If this is dropped meanwhile, the message goes back to its queue. Then, and if the transfer
    /// fails, buffers that were being written are left with no elements, never with a mix.
    pub async fn into_buffers(mut self, buffers: &mut [Tensor]) -> Result<Header> {
        let (Header { source, queue, tag, layouts, .. }, ours) =
            (&self.header, layouts_of(buffers));
        if *layouts != ours {
            let (queue, reason) = (queue.clone(), misfit(layouts, &ours));
            return Err(PipelineError::Shapes { from: *source, queue, tag: *tag, reason });
        }
        let (delivery, cargo) = self.start();
        let filled = delivery.fill(cargo, buffers).await;
        self.cargo = None;
        filled.map(|()| self.header.clone())
    }

    fn start(&mut self) -> (Delivery<'_>, &mut Cargo) {
        self.is_moving = true;
        let Self { pipeline, header, number, cargo, .. } = self;
        (Delivery { pipeline, header, number: *number }, cargo.as_mut().expect("it starts once"))
    }

    fn put_back(&self, cargo: Cargo) {
        let Header { source, queue, tag, args, layouts } = self.header.clone();
        let message = Letter { number: self.number, head: Head::Whole { args, layouts }, cargo };
        if let Ok(endpoint) = self.pipeline.endpoint() {
            endpoint.put_back(queue, Queued { source, tag, message });
        }
    }

    fn delivery(&self) -> Delivery<'_> {
        Delivery { pipeline: &self.pipeline, header: &self.header, number: self.number }
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        match self.cargo.take() {
            Some(cargo) if self.is_moving => return self.put_back(cargo),
            Some(cargo) => self.delivery().discard(cargo),
            None => {}
        }
        // It fails only if the pipeline has ended, and then nobody needs the room.
        let _ = self.pipeline.post(self.rank, self.header.source, Frame::Receipt(self.number));
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Incoming").field(&self.header).finish()
    }
}
