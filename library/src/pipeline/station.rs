//! A stage's end of a pipeline, and the actor that keeps it.
//!
//! Frames come in on the station's own lane or on the link's thread, so a stage that is busy still
//! has its queues filled and its room given back.

use std::pin::pin;
use std::sync::{Arc, LazyLock, OnceLock, Weak};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use stayput_actor_core::generated::RawHandle;
use stayput_actor_core::internal::member_of;
use stayput_actor_core::{ActorHandle, Error, Group, this};
use stayput_transports::group::{GroupError, Listener};
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use super::cargo::Cargo;
use super::error::Result;
use super::message::Head;
use super::queues::{Queued, Queues};
use super::{PipelineError, PipelineId};
use crate::timeout::within;

/// The endpoints of this process's stations.
static ENDPOINTS: LazyLock<Mutex<FxHashMap<PipelineId, Weak<Endpoint>>>> =
    LazyLock::new(Mutex::default);

/// What one stage says to another.
#[derive(Serialize, Deserialize)]
pub(super) enum Frame {
    Message {
        queue: String,
        tag: u64,
        letter: Letter,
    },
    /// The hearer's message with this number has been received.
    Receipt(u64),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Letter {
    pub number: u64,
    pub head: Head,
    pub cargo: Cargo,
}

pub(super) struct Endpoint {
    pub rank: usize,
    state: Mutex<State>,
    changed: Notify,
}

struct State {
    queues: Queues<Letter>,
    end: Option<PipelineError>,
}

impl Endpoint {
    pub fn find(id: PipelineId) -> Option<Arc<Self>> {
        ENDPOINTS.lock().get(&id)?.upgrade()
    }

    pub fn handle_frame(&self, source: usize, frame: Frame) {
        match frame {
            Frame::Message { queue, tag, letter } => {
                let queued = Queued { source, tag, message: letter };
                self.state.lock().queues.handle_arrival(queue, queued)
            }
            Frame::Receipt(number) => self.state.lock().queues.handle_receipt(number),
        }
        self.changed.notify_waiters();
    }

    pub fn put_back(&self, queue: String, queued: Queued<Letter>) {
        let number = queued.message.number;
        self.state.lock().queues.handle_return(queue, queued, |other| other.number < number);
        self.changed.notify_waiters();
    }

    /// Tries something once. If it finds nothing and the pipeline has ended, that is the error.
    pub fn attempt<T>(
        &self,
        attempt: impl FnOnce(&mut Queues<Letter>) -> Option<Result<T>>,
    ) -> Option<Result<T>> {
        let mut state = self.state.lock();
        attempt(&mut state.queues).or_else(|| state.end.clone().map(Err))
    }

    /// Tries after every change. `None` if the time is up. Cancel safe.
    pub async fn until<T>(
        &self,
        timeout: Option<Duration>,
        mut attempt: impl FnMut(&mut Queues<Letter>) -> Option<Result<T>>,
    ) -> Option<Result<T>> {
        let keep_trying = async {
            loop {
                let mut changed = pin!(self.changed.notified());
                changed.as_mut().enable();
                if let Some(result) = self.attempt(&mut attempt) {
                    return result;
                }
                changed.await;
            }
        };
        within(timeout, keep_trying).await
    }

    pub fn check_open(&self) -> Result<()> {
        self.state.lock().end.clone().map_or(Ok(()), Err)
    }

    fn end(&self, cause: PipelineError) {
        self.state.lock().end.get_or_insert(cause);
        self.changed.notify_waiters();
    }
}

impl Listener for Endpoint {
    fn handle_letter(&self, from: usize, letter: Bytes) {
        match postcard::from_bytes(&letter) {
            Ok(frame) => self.handle_frame(from, frame),
            Err(cause) => self.end(PipelineError::usage(format!(
                "rank {from} sent a frame that this program cannot read: {cause}"
            ))),
        }
    }

    fn handle_end(&self, cause: GroupError) {
        self.end(cause.into());
    }
}

pub(super) struct Station {
    id: PipelineId,
    endpoint: Arc<Endpoint>,
    group: Group,
    /// A pipeline keeps its stages alive.
    stage: RawHandle,
    following: OnceLock<AbortOnDropHandle<()>>,
}

#[stayput_macros::actor(lane(wire))]
impl Station {
    pub(super) fn new(
        id: PipelineId,
        group: Group,
        capacity: usize,
        stage: RawHandle,
    ) -> Result<Self, GroupError> {
        let state = Mutex::new(State { queues: Queues::new(capacity), end: None });
        let endpoint = Arc::new(Endpoint { rank: group.rank()?, state, changed: Notify::new() });
        member_of(&group)?.listen(endpoint.clone())?;
        ENDPOINTS.lock().insert(id, Arc::downgrade(&endpoint));
        Ok(Self { id, endpoint, group, stage, following: OnceLock::new() })
    }

    /// A stage that is stopped, or is packed, can end while its process goes on. From now on that
    /// ends the pipeline, and then this station, which would keep the process running.
    #[stayput(lane = wire)]
    pub(super) async fn follow_stage(&self) -> Result<(), Error> {
        let (end, stop) = (self.stage.watch_here(), this::<StationHandle>()?.__raw().stop_here());
        let group = self.group.clone();
        let follow = async move {
            let cause = match end.await {
                Error::Died { cause, .. } => cause.to_string(),
                other => other.to_string(),
            };
            if let Ok(member) = member_of(&group) {
                member.die(cause);
            }
            stop.await;
        };
        self.following.get_or_init(|| AbortOnDropHandle::new(tokio::spawn(follow)));
        Ok(())
    }

    #[stayput(lane = wire)]
    pub(super) fn deliver(&self, source: usize, frame: Frame) {
        self.endpoint.handle_frame(source, frame);
    }
}

impl Drop for Station {
    fn drop(&mut self) {
        ENDPOINTS.lock().remove(&self.id);
        self.endpoint.end(PipelineError::Closed);
    }
}
