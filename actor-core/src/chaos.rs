//! Faults on request, for tests.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::future::try_join;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use stayput_scheduler::{Fault, Query};
use stayput_transports::link::{Impairment, Peer};

use crate::request::{self, Request};
use crate::runtime::Runtime;
use crate::slot::Slot;
use crate::{ActorHandle, Error, Result};

const DURATION_LIMIT: Duration = Duration::from_secs(24 * 60 * 60);
const DETECTION_FLOOR: Duration = Duration::from_millis(50);

/// A step of the object protocol at which a fault can be [injected](Process::fail_at).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Point {
    /// A call has reached its actor's process.
    Call,
    /// Its method has returned, and nobody has been told.
    Publish,
    /// Refs are about to be sent.
    Lend,
    /// Refs have arrived, and their keepers have not been told.
    Adopt,
    /// A keeper is about to record a new holder.
    Acquire,
    /// A keeper is about to lease an object to a consumer.
    Lease,
    /// It is about to describe a transfer.
    Describe,
    /// It has answered, and the consumer has yet to get the bytes.
    Serve,
    /// A consumer is about to map or receive the bytes.
    Receive,
    /// It has them, and has yet to check that they count.
    Land,
    /// A keeper is about to end a lease.
    Close,
    /// It is about to take a holder off an object.
    Release,
    /// It is about to free an object.
    Free,
}

impl Point {
    /// Every point, in the order in which an object passes them.
    pub const ALL: &[Self] = &[
        Self::Call,
        Self::Publish,
        Self::Lend,
        Self::Adopt,
        Self::Acquire,
        Self::Lease,
        Self::Describe,
        Self::Serve,
        Self::Receive,
        Self::Land,
        Self::Close,
        Self::Release,
        Self::Free,
    ];
}

/// What happens at a [`Point`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Effect {
    /// The process gets SIGKILL.
    Crash,
    /// The thread that takes the step stands still for this long.
    Stall(Duration),
    /// The transfer fails. It is for `Describe`, `Receive` and `Land`.
    Error,
}

/// The faults that wait in one process.
#[derive(Default)]
pub(crate) struct Traps {
    is_armed: AtomicBool,
    set: Mutex<Vec<(Point, Effect)>>,
}

impl Traps {
    pub fn set(&self, point: Point, effect: Effect) {
        let mut set = self.set.lock();
        set.push((point, effect));
        self.is_armed.store(true, Ordering::Relaxed);
    }

    pub fn is_armed(&self) -> bool {
        self.is_armed.load(Ordering::Relaxed)
    }

    /// At a step that cannot fail.
    #[inline]
    pub fn pass(&self, point: Point) {
        let _ = self.check(point);
    }

    #[inline]
    pub fn check(&self, point: Point) -> Result<(), String> {
        if self.is_armed() { self.spring(point) } else { Ok(()) }
    }

    #[cold]
    fn spring(&self, point: Point) -> Result<(), String> {
        let mut set = self.set.lock();
        let Some(at) = set.iter().position(|trap| trap.0 == point) else { return Ok(()) };
        let (_, effect) = set.remove(at);
        self.is_armed.store(!set.is_empty(), Ordering::Relaxed);
        drop(set);
        match effect {
            Effect::Crash => {
                use rustix::process::{Signal, getpid, kill_process};
                kill_process(getpid(), Signal::KILL).map_err(|cause| cause.to_string())
            }
            Effect::Stall(duration) => {
                std::thread::sleep(duration);
                Ok(())
            }
            Effect::Error => Err(format!("a fault was injected at {point:?}")),
        }
    }

    pub fn count(&self) -> usize {
        self.set.lock().len()
    }
}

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
    Runtime::current()?.query(Query::Fault(fault)).reply().await.map(drop)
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
