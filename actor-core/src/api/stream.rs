//! Methods that yield a stream of refs.
//!
//! The caller keeps the stream. Each item is an object of the producer's, whose ref it sends in a
//! request that is answered when the caller takes it. Unanswered requests are the back-pressure.

use std::collections::VecDeque;
use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::future::BoxFuture;
use futures::{FutureExt, Stream, StreamExt};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use stayput_gpu_objects::Envelope;
use tokio::sync::mpsc;

use super::handle::RawHandle;
use crate::proto::request::{self, ItemFate};
use crate::shell::ask::Asked;
use crate::shell::runtime::Runtime;
use crate::shell::slot::Slot;
use crate::shell::streams::Item;
use crate::{Error, ObjectRef, Result};

const DEFAULT_LIMIT: usize = 16;

/// A parameter through which a method yields items. Its caller passes nothing for it, and gets a
/// [`RefStream`] in place of a ref. The stream ends when the method does.
pub struct Yield<T> {
    stream: ObjectRef<()>,
    untaken: VecDeque<Asked<request::Yield>>,
    limit: usize,
    item: PhantomData<fn(T)>,
}

impl<T: Serialize + DeserializeOwned> Yield<T> {
    /// How many items may wait for the caller. The default is 16, and the least is 1.
    pub fn set_limit(&mut self, items: usize) {
        self.limit = items.max(1);
    }

    /// Publishes an item, and waits while the limit is reached. Its tensors stay where they are.
    ///
    /// It fails with [`Error::Cancelled`] once the stream has been dropped. If the wait is dropped,
    /// the item is still sent.
    pub async fn send(&mut self, item: T) -> Result<()> {
        let Slot { runtime, keeper, object: stream, .. } = &*self.stream.slot;
        let envelope = Envelope::encode::<T, Error>(&item)?;
        drop(item);
        Slot::check_refs_in(&envelope, runtime)?;
        let inline = envelope.as_inline().filter(|_| envelope.holds().is_empty());
        let inline = inline.map(|body| (body.to_vec().into(), envelope.structure.clone()));
        let (request, item) =
            (request::Yield { stream: *stream, inline }, Slot::publish(runtime, Ok(envelope)));
        self.untaken.push_back(runtime.ask_with(keeper, request, vec![item]));
        loop {
            let is_full = self.untaken.len() >= self.limit;
            let Some(oldest) = self.untaken.front_mut() else { return Ok(()) };
            let answer = match oldest.reply().now_or_never() {
                Some(answer) => answer,
                None if is_full => oldest.reply().await,
                None => return Ok(()),
            };
            self.untaken.pop_front();
            if answer? == ItemFate::Dropped {
                return Err(Error::Cancelled { object: *stream });
            }
        }
    }

    /// Like [`send`](Self::send), for a method that is not async.
    pub fn blocking_send(&mut self, item: T) -> Result<()> {
        stayput_transports::block_on(self.send(item))
    }
}

impl<T> Yield<T> {
    fn new(stream: ObjectRef<()>) -> Self {
        Self { stream, untaken: VecDeque::new(), limit: DEFAULT_LIMIT, item: PhantomData }
    }
}

impl<T> fmt::Debug for Yield<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Yield({} of {} untaken)", self.untaken.len(), self.limit)
    }
}

#[doc(hidden)]
impl<T> Serialize for Yield<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.stream.serialize(serializer)
    }
}

#[doc(hidden)]
impl<'de, T> Deserialize<'de> for Yield<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        ObjectRef::deserialize(deserializer).map(Self::new)
    }
}

/// The refs that a method [yields](Yield), in order. If the method fails, or its actor dies, that
/// error is the last item.
///
/// Dropping it [cancels](ObjectRef::cancel) the call.
#[must_use = "dropping a stream cancels its call"]
pub struct RefStream<T> {
    token: Arc<Slot>,
    items: mpsc::UnboundedReceiver<Item>,
    call: ObjectRef<()>,
    /// Until the call has ended. The lock is never taken, and only makes the stream `Sync`.
    ending: Option<Mutex<BoxFuture<'static, Result<()>>>>,
    error: Option<Error>,
    item: PhantomData<fn() -> T>,
}

/// Tells the macro what a [`Yield`] yields.
pub trait Yields {
    /// The type of the items.
    type Item;
}

impl<T> Yields for Yield<T> {
    type Item = T;
}

impl RawHandle {
    /// Has `call` send a call that takes the other end of a new stream.
    pub fn stream<T>(&self, call: impl FnOnce(Yield<T>) -> ObjectRef<()>) -> RefStream<T> {
        RefStream::open(&self.slot.runtime, call)
    }
}

impl<T> RefStream<T> {
    pub(crate) fn open(runtime: &Runtime, call: impl FnOnce(Yield<T>) -> ObjectRef<()>) -> Self {
        let token = Slot::publish(runtime, Envelope::encode(&()));
        token.is_token.store(true, std::sync::atomic::Ordering::Relaxed);
        let items = runtime.streams.open(token.object);
        let call = call(Yield::new(ObjectRef::new(token.clone())));
        let ending = Some(Mutex::new((&call).into_future()));
        RefStream { token, items, call, ending, error: None, item: PhantomData }
    }

    /// The next ref, or `None` after the last. Cancel safe.
    pub async fn next(&mut self) -> Option<Result<ObjectRef<T>>> {
        StreamExt::next(self).await
    }
}

impl<T> Stream for RefStream<T> {
    type Item = Result<ObjectRef<T>>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        // First, since every item has come by the time that the call has ended.
        let ending = self.ending.as_mut().map(|it| it.get_mut().poll_unpin(context));
        if let Some(Poll::Ready(ended)) = ending {
            (self.ending, self.error) = (None, ended.err());
            self.token.runtime.streams.close(self.token.object);
        }
        self.items.poll_recv(context).map(|item| match item {
            Some((item, asker)) => {
                self.token.runtime.reply(asker, Ok(ItemFate::Taken), Vec::new());
                Some(Ok(ObjectRef::new(item)))
            }
            None => self.error.take().map(Err),
        })
    }
}

impl<T> Drop for RefStream<T> {
    fn drop(&mut self) {
        let runtime = &self.token.runtime;
        if self.ending.is_some() {
            self.call.cancel();
            runtime.streams.close(self.token.object);
        }
        while let Ok((_, asker)) = self.items.try_recv() {
            runtime.reply(asker, Ok(ItemFate::Dropped), Vec::new());
        }
    }
}

impl<T> fmt::Debug for RefStream<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RefStream({:?})", self.call)
    }
}
