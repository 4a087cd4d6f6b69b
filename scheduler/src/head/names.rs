//! Actors' names.
//!
//! Invariant: a name has at most one actor, or else one claimant. While it is claimed, all who ask
//! for it wait in line. So two callers that get-or-create it at once make one actor.

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};
use stayput_gpu_objects::{ObjectId, ProcessId};

use super::{Asker, Grant, Head};
use crate::records::{Changes, Hashed, Records, Sorted, Table};
use crate::{Name, Named, Reply, StoreError};

#[derive(Default)]
pub(super) struct Names {
    pub actors: Sorted<Name, Named>,
    by_process: FxHashMap<ProcessId, FxHashSet<Name>>,
    /// The claimant, then those who wait, each with whether it would claim the name.
    lines: Hashed<Name, VecDeque<(Asker, bool)>>,
}

impl Names {
    pub fn save(&mut self, changes: &mut Changes) {
        self.actors.save(changes);
        self.lines.save(changes);
    }

    pub fn load(records: &Records) -> Result<Self, StoreError> {
        let actors: Sorted<Name, Named> = Sorted::load(records, Table::Names)?;
        let mut by_process = FxHashMap::<_, FxHashSet<_>>::default();
        for (name, named) in actors.iter() {
            by_process.entry(named.peer.id).or_default().insert(name.clone());
        }
        Ok(Self { actors, by_process, lines: Hashed::load(records, Table::NameLines)? })
    }

    pub fn unregister(&mut self, name: &Name, actor: ObjectId) {
        if let Some(named) = self.actors.get(name).filter(|named| named.actor == actor) {
            self.by_process.get_mut(&named.peer.id).map(|names| names.remove(name));
            self.actors.remove(name);
        }
    }

    pub fn forget(&mut self, process: ProcessId) {
        for name in self.by_process.remove(&process).unwrap_or_default() {
            self.actors.remove(&name);
        }
    }
}

impl Head {
    pub(super) fn look_up(&mut self, asker: Asker, name: Name, claim: bool) {
        self.grants.insert(asker, Grant::Name(name.clone()));
        if let Some(line) = self.names.lines.get_mut(&name) {
            line.push_back((asker, claim));
        } else {
            self.names.lines.insert(name.clone(), [(asker, claim)].into());
            self.serve_line(&name);
        }
    }

    pub(super) fn register(&mut self, from: ProcessId, name: Name, named: Named) {
        let first = self.names.lines.get(&name).and_then(|line| line.front());
        let Some(&(claimant, _)) = first.filter(|((process, _), _)| *process == from) else {
            return;
        };
        if self.live.contains_key(&named.peer.id) {
            self.names.by_process.entry(named.peer.id).or_default().insert(name.clone());
            self.names.actors.insert(name, named);
        }
        self.end(claimant);
    }

    pub(super) fn leave_name(&mut self, asker: Asker, name: &Name) {
        let line = self.names.lines.get_mut(name).expect("an open query is in line");
        let place = line.iter().position(|(other, _)| *other == asker);
        line.remove(place.expect("an open query is in line"));
        if place == Some(0) {
            self.serve_line(name);
        }
    }

    /// Answers those in line until one of them has a claim.
    fn serve_line(&mut self, name: &Name) {
        while let Some(&(asker, claim)) = self.names.lines[name].front() {
            let named = self.names.actors.get(name).cloned();
            let is_claimed = claim && named.is_none();
            self.reply(asker, Ok(named.map_or(Reply::Done, Reply::Named)));
            if is_claimed {
                return;
            }
            self.grants.remove(&asker);
            self.names.lines.get_mut(name).map(VecDeque::pop_front);
        }
        self.names.lines.remove(name);
    }
}
