//! One reader's fetch of one version: where each batch comes from, and what becomes of it.
//!
//! Invariants:
//! 1. A delta is taken only if the block that it would give has the publisher's checksum. Otherwise
//!    that block is fetched whole.
//! 2. Unless the version lands in place, nothing is written to the buffers.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use stayput_actor_core::Error;
use stayput_actor_core::cluster::this_node;
use stayput_actor_core::internal::can_map_from;
use stayput_cpu_kernels::in_parallel;
use stayput_gpu_objects::delta::{Change, write_all};
use stayput_gpu_objects::{Device, ObjectId, TensorError};

use super::error::{Result, VersionError};
use super::link::{Attended, Joined};
use super::protocol::{Edition, Source, Want};
use super::store::{Store, borrow};
use crate::agreement::{MemberId, VersionId};
use crate::reshard::{Buffers, Ends, Order, Request, Schedule, Writes, cut};

/// What becomes of the changes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Landing {
    /// They are written as they come, since nothing is served.
    InPlace,
    /// They are kept, ready to be written.
    Staged,
    /// They are kept, and whole tensors will take the buffers' places as they are.
    Replacing,
}

pub(super) struct Taking<'a> {
    pub joined: &'a Joined,
    pub store: &'a Store,
    pub edition: &'a Edition,
    pub schedule: &'a Arc<Schedule>,
    /// What the buffers hold, if the publishers have it too.
    pub base: Option<VersionId>,
    pub landing: Landing,
    pub devices: BTreeMap<String, Device>,
    pub staged: Mutex<Writes>,
    /// The relays that have failed.
    pub avoided: Mutex<Vec<MemberId>>,
}

/// The registry counts on a reader to get a batch until this is dropped.
struct Ticket<'a> {
    joined: &'a Joined,
    want: Want,
    has_it: bool,
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        drop(self.joined.registry.end_batch(self.joined.member, self.want, self.has_it));
    }
}

/// Writes to buffers that must stay where they are. Either all is written, or the error is `InUse`,
/// or a device has failed.
pub(super) fn write_in_place(buffers: &mut Buffers, writes: &Writes) -> Result<()> {
    let is_written = |name: &&String| writes[*name].iter().any(|it| it.change.tensor().is_some());
    let is_stuck = |name: &&String| !buffers.get(*name).is_some_and(|it| it.is_unique());
    if let Some(buffer) = writes.keys().filter(is_written).find(is_stuck) {
        return Err(VersionError::InUse { buffer: buffer.clone() });
    }
    Ok(write_all(buffers.iter_mut().filter_map(|(name, it)| Some((it, &writes.get(name)?[..]))))?)
}

