//! The head's state as records, and maps that know which of theirs have changed.
//!
//! A key is a table's number and then a map's key; a value is that map's value. Both are in
//! postcard's encoding, so each type in them is part of the stored format.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hash;
use std::ops::Deref;

use rustc_hash::FxHashMap;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::StoreError;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Table {
    Counts = 1,
    Members = 2,
    Letters = 3,
    Dismissed = 4,
    Nodes = 5,
    Jobs = 6,
    Processes = 7,
    Recipes = 8,
    Checkpoints = 9,
    Stranded = 10,
    Deaths = 11,
    Unreaped = 12,
    Names = 13,
    NameLines = 14,
    Grants = 15,
    Claimants = 16,
    Groups = 17,
    Claims = 18,
    Reservations = 19,
    Drained = 20,
    Beacons = 21,
    Version = 22,
    Outdated = 23,
    Replacements = 24,
    Runs = 25,
}

/// All that is stored.
#[doc(hidden)]
pub type Records = BTreeMap<Vec<u8>, Vec<u8>>;

/// Records to put, or with no value to delete, all or none.
#[doc(hidden)]
#[derive(Default)]
pub struct Changes(pub Vec<(Vec<u8>, Option<Vec<u8>>)>);

impl Changes {
    pub(crate) fn set(
        &mut self,
        table: Table,
        key: &impl Serialize,
        value: Option<impl Serialize>,
    ) {
        let key = postcard::to_extend(key, vec![table as u8]).expect("keys encode");
        self.0.push((key, value.map(|value| postcard::to_stdvec(&value).expect("records encode"))));
    }
}

pub(crate) fn read<K: DeserializeOwned, V: DeserializeOwned, C: FromIterator<(K, V)>>(
    records: &Records,
    table: Table,
) -> Result<C, StoreError> {
    let decode = |(key, value): (&Vec<u8>, &Vec<u8>)| {
        postcard::Result::Ok((postcard::from_bytes(&key[1..])?, postcard::from_bytes(value)?))
    };
    let decoded = records.range(vec![table as u8]..vec![table as u8 + 1]).map(decode);
    decoded
        .collect::<Result<_, _>>()
        .map_err(|cause| format!("a record of {table:?}: {cause}").into())
}

/// A map that notes its changed keys, if it was [loaded](Self::load).
pub(crate) struct Tracked<K, M> {
    map: M,
    changed: Option<(Table, BTreeSet<K>)>,
}

pub(crate) type Sorted<K, V> = Tracked<K, BTreeMap<K, V>>;
pub(crate) type Hashed<K, V> = Tracked<K, FxHashMap<K, V>>;

impl<K, M: Default> Default for Tracked<K, M> {
    fn default() -> Self {
        Self { map: M::default(), changed: None }
    }
}

impl<K, M> Deref for Tracked<K, M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.map
    }
}

macro_rules! track {
    ($map:ident) => {
        impl<K: Clone + Ord + Hash, V> Tracked<K, $map<K, V>> {
            pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
                let value = self.map.get_mut(key)?;
                note(&mut self.changed, key);
                Some(value)
            }

            pub fn insert(&mut self, key: K, value: V) {
                note(&mut self.changed, &key);
                self.map.insert(key, value);
            }

            pub fn remove(&mut self, key: &K) -> Option<V> {
                self.map.remove(key).inspect(|_| note(&mut self.changed, key))
            }

            pub fn load(records: &Records, table: Table) -> Result<Self, StoreError>
            where
                K: DeserializeOwned,
                V: DeserializeOwned,
            {
                Ok(Self { map: read(records, table)?, changed: Some((table, BTreeSet::new())) })
            }

            pub fn save(&mut self, changes: &mut Changes)
            where
                K: Serialize,
                V: Serialize,
            {
                let Some((table, changed)) = self.changed.as_mut().filter(|it| !it.1.is_empty())
                else {
                    return;
                };
                for key in std::mem::take(changed) {
                    changes.set(*table, &key, self.map.get(&key));
                }
            }
        }
    };
}

track!(BTreeMap);
track!(FxHashMap);

fn note<K: Clone + Ord>(changed: &mut Option<(Table, BTreeSet<K>)>, key: &K) {
    if let Some((_, changed)) = changed {
        changed.insert(key.clone());
    }
}
