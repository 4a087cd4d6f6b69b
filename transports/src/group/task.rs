//! An operation that has been issued.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};

use futures::FutureExt;
use tokio::sync::oneshot;

use super::error::Result;
use super::{GroupError, Member};

/// An operation of a group, which runs in the background. Await it, or [`wait`](Self::wait) for it.
///
/// Dropping it does not cancel the operation, since the other ranks count on it.
#[must_use = "an operation's error shows only when it is awaited"]
pub struct Task<T> {
    state: State<T>,
    is_awaited: Arc<AtomicBool>,
}

enum State<T> {
    Running(oneshot::Receiver<Result<T>>),
    Refused(GroupError),
}

impl<T: Send + 'static> Task<T> {
    /// `work` is given the member, and a flag that is up while the task is being awaited.
    pub(super) fn spawn<F>(member: &Member, work: impl FnOnce(Member, Arc<AtomicBool>) -> F) -> Self
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let (is_awaited, (end, ended)) = (Arc::<AtomicBool>::default(), oneshot::channel());
        let (work, kept) = (work(member.clone(), is_awaited.clone()), member.clone());
        let run = async move {
            let result = kept.group.guard(work).await;
            drop(kept);
            let _ = end.send(result);
        };
        member.group.engine.post.spawn(Box::pin(member.group.tasks.track_future(run)));
        Self { state: State::Running(ended), is_awaited }
    }
}

impl<T> Task<T> {
    #[doc(hidden)]
    pub fn refused(error: GroupError) -> Self {
        Self { state: State::Refused(error), is_awaited: Arc::default() }
    }

    /// Whether it has ended, well or badly.
    pub fn is_finished(&self) -> bool {
        match &self.state {
            State::Running(running) => running.is_terminated() || !running.is_empty(),
            State::Refused(_) => true,
        }
    }

    /// Blocks this thread until it has ended. It is for methods that are not async.
    pub fn wait(self) -> Result<T, GroupError> {
        crate::block_on(self)
    }
}

/// Cancel safe, through a `&mut Task`.
impl<T> Future for Task<T> {
    type Output = Result<T, GroupError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.is_awaited.store(true, Ordering::Relaxed);
        match &mut self.state {
            State::Running(running) => {
                running.poll_unpin(cx).map(|ended| ended.unwrap_or(Err(GroupError::Destroyed)))
            }
            State::Refused(error) => Poll::Ready(Err(error.clone())),
        }
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.is_awaited.store(false, Ordering::Relaxed);
    }
}

impl<T> fmt::Debug for Task<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Task").field("is_finished", &self.is_finished()).finish()
    }
}