impl Taking<'_> {
    /// For an error of this process's own.
    fn local(&self, error: impl Into<Error>) -> VersionError {
        match error.into() {
            Error::Tensor(cause @ TensorError::OutOfMemory { .. })
                if self.landing == Landing::Staged =>
            {
                let spots = self.schedule.steps.iter().flat_map(|step| step.spots());
                let needed_bytes = spots.map(|it| it.block.len_bytes(it.dtype) as u64).sum();
                VersionError::NoRoom {
                    version: self.edition.id,
                    needed_bytes,
                    cause: cause.to_string(),
                }
            }
            other => other.into(),
        }
    }

    async fn ask_publisher(
        &self,
        request: &Request,
        order: &Order,
        base: Option<ObjectId>,
    ) -> Result<Vec<Change>> {
        let holder = &self.edition.holders[self.schedule.batches[request.batch].holder];
        Ok(cut(&holder.pieces, order, base).await.map_err(|error| self.local(error))??)
    }

    /// From a reader that has the batch if there is one, or will be. It is then shelved for others.
    async fn ask_anyone(&self, request: &Request, base: Option<ObjectId>) -> Result<Vec<Change>> {
        let (Joined { registry, member, .. }, batch) = (self.joined, request.batch);
        let (schedule, version) = (self.schedule.key, self.edition.id);
        let want = Want { schedule, batch, version, base: base.and(self.base) };
        let mut refused = Vec::new();
        loop {
            let mut ticket = Ticket { joined: self.joined, want, has_it: false };
            let avoided = [&self.avoided.lock()[..], &refused].concat();
            let source = Attended(registry.source(*member, want, avoided));
            let changes = match (&source.0).await? {
                Source::Publisher => self.ask_publisher(request, &request.order, base).await?,
                Source::Relay(relay, token) => match borrow(&token, want, &request.reads).await {
                    Ok(Some(changes)) => changes,
                    Ok(None) => {
                        refused.push(relay);
                        continue;
                    }
                    Err(error @ Error::Tensor(_)) => return Err(self.local(error)),
                    Err(_) => {
                        self.avoided.lock().push(relay);
                        continue;
                    }
                },
            };
            let changes = self.confirm(request, changes).await?;
            if let Some(shelf) = &mut self.store.content.lock().shelf {
                shelf
                    .changes
                    .insert(batch, request.reads.iter().copied().zip(changes.clone()).collect());
            }
            ticket.has_it = true;
            return Ok(changes);
        }
    }

    /// Invariant 1.
    async fn confirm(&self, request: &Request, changes: Vec<Change>) -> Result<Vec<Change>> {
        let mut checked = self.check(request, changes).await.map_err(|error| self.local(error))?;
        let items = request.order.items.iter().zip(&checked).filter(|(_, it)| it.is_none());
        let order = Order { items: items.map(|(item, _)| item.clone()).collect(), ..request.order };
        if !order.items.is_empty() {
            let wholes = self.ask_publisher(request, &order, None).await?;
            let gaps = checked.iter_mut().filter(|it| it.is_none());
            gaps.zip(wholes).for_each(|(gap, whole)| *gap = Some(whole));
        }
        Ok(checked.into_iter().flatten().collect())
    }

    /// Each change on its buffer's device, or `None` for a delta that does not give the new block.
    async fn check(
        &self,
        request: &Request,
        changes: Vec<Change>,
    ) -> Result<Vec<Option<Change>>, TensorError> {
        let reads = &self.schedule.batches[request.batch].reads;
        let jobs = Vec::from_iter(request.reads.iter().map(|&at| &reads[at]).zip(changes));
        let deltas = jobs.iter().filter(|(_, change)| matches!(change, Change::Delta(_)));
        let cost_bytes = deltas.map(|(read, _)| read.cut.block.len_bytes(read.cut.dtype)).sum();
        let buffers = self.store.buffers.read().await;
        let checked = in_parallel(jobs.into_iter(), cost_bytes, |(read, change)| {
            let place = self.schedule.place_of(read);
            let old = place.and_then(|(name, block)| buffers.get(name)?.block(&block.0).ok());
            match (old, change) {
                (_, whole @ Change::Whole(_)) if self.landing == Landing::Replacing => {
                    Ok(Some(whole))
                }
                (None, change) => Ok(matches!(change, Change::Whole(_)).then_some(change)),
                (Some(old), change) => Ok(match change.to_device(old.device())? {
                    Change::Delta(delta) if !delta.mends(&old)? => None,
                    change => Some(change),
                }),
            }
        });
        checked.into_iter().collect()
    }
}

impl Ends for Taking<'_> {
    type Error = VersionError;

    async fn fetch(&self, request: &Request) -> Result<Vec<Change>> {
        let batch = &self.schedule.batches[request.batch];
        let (holder, read) = (&self.edition.holders[batch.holder], &batch.reads[0]);
        // A view costs nothing, and writing it is one copy. A search would read all twice.
        let is_near = can_map_from(&holder.pieces);
        let takes_deltas =
            !is_near && self.base.is_some() && self.schedule.place_of(read).is_some();
        let base = holder.base.filter(|_| takes_deltas);
        // What goes through a hook is not kept as it came, so it cannot be passed on.
        if is_near || holder.node == this_node() || self.schedule.steps[read.step].hook.is_some() {
            let changes = self.ask_publisher(request, &request.order, base).await?;
            return self.confirm(request, changes).await;
        }
        self.ask_anyone(request, base).await
    }

    async fn land(&self, mut writes: Writes, batch: Option<usize>) -> Result<()> {
        for (name, writes) in writes.iter_mut().filter(|_| self.landing != Landing::Replacing) {
            for write in writes {
                write.change =
                    write.change.to_device(self.device(name)).map_err(|it| self.local(it))?;
            }
        }
        if self.landing != Landing::InPlace {
            let mut staged = self.staged.lock();
            writes.into_iter().for_each(|(name, it)| staged.entry(name).or_default().extend(it));
            return Ok(());
        }
        // Nothing is served, so the wait is only for another reader's copy.
        let mut buffers = self.store.buffers.write().await;
        write_in_place(&mut buffers, &writes)?;
        if let Some((shelf, batch)) = self.store.content.lock().shelf.as_mut().zip(batch) {
            shelf.drop_wholes(batch);
            shelf.landed.insert(batch);
        }
        Ok(())
    }

    fn device(&self, buffer: &str) -> Device {
        self.devices[buffer]
    }
}
