//! A follower may die just after it has sent its handle on, before the receiver has followed.
//!
//! So its supervisors are not stopped until each of its watchers has died, or has asked about its objects,
//! which they do once they have taken its last message. A head that starts from its store has forgotten
//! these waits, and such a supervisor then lasts as long as its job.

use std::collections::BTreeSet;

use stayput_gpu_objects::ProcessId;

use super::processes::Process;
use super::{Grant, Head};
use crate::QueryId;

pub(super) struct Handover {
    dead: ProcessId,
    supervisors: Vec<ProcessId>,
    silent: BTreeSet<ProcessId>,
}

impl Head {
    /// It must come before the dead one's watchers are told, and its queries are ended.
    pub(super) fn open_handover(&mut self, dead: ProcessId, process: &mut Process) {
        let grants = self.grants.range((dead, QueryId(0))..=(dead, QueryId(u64::MAX)));
        let supervisors = Vec::from_iter(grants.filter_map(|(_, grant)| match grant {
            Grant::Follow(supervisor) => Some(*supervisor),
            _ => None,
        }));
        if supervisors.is_empty() {
            return;
        }
        // The watch of one that it has just met may still be on its way.
        let is_ready = |it: &Process| it.role().is_some() && it.peer.is_some();
        let met = process.watching.iter().filter(|&id| self.live.get(id).is_some_and(is_ready));
        process.watchers.extend(met);
        let watchers = process.watchers.iter().copied();
        let silent =
            BTreeSet::from_iter(watchers.filter(|watcher| self.live.contains_key(watcher)));
        if !silent.is_empty() {
            self.handovers.push(Handover { dead, supervisors, silent });
        }
    }

    pub(super) fn is_handed_over(&self, supervisor: ProcessId) -> bool {
        self.handovers.iter().any(|handover| handover.supervisors.contains(&supervisor))
    }

    /// A watcher will get no more handles from this dead process, or with `None` from any.
    pub(super) fn leave_handovers(&mut self, watcher: ProcessId, dead: Option<ProcessId>) {
        let over = self.handovers.extract_if(.., |it| {
            dead.is_none_or(|dead| dead == it.dead)
                && it.silent.remove(&watcher)
                && it.silent.is_empty()
        });
        for supervisor in Vec::from_iter(over.flat_map(|handover| handover.supervisors)) {
            self.stop_if_unfollowed(supervisor);
        }
    }
}
