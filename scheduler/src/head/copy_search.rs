//! Finding copies of a dead keeper's objects among those who watched it.
//!
//! A *search* is open from a death until every watcher has said what it has, or the time is up.
//! What they have said stays on record after it, for those who ask late.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use stayput_gpu_objects::{ObjectId, ProcessId};

use super::{Action, Asker, Grant, Head, Timer};
use crate::{CopySearch, Reply};

const SEARCH_LIMIT: Duration = Duration::from_secs(1);
/// How many copies stay on record. The oldest go first.
const COPIES_KEPT: usize = 1 << 18;

/// An object, after its dead keeper.
type Lost = (ProcessId, ObjectId);

#[derive(Default)]
struct Search {
    /// The watchers that have not asked yet.
    silent: FxHashSet<ProcessId>,
    /// What each asker wants, and how many of those have no copy yet.
    askers: FxHashMap<Asker, (Vec<ObjectId>, usize)>,
    missed_by: FxHashMap<ObjectId, Vec<Asker>>,
}

#[derive(Default)]
pub(super) struct Searches {
    open: FxHashMap<ProcessId, Search>,
    copies: FxHashMap<Lost, VecDeque<ProcessId>>,
    oldest_first: VecDeque<Lost>,
}

impl Searches {
    fn record(&mut self, lost: Lost, holder: ProcessId) {
        self.copies.entry(lost).or_default().push_back(holder);
        self.oldest_first.push_back(lost);
        if self.oldest_first.len() > COPIES_KEPT
            && let Some(oldest) = self.oldest_first.pop_front()
            && let Some(holders) = self.copies.get_mut(&oldest)
            && holders.pop_front().is_some()
            && holders.is_empty()
        {
            self.copies.remove(&oldest);
        }
    }

    pub fn withdraw(&mut self, asker: Asker, keeper: ProcessId) {
        self.open.get_mut(&keeper).map(|search| search.askers.remove(&asker));
    }
}

impl Head {
    pub(super) fn open_search(&mut self, keeper: ProcessId, mut silent: FxHashSet<ProcessId>) {
        silent.retain(|id| self.live.get_mut(id).is_some_and(|it| it.searches.insert(keeper)));
        if !silent.is_empty() {
            self.searches.open.insert(keeper, Search { silent, ..Search::default() });
            let limit = (self.detection / 4).min(SEARCH_LIMIT);
            self.actions.push_back(Action::Timer(limit, Timer::Search(keeper)));
        }
    }

    pub(super) fn copy_search(
        &mut self,
        asker: Asker,
        CopySearch { keeper, has, wants }: CopySearch,
    ) {
        for object in has {
            self.searches.record((keeper, object), asker.0);
            let search = self.searches.open.get_mut(&keeper);
            for waiter in search.and_then(|it| it.missed_by.remove(&object)).unwrap_or_default() {
                let askers = &mut self.searches.open.get_mut(&keeper).expect("it is open").askers;
                let Some((_, missing)) = askers.get_mut(&waiter) else { continue };
                *missing -= 1;
                if *missing == 0 {
                    let (wants, _) = askers.remove(&waiter).expect("it was just found");
                    self.tell_copies(waiter, keeper, &wants);
                }
            }
        }
        let is_missing = |&object: &ObjectId| self.holders((keeper, object)).next().is_none();
        let missing: Vec<_> = wants.iter().copied().filter(is_missing).collect();
        match self.searches.open.get_mut(&keeper).filter(|_| !missing.is_empty()) {
            Some(search) => {
                search.askers.insert(asker, (wants, missing.len()));
                for object in missing {
                    search.missed_by.entry(object).or_default().push(asker);
                }
                self.grants.insert(asker, Grant::Search(keeper));
            }
            None => self.tell_copies(asker, keeper, &wants),
        }
        self.leave_search(keeper, asker.0);
        self.leave_handovers(asker.0, Some(keeper));
    }

    /// A watcher has asked, or died.
    pub(super) fn leave_search(&mut self, keeper: ProcessId, watcher: ProcessId) {
        self.live.get_mut(&watcher).map(|it| it.searches.remove(&keeper));
        let search = self.searches.open.get_mut(&keeper);
        if search.is_some_and(|it| it.silent.remove(&watcher) && it.silent.is_empty()) {
            self.close_search(keeper);
        }
    }

    pub(super) fn close_search(&mut self, keeper: ProcessId) {
        let Some(search) = self.searches.open.remove(&keeper) else { return };
        for watcher in search.silent {
            self.live.get_mut(&watcher).map(|it| it.searches.remove(&keeper));
        }
        for (asker, (wants, _)) in search.askers {
            self.tell_copies(asker, keeper, &wants);
        }
    }

    fn holders(&self, lost: Lost) -> impl Iterator<Item = ProcessId> {
        let holders = self.searches.copies.get(&lost).into_iter().flatten().copied();
        holders.filter(|holder| self.live.contains_key(holder))
    }

    fn tell_copies(&mut self, asker: Asker, keeper: ProcessId, wants: &[ObjectId]) {
        let holders = |&object: &_| self.holders((keeper, object)).map(move |id| (object, id));
        let peer = |(object, holder)| Some((object, self.live[&holder].peer.clone()?));
        let copies = wants.iter().flat_map(holders).filter_map(peer).collect();
        self.grants.remove(&asker);
        self.reply(asker, Ok(Reply::Copies(copies)));
    }
}
