//! Ending a call or an object early: cancelling, deadlines, leases and revoking.

use std::sync::Arc;
use std::time::Duration;

use crate::protocol::Ending;
use crate::request::Ping;
use crate::slot::Slot;
use crate::system::Command;
use crate::{ObjectRef, Result, host};

impl Slot {
    /// Tells the keeper, and does not wait for it.
    pub fn end(self: &Arc<Self>, ending: Ending) {
        self.runtime.submit(Command::End(self.clone(), ending));
    }
}

impl<T> ObjectRef<T> {
    /// Fails the call with [`Error::Cancelled`](crate::Error::Cancelled), for every holder, unless
    /// it has finished. It returns at once.
    ///
    /// A call that has not started never does. An async method is dropped at its next `.await`. Any
    /// other runs on, and can ask [`is_cancelled`].
    pub fn cancel(&self) {
        self.slot.end(Ending::Cancel { upstream: false });
    }

    /// Like [`cancel`](Self::cancel), and so are the unfinished calls that this one takes as arguments
    /// or awaits, and theirs in turn, each as soon as nobody else has a ref to it.
    pub fn cancel_upstream(&self) {
        self.slot.end(Ending::Cancel { upstream: true });
    }

    /// Cancels the call, with [`Error::Deadline`](crate::Error::Deadline), unless it has finished
    /// within this time from now.
    pub fn deadline(self, within: Duration) -> Self {
        self.slot.end(Ending::Deadline(within));
        self
    }

    /// [Revokes](Self::revoke) the object after this time from now.
    pub fn lease(self, duration: Duration) -> Self {
        self.slot.end(Ending::Lease(duration));
        self
    }

    /// Takes the object from all its holders, whose later reads get
    /// [`Error::Revoked`](crate::Error::Revoked). Its memory comes back once no tensor that was read
    /// from it, and no read under way, uses it.
    ///
    /// A page list, a sharded version or a unified tensor in the value ends with it, also for those
    /// who have only that. Any other ref in the value stays good.
    ///
    /// It returns when the keeper has done so; other holders hear a moment later. If the wait is
    /// dropped, the object is still revoked.
    pub async fn revoke(&self) -> Result<()> {
        let Slot { runtime, keeper, .. } = &*self.slot;
        self.slot.end(Ending::Lease(Duration::ZERO));
        runtime.ask(keeper, Ping {}).reply().await
    }
}

/// Inside a method or a task, whether its call has been cancelled or is past its deadline.
pub fn is_cancelled() -> bool {
    host::is_cancelled()
}
