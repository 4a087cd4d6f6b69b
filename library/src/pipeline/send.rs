//! Sending: taking room in the destination's queue, then posting.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use stayput_transports::block_on;

use super::cargo::Cargo;
use super::error::Result;
use super::message::Head;
use super::queues::Queues;
use super::station::{Endpoint, Frame, Letter};
use super::{Message, Pipeline, PipelineError, timed_out};

/// A send, made by [`Pipeline::send`].
///
/// Awaited, it waits for room in the queue and not for the receiver. That is cancel safe: nothing
/// is sent unless it ends well.
#[derive(Debug)]
#[must_use = "nothing is sent until this is awaited"]
pub struct Sending<'a> {
    pipeline: &'a Pipeline,
    to: usize,
    message: Message,
    timeout: Option<Duration>,
}

/// A message that has been sent. It arrives whether or not this is kept.
pub struct Sent {
    endpoint: Arc<Endpoint>,
    number: u64,
}

impl<'a> Sending<'a> {
    pub(super) fn new(pipeline: &'a Pipeline, to: usize, message: Message) -> Self {
        Self { pipeline, to, message, timeout: None }
    }

    /// Gives up with [`PipelineError::Timeout`] if there is no room by then.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Sends with no waiting, or fails with [`PipelineError::Full`].
    pub fn now(mut self) -> Result<Sent> {
        let (endpoint, head, cargo) = self.prepare()?;
        let reserve_or_refuse = |queues: &mut Queues<_>| {
            let (to, queue, capacity) = (self.to, &self.message.queue, queues.capacity);
            let full = || Err(PipelineError::Full { to, queue: queue.clone(), capacity });
            Some(self.reserve(queues).unwrap_or_else(full))
        };
        let number = endpoint.attempt(reserve_or_refuse).expect("it always answers")?;
        self.post(endpoint, Letter { number, head, cargo })
    }

    /// Like awaiting it, for methods that are not async.
    pub fn wait(self) -> Result<Sent> {
        block_on(self)
    }

    fn prepare(&mut self) -> Result<(Arc<Endpoint>, Head, Cargo)> {
        self.pipeline.check_rank(self.to)?;
        let (endpoint, head) = (self.pipeline.endpoint()?, self.message.head()?);
        endpoint.check_open()?;
        Ok((endpoint, head, Cargo::pack(self.pipeline.0.backend, &mut self.message.tensors)?))
    }

    fn reserve(&self, queues: &mut Queues<Letter>) -> Option<Result<u64>> {
        queues.handle_send(self.to, &self.message.queue, self.message.tensors.len()).map(Ok)
    }

    fn post(self, endpoint: Arc<Endpoint>, letter: Letter) -> Result<Sent> {
        let Self { pipeline, to, message: Message { queue, tag, tensors, .. }, .. } = self;
        let number = letter.number;
        let posted = letter
            .cargo
            .ship(pipeline, to, number, &tensors)
            .and_then(|()| pipeline.post(endpoint.rank, to, Frame::Message { queue, tag, letter }));
        posted.inspect_err(|_| endpoint.handle_frame(to, Frame::Receipt(number)))?;
        Ok(Sent { endpoint, number })
    }
}

impl<'a> IntoFuture for Sending<'a> {
    type Output = Result<Sent>;
    type IntoFuture = BoxFuture<'a, Result<Sent>>;

    fn into_future(mut self) -> Self::IntoFuture {
        Box::pin(async move {
            let (endpoint, head, cargo) = self.prepare()?;
            let Some(number) = endpoint.until(self.timeout, |queues| self.reserve(queues)).await
            else {
                let what = format!("room in queue {:?} of rank {}", self.message.queue, self.to);
                return Err(timed_out(what, self.timeout));
            };
            self.post(endpoint, Letter { number: number?, head, cargo })
        })
    }
}

impl Sent {
    /// Waits until the destination has received the message, tensors and all. Cancel safe.
    pub async fn received(&self) -> Result<()> {
        let check = |queues: &mut Queues<_>| queues.is_received(self.number).then_some(Ok(()));
        self.endpoint.until(None, check).await.expect("it has no timeout")
    }
}

impl fmt::Debug for Sent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sent").field("number", &self.number).finish_non_exhaustive()
    }
}
