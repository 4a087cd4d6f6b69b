//! Faults on request, for tests.

use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join;
use stayput_scheduler::{Fault, Query};
use stayput_transports::link::{Impairment, Peer};

pub use crate::proto::faults::{Effect, Point};
use crate::proto::request::{self, Request};
use crate::shell::query::ask;
use crate::shell::runtime::Runtime;
use crate::shell::slot::Slot;
use crate::{ActorHandle, Error, Result};

const DURATION_LIMIT: Duration = Duration::from_secs(24 * 60 * 60);
const DETECTION_FLOOR: Duration = Duration::from_millis(50);

/// A process to put faults on. For a restartable actor, that is the incarnation that serves when
/// each fault is asked for.
#[derive(Clone)]
pub struct Process(Option<Arc<Slot>>);

fn bounded(duration: Duration) -> Result<Duration> {
    match duration <= DURATION_LIMIT {
        true => Ok(duration),
        false => Err(Error::usage("a fault lasts at most 24 hours")),
    }
}

async fn inject(fault: Fault) -> Result<()> {
    ask(Query::Fault(fault)).await
}

impl Process {
    /// An actor's. This keeps the actor alive, as a handle does.
    pub fn of(actor: &impl ActorHandle) -> Self {
        Self(Some(actor.__raw().slot.clone()))
    }

    /// The calling one.
    pub fn this() -> Self {
        Self(None)
    }

    async fn peer(&self) -> Result<Arc<Peer>> {
        match &self.0 {
            Some(slot) => slot.process().await,
            None => Ok(Runtime::current()?.me.clone()),
        }
    }

    async fn ask(&self, request: impl Request<Reply = ()> + Send) -> Result<()> {
        Runtime::current()?.ask(&self.peer().await?, request).reply().await
    }

    /// Sends it SIGKILL, on whichever node it is, and returns when its death is known.
    pub async fn crash(&self) -> Result<()> {
        let peer = self.peer().await?;
        inject(Fault::Crash(peer.id)).await?;
        Runtime::current()?.death_of(&peer).await;
        Ok(())
    }

    /// Sends it SIGSTOP now, and SIGCONT after `duration`.
    pub async fn freeze(&self, duration: Duration) -> Result<()> {
        inject(Fault::Freeze(self.peer().await?.id, bounded(duration)?)).await
    }

    /// Has `effect` happen once, when it next comes to `point`.
    pub async fn fail_at(&self, point: Point, effect: Effect) -> Result<()> {
        match (point, effect) {
            (Point::Describe | Point::Receive | Point::Land, _) | (_, Effect::Crash) => {}
            (_, Effect::Stall(duration)) => drop(bounded(duration)?),
            (_, Effect::Error) => {
                return Err(Error::usage(format!("{point:?} cannot fail; crash or stall there")));
            }
        }
        self.ask(request::Trap { point, effect }).await
    }

    async fn impair(&self, from: &Self, impairment: Impairment, duration: Duration) -> Result<()> {
        let (from, duration) = (from.peer().await?.id, bounded(duration)?);
        self.ask(request::Impair { from, impairment, duration }).await
    }

    /// For `duration`, no message from `other` reaches it. The other direction is left open.
    pub async fn cut_from(&self, other: &Self, duration: Duration) -> Result<()> {
        self.impair(other, Impairment::Cut, duration).await
    }

    /// For `duration`, no message passes between the two.
    pub async fn partition(&self, other: &Self, duration: Duration) -> Result<()> {
        // This process must still hear the other's answer.
        if self.0.is_none() || other.0.is_none() {
            let (this, other) = if self.0.is_none() { (self, other) } else { (other, self) };
            other.cut_from(this, duration).await?;
            return this.cut_from(other, duration).await;
        }
        try_join(self.cut_from(other, duration), other.cut_from(self, duration)).await.map(drop)
    }

    /// For `duration`, this share of the frames from `other` is lost, each with its connection.
    pub async fn lose_from(&self, other: &Self, share: f64, duration: Duration) -> Result<()> {
        if !(0.0..=1.0).contains(&share) {
            return Err(Error::usage(format!("a share is from 0 to 1, not {share}")));
        }
        self.impair(other, Impairment::Loss(share), duration).await
    }

    /// For `duration`, messages from `other` are late by `delay`.
    pub async fn delay_from(
        &self,
        other: &Self,
        delay: Duration,
        duration: Duration,
    ) -> Result<()> {
        self.impair(other, Impairment::Delay(bounded(delay)?), duration).await
    }
}

impl std::fmt::Debug for Process {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Process({})", self.0.as_ref().map_or("this", |slot| &slot.keeper.name))
    }
}

/// Sets how long a silent node or process is waited for, on a driver's own cluster. Call it before
/// starting anything. On any other cluster that is the head's `detection_ms`.
pub fn set_detection(detection: Duration) -> Result<()> {
    let runtime = Runtime::current()?;
    let local = runtime.local.as_ref().ok_or_else(|| {
        Error::usage("only a driver's own cluster takes this; give the head `detection_ms`")
    })?;
    if !(DETECTION_FLOOR..=DURATION_LIMIT).contains(&detection) {
        return Err(Error::usage(format!("the detection time is {DETECTION_FLOOR:?} to 24 hours")));
    }
    local.set_detection(detection);
    runtime.set_detection(detection);
    Ok(())
}

/// Kills a node's workers as its machine's failure would. The node then joins again, empty.
pub async fn crash_node(name: &str) -> Result<()> {
    inject(Fault::CrashNode(name.to_owned())).await
}

/// Has a node and its workers stand still for `duration`.
pub async fn freeze_node(name: &str, duration: Duration) -> Result<()> {
    inject(Fault::FreezeNode(name.to_owned(), bounded(duration)?)).await
}

/// Cuts a node off from the head for `duration`. Its workers run on, and reach their peers.
pub async fn cut_node(name: &str, duration: Duration) -> Result<()> {
    inject(Fault::CutNode(name.to_owned(), bounded(duration)?)).await
}
