//! What a reader has of the weights, and how other readers get it from there.
//!
//! Invariant: whatever writes to the buffers holds their write lock, and says in [`Content`] what
//! they then hold before it lets go.

use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;

use futures::executor::block_on;
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use stayput_actor_core::Error;
use stayput_actor_core::generated::register;
use stayput_actor_core::internal::Service;
use stayput_gpu_objects::delta::Change;
use stayput_gpu_objects::{Envelope, TensorError, random_bytes};
use tokio::sync::RwLock;

use super::protocol::{Token, Want};
use crate::agreement::VersionId;
use crate::reshard::{Buffers, Schedule, StepScales};
use crate::timeout::within;

const LEND: Service = Service { name: "stayput::versions::lend", run: serve };
register!(STAYPUT_SERVICES, Service, LEND);

/// A write takes less, but may wait for a long request. The asker then goes elsewhere.
const LOCK_WAIT: Duration = Duration::from_secs(1);

/// This process's stores.
static STORES: LazyLock<Mutex<FxHashMap<u64, Weak<Store>>>> = LazyLock::new(Mutex::default);

pub(super) struct Store {
    pub id: u64,
    pub buffers: Arc<RwLock<Buffers>>,
    pub content: Mutex<Content>,
}

#[derive(Default)]
pub(super) struct Content {
    pub held: Option<Held>,
    pub shelf: Option<Shelf>,
}

/// The version that is in the buffers.
#[derive(Clone)]
pub(super) struct Held {
    pub version: VersionId,
    pub schedule: Arc<Schedule>,
    pub scales: Arc<StepScales>,
    /// Whether the user may have written to them since.
    pub is_edited: bool,
}

/// What the last fetch has brought, for readers that want the same.
pub(super) struct Shelf {
    pub version: VersionId,
    /// What its deltas are against.
    pub base: Option<VersionId>,
    pub schedule: Arc<Schedule>,
    /// By batch, and by position in it.
    pub changes: FxHashMap<usize, FxHashMap<usize, Change>>,
    /// The batches that are in the buffers already, while the others are not.
    pub landed: FxHashSet<usize>,
}

impl Shelf {
    /// A batch has been written, so its whole blocks need not be kept twice.
    pub fn drop_wholes(&mut self, batch: usize) {
        let reads = &self.schedule.batches[batch].reads;
        let is_written = |read: usize| self.schedule.place_of(&reads[read]).is_some();
        if let Some(changes) = self.changes.get_mut(&batch) {
            changes.retain(|&read, change| matches!(change, Change::Delta(_)) || !is_written(read));
        }
    }
}

impl Store {
    pub fn new(buffers: Buffers) -> Arc<Self> {
        let (id, buffers) = (u64::from_le_bytes(random_bytes()), Arc::new(RwLock::new(buffers)));
        let store = Arc::new(Self { id, buffers, content: Mutex::default() });
        STORES.lock().insert(id, Arc::downgrade(&store));
        store
    }

    /// The buffers hold this now. Their write lock is held.
    pub fn hold(&self, held: Held) {
        let mut content = self.content.lock();
        if let Some(shelf) = &mut content.shelf {
            (0..shelf.schedule.batches.len()).for_each(|batch| shelf.drop_wholes(batch));
            shelf.landed.clear();
        }
        content.held = Some(held);
    }

    /// The changes for some reads of a batch: from the shelf, or else copies out of the buffers.
    fn lend(&self, want: Want, reads: &[usize]) -> Result<Option<Vec<Change>>, TensorError> {
        let shelved = |content: &Content| {
            let shelf = content.shelf.as_ref().filter(|shelf| shelf.is_for(want));
            let one = |read| {
                let change = shelf?.changes.get(&want.batch)?.get(read)?;
                let fits = matches!(change, Change::Whole(_)) || shelf?.base == want.base;
                fits.then(|| change.clone())
            };
            Vec::from_iter(reads.iter().map(one))
        };
        if let Some(all) = shelved(&self.content.lock()).into_iter().collect() {
            return Ok(Some(all));
        }
        let Some(buffers) = block_on(within(Some(LOCK_WAIT), self.buffers.read())) else {
            return Ok(None);
        };
        let (shelved, schedule) = {
            let content = self.content.lock();
            (shelved(&content), content.schedule_in_buffers(want))
        };
        let copy = |read: usize| {
            let schedule = schedule.as_ref()?;
            let (name, block) =
                schedule.place_of(schedule.batches.get(want.batch)?.reads.get(read)?)?;
            Some(buffers.get(name)?.block(&block.0).and_then(|it| it.copy()).map(Change::Whole))
        };
        let changes = shelved.into_iter().zip(reads);
        let changes = changes.map(|(shelved, &read)| shelved.map(Ok).or_else(|| copy(read)));
        changes.collect::<Option<Result<_, _>>>().transpose()
    }
}

impl Shelf {
    fn is_for(&self, want: Want) -> bool {
        (self.version, self.schedule.key) == (want.version, want.schedule)
    }
}

impl Content {
    /// If the buffers have the batch.
    fn schedule_in_buffers(&self, want: Want) -> Option<Arc<Schedule>> {
        let is_it = |held: &&Held| {
            (held.version, held.schedule.key, held.is_edited)
                == (want.version, want.schedule, false)
        };
        let has_landed = |shelf: &&Shelf| shelf.is_for(want) && shelf.landed.contains(&want.batch);
        let landed = self.shelf.as_ref().filter(has_landed).map(|shelf| &shelf.schedule);
        self.held.as_ref().filter(is_it).map(|held| &held.schedule).or(landed).cloned()
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        STORES.lock().remove(&self.id);
    }
}

/// Asks another reader. `None` if it does not have all of the reads, or has no memory for a copy.
pub(super) async fn borrow(
    relay: &Token,
    want: Want,
    reads: &[usize],
) -> Result<Option<Vec<Change>>, Error> {
    LEND.call(relay, &(want, reads)).await?.await
}

fn serve(token: &Envelope, _: Option<&Envelope>, argument: &[u8]) -> Result<Envelope, Error> {
    let (want, reads): (Want, Vec<usize>) = Service::argument(argument)?;
    let store = STORES.lock().get(&token.decode()?).and_then(Weak::upgrade);
    Envelope::encode(&store.and_then(|store| store.lend(want, &reads).ok()?))
}
