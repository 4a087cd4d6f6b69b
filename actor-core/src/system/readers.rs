//! Memory that is mapped by a process which has left the cluster.
//!
//! Invariant: it is not reused until the kernel says that the process has ended. The head's word
//! does not count: a driver runs on after its `main`, and so may one whose connection has closed.

use rustc_hash::FxHashMap;
use stayput_gpu_objects::{Manifest, ObjectId, ProcessId, Region, Stored};

use super::report::Origin;
use super::{Command, System};

/// By reader: its name, and the memory that is kept for it.
pub(super) type Departed = FxHashMap<ProcessId, (String, Vec<Region>)>;

impl System {
    /// The objects that `reader` holds for the sake of views of their memory.
    pub(super) fn viewed_by(&self, reader: ProcessId) -> Vec<ObjectId> {
        let is_viewed = |object: &ObjectId| {
            self.ledger.holders(*object).contains(&reader)
                && (matches!(self.store.get(*object), Some(Stored::View(_)))
                    || matches!(self.origins.get(object), Some(Origin::Parcel)))
        };
        self.ledger.kept().filter(is_viewed).collect()
    }

    /// Keeps what `reader` may have mapped for as long as it runs. What it reads in any other way
    /// counts only once this process has confirmed it.
    pub(super) fn keep_for_reader(&mut self, reader: ProcessId, viewed: &[ObjectId]) {
        let mapped = viewed.iter().flat_map(|&object| match self.store.get(object) {
            Some(Stored::View(region)) => vec![region.clone()],
            Some(Stored::Value(parcel)) => Manifest::of(parcel).1,
            _ => Vec::new(),
        });
        let leases =
            self.fetches.iter().filter(|(key, served)| key.0 == reader && served.is_mapped());
        let mut regions: Vec<_> =
            mapped.chain(leases.flat_map(|(_, served)| served.regions.clone())).collect();
        if regions.is_empty() {
            return;
        }
        let presence = self.runtime.courier.presence_of(reader);
        if presence.has_ended() {
            return;
        }
        let name = self.peers.name(reader);
        self.departed.entry(reader).or_insert((name, Vec::new())).1.append(&mut regions);
        let runtime = self.runtime.clone();
        tokio::spawn(async move {
            presence.ended().await;
            runtime.submit(Command::ReaderEnded(reader));
        });
    }

    /// The lane is ending, and this process may run on. What others may map is never freed.
    pub(super) fn leave_to_readers(&mut self) {
        if self.runtime.local.is_none() {
            std::mem::forget((std::mem::take(&mut self.store), std::mem::take(&mut self.fetches)));
        } else {
            // Its own cluster's workers are gone, but a child of one may not be.
            let me = self.runtime.me.id;
            for reader in Vec::from_iter(self.peers.live.keys().copied().filter(|&id| id != me)) {
                self.keep_for_reader(reader, &self.viewed_by(reader));
            }
        }
        std::mem::forget(std::mem::take(&mut self.departed));
    }
}
