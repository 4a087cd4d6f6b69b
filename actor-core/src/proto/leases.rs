//! The memory of this process's that others read: during a fetch, and after they have left.
//!
//! Invariants:
//! 1. A fetch's *lease* pins its object's memory until the consumer closes it or is dead.
//! 2. A lease has at most one transfer for each kind of device, and each is dropped once.
//! 3. What a dead reader may have mapped is in *quarantine* until the kernel says that the process
//!    has ended. The head's word does not count: a driver runs on after its `main`, and so may a
//!    process whose node was given up. What it reads in any other way counts only once this process
//!    has confirmed it.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use stayput_gpu_objects::{Manifest, ObjectId, ProcessId, Region};

use super::request::{RequestId, Route};

/// The consumer, and its request.
pub type FetchId = (ProcessId, RequestId);

pub enum Action {
    /// Report when the kernel says that this process has ended.
    AwaitEnd(ProcessId),
}

pub struct Transfer<T> {
    pub kind: String,
    /// Whether the consumer reads through a mapping of its own.
    pub is_mapped: bool,
    pub work: T,
}

struct Lease<T> {
    object: ObjectId,
    /// The consumer's guesses, until the object is finished.
    routes: Vec<Route>,
    regions: Vec<Region>,
    transfers: Vec<Transfer<T>>,
}

/// With `T` what a transport keeps for a transfer.
pub struct Leases<T> {
    open: FxHashMap<FetchId, Lease<T>>,
    /// By reader, with its name.
    quarantine: FxHashMap<ProcessId, (String, Vec<Region>)>,
    actions: VecDeque<Action>,
}

impl<T> Default for Leases<T> {
    fn default() -> Self {
        let (open, quarantine, actions) = Default::default();
        Self { open, quarantine, actions }
    }
}

impl<T> Leases<T> {
    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn object(&self, fetch: FetchId) -> Option<ObjectId> {
        self.open.get(&fetch).map(|lease| lease.object)
    }

    /// Each lease's consumer, object and memory.
    pub fn all(&self) -> impl Iterator<Item = (ProcessId, ObjectId, &[Region])> {
        self.open.iter().map(|(fetch, lease)| (fetch.0, lease.object, &lease.regions[..]))
    }

    /// Each departed reader's name, and what is kept for it.
    pub fn quarantined(&self) -> impl Iterator<Item = &(String, Vec<Region>)> {
        self.quarantine.values()
    }

    pub fn transfers(&mut self, fetch: FetchId) -> impl Iterator<Item = &mut T> {
        self.open
            .get_mut(&fetch)
            .into_iter()
            .flat_map(|it| &mut it.transfers)
            .map(|it| &mut it.work)
    }

    pub fn handle_fetch(&mut self, fetch: FetchId, object: ObjectId, routes: Vec<Route>) {
        self.open
            .insert(fetch, Lease { object, routes, regions: Vec::new(), transfers: Vec::new() });
    }

    /// The fetch's object is finished, and lies in `regions`. It gives the consumer's guesses.
    pub fn handle_value(&mut self, fetch: FetchId, regions: Vec<Region>) -> (ObjectId, Vec<Route>) {
        let lease = self.open.get_mut(&fetch).expect("a closed fetch does not wait");
        lease.regions = regions;
        (lease.object, std::mem::take(&mut lease.routes))
    }

    /// The consumer wants a new transfer of one kind. It gives the sources, unless it has closed.
    pub fn handle_route(&mut self, fetch: FetchId, kind: &str) -> Option<Vec<Region>> {
        let lease = self.open.get_mut(&fetch)?;
        lease.transfers.retain(|transfer| transfer.kind != kind);
        Some(Manifest::sources(&lease.regions, kind))
    }

    pub fn handle_transfer(&mut self, fetch: FetchId, transfer: Transfer<T>) {
        self.open.entry(fetch).and_modify(|lease| lease.transfers.push(transfer));
    }

    pub fn handle_close(&mut self, fetch: FetchId) -> Option<(ObjectId, Vec<Transfer<T>>)> {
        self.open.remove(&fetch).map(|lease| (lease.object, lease.transfers))
    }

    /// A process has left the cluster, with views of `viewed`.
    pub fn handle_death(&mut self, reader: ProcessId, name: String, mut viewed: Vec<Region>) {
        for (_, lease) in self.open.extract_if(|fetch, _| fetch.0 == reader) {
            if lease.transfers.iter().any(|transfer| transfer.is_mapped) {
                viewed.extend(lease.regions);
            }
        }
        if !viewed.is_empty() {
            self.quarantine.entry(reader).or_insert((name, Vec::new())).1.append(&mut viewed);
            self.actions.push_back(Action::AwaitEnd(reader));
        }
    }

    /// The kernel says so.
    pub fn handle_end(&mut self, reader: ProcessId) {
        self.quarantine.remove(&reader);
    }
}
