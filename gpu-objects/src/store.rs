//! The objects that one process keeps. The [ledger](crate::ledger) says when each may go.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::budget::Parked;
use crate::storage::Storage;
use crate::{Envelope, ObjectId, Region, StorageId, Subject};

/// What is kept under an id, with `E` the runtime's error.
pub enum Stored<E> {
    /// A published value.
    Value(Arc<Envelope>),
    /// One that has been spilled.
    Parked(Box<Parked>),
    /// The error of the call that was to make the value.
    Failed(Box<E>),
    /// Memory that another process has mapped.
    View(Region),
}

/// The finished objects of one process.
pub struct Store<E> {
    /// Each with the time of its last use.
    objects: FxHashMap<ObjectId, (Stored<E>, u64)>,
    clock: u64,
}

impl<E> Default for Store<E> {
    fn default() -> Self {
        Self { objects: FxHashMap::default(), clock: 0 }
    }
}

impl<E> Store<E> {
    /// Keeps an object.
    pub fn insert(&mut self, object: ObjectId, stored: Stored<E>) {
        self.clock += 1;
        self.objects.insert(object, (stored, self.clock));
    }

    /// Counts an object as just used.
    pub fn touch(&mut self, object: ObjectId) {
        self.clock += 1;
        self.objects.entry(object).and_modify(|(_, used)| *used = self.clock);
    }

    /// The values and the parked ones, each with the time of its last use, the coldest first.
    pub fn coldest(&self) -> Vec<(u64, ObjectId)> {
        let values = self.objects.iter().filter(|(_, (stored, _))| match stored {
            Stored::Value(envelope) => envelope.tensors().next().is_some(),
            Stored::Parked(parked) => parked.storages().next().is_some(),
            Stored::Failed(_) | Stored::View(_) => false,
        });
        let mut values: Vec<_> = values.map(|(&object, &(_, used))| (used, object)).collect();
        values.sort_unstable();
        values
    }

    /// Puts `parked` in an object's place, unless that has gone or been used since `used`.
    pub fn park(&mut self, object: ObjectId, used: u64, parked: Parked) {
        if let Some((stored, _)) = self.objects.get_mut(&object).filter(|entry| entry.1 == used) {
            *stored = Stored::Parked(Box::new(parked));
        }
    }

    /// How many bytes are not on the device that they were published on.
    pub fn spilled_bytes(&self) -> u64 {
        let spilled = self.objects.values().map(|(stored, _)| match stored {
            Stored::Parked(parked) => parked.spilled_bytes(),
            _ => 0,
        });
        spilled.sum()
    }

    /// The object, unless it is unfinished or freed.
    pub fn get(&self, object: ObjectId) -> Option<&Stored<E>> {
        self.objects.get(&object).map(|(stored, _)| stored)
    }

    /// Frees an object. Memory that another object also pins stays.
    pub fn remove(&mut self, object: ObjectId) {
        self.objects.remove(&object);
    }

    /// The size of the memory that objects and views pin, each allocation counted once.
    pub fn pinned_bytes(&self) -> u64 {
        let storages: FxHashMap<_, _> =
            self.storages().map(|(_, s)| (s.id(), s.len_bytes() as u64)).collect();
        storages.values().sum()
    }

    /// Each object or view that pins some of `subject`, with an allocation and its size.
    pub fn pinning(&self, subject: Subject) -> impl Iterator<Item = (ObjectId, StorageId, u64)> {
        let matching = self.storages().filter(move |(_, storage)| match subject {
            Subject::Storage(id) => storage.id() == id,
            Subject::Device(device) => storage.device() == device,
        });
        matching.map(|(object, storage)| (object, storage.id(), storage.len_bytes() as u64))
    }

    fn storages(&self) -> impl Iterator<Item = (ObjectId, &Storage)> {
        self.objects.iter().flat_map(|(&object, (stored, _))| {
            let storages: Vec<_> = match stored {
                Stored::Value(envelope) => {
                    envelope.tensors().map(|tensor| tensor.storage()).collect()
                }
                Stored::Parked(parked) => parked.storages().collect(),
                Stored::View(region) => vec![&region.storage],
                Stored::Failed(_) => Vec::new(),
            };
            storages.into_iter().map(move |storage| (object, storage))
        })
    }
}
