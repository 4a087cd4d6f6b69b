//! Forming a pipeline: its group, then a station beside each stage.

use std::sync::Arc;

use futures::future::{BoxFuture, try_join_all};
use stayput_actor_core::generated::RawHandle;
use stayput_actor_core::{ActorHandle, FormGroup, Group};
use stayput_gpu_objects::random_bytes;

use super::error::Result;
use super::station::{Station, StationHandle};
use super::{Backend, Pipeline, PipelineError, PipelineId, Shared};

const CAPACITY_LIMIT: usize = 1 << 16;

/// A pipeline about to be formed. Set its options, then await it.
///
/// Each stage must have a process of its own, and forming waits while one blocks in a method. If
/// the wait is dropped, no pipeline is left.
#[derive(Debug)]
#[must_use = "the pipeline forms when this is awaited"]
pub struct FormPipeline {
    group: FormGroup,
    stages: Vec<RawHandle>,
    capacity: usize,
    backend: Backend,
}

impl FormPipeline {
    pub(super) fn new<'a, H: ActorHandle>(stages: impl IntoIterator<Item = &'a H>) -> Self {
        let group = Group::of::<H>([]);
        Self { group, stages: Vec::new(), capacity: 16, backend: Backend::default() }.and(stages)
    }

    /// Adds actors, perhaps of another type, as the next ranks.
    pub fn and<'a, H: ActorHandle>(mut self, stages: impl IntoIterator<Item = &'a H>) -> Self {
        let stages: Vec<_> = stages.into_iter().collect();
        self.stages.extend(stages.iter().map(|stage| stage.__raw().clone()));
        self.group = self.group.and(stages);
        self
    }

    /// How many messages of one stage's may wait in one queue of another's. The default is 16, and
    /// the most is 65,536.
    pub fn capacity(mut self, messages: usize) -> Self {
        self.capacity = messages;
        self
    }

    /// What carries the messages.
    pub fn backend(mut self, backend: Backend) -> Self {
        self.backend = backend;
        self
    }

    async fn form(self) -> Result<Pipeline> {
        let Self { group, stages, capacity, backend } = self;
        if !(1..=CAPACITY_LIMIT).contains(&capacity) {
            let reason = format!("a queue holds 1 to {CAPACITY_LIMIT} messages, not {capacity}");
            return Err(PipelineError::usage(reason));
        }
        let group = match backend {
            // No tensor goes by the group, so it needs no library.
            Backend::Calls => group.backend("host").await?,
            Backend::Group => group.await?,
        };
        let id = PipelineId(random_bytes());
        let start = |stage: &RawHandle| {
            // The queues' bound is what limits these calls, and none may be refused.
            let station = Station::spawn(id, &group, capacity, stage).mailbox_limit(usize::MAX);
            // Only the handle's process counts here, not its type.
            station.beside(&StationHandle::__from_raw(stage.clone())).into_future()
        };
        let stations = try_join_all(stages.iter().map(start)).await?;
        try_join_all(stations.iter().map(|station| station.follow_stage().into_future())).await?;
        Ok(Pipeline(Arc::new(Shared { id, backend, group, stations })))
    }
}

impl IntoFuture for FormPipeline {
    type Output = Result<Pipeline>;
    type IntoFuture = BoxFuture<'static, Result<Pipeline>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.form())
    }
}
