//! This process's large objects on their way to many nodes: who fetches each from whom.
//!
//! Invariants:
//! 1. A fetch is sent only to a process that holds the object.
//! 2. A fetch that is alone hears as soon as another depends on it.

mod tree;

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;
use stayput_gpu_objects::{ObjectId, ProcessId};
pub use tree::Source;
use tree::Tree;

use super::request::{Asker, Company, Join};
use super::timers::Time;

/// A direct fetch starts again in chunks, for another's sake, only this soon after it began.
const RESTART_WINDOW: Duration = Duration::from_secs(1);

pub enum Action {
    /// Have a fetch that was alone go on in chunks.
    Company(Asker<Company>),
}

#[derive(Default)]
struct Broadcast {
    tree: Tree,
    /// When the last direct fetch began.
    direct_since: Option<Time>,
    /// The direct fetches that wait to hear of others.
    alone: Vec<Asker<Company>>,
}

#[derive(Default)]
pub struct Broadcasts {
    all: FxHashMap<ObjectId, Broadcast>,
    actions: VecDeque<Action>,
}

impl Broadcasts {
    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn handle_join(
        &mut self,
        (object, holders): (ObjectId, &[ProcessId]),
        consumer: ProcessId,
        Join { node, failed, .. }: Join,
        now: Time,
    ) -> Source {
        let Broadcast { tree, direct_since, .. } = self.all.entry(object).or_default();
        tree.retain(|member| holders.contains(&member));
        failed.into_iter().for_each(|failed| tree.handle_failure(failed));
        let is_late = direct_since.is_some_and(|since| now - since > RESTART_WINDOW);
        let source = tree.handle_join(consumer, node, is_late);
        if source == Source::Direct {
            *direct_since = Some(now);
        }
        self.tell_of_company(object);
        source
    }

    pub fn handle_alone(&mut self, object: ObjectId, asker: Asker<Company>) {
        self.all.entry(object).and_modify(|broadcast| broadcast.alone.push(asker));
        self.tell_of_company(object);
    }

    pub fn handle_close(&mut self, object: ObjectId, consumer: ProcessId) {
        if let Some(Broadcast { tree, alone, .. }) = self.all.get_mut(&object) {
            tree.handle_end(consumer);
            alone.retain(|asker| asker.peer.id != consumer);
        }
    }

    pub fn handle_freed(&mut self, object: ObjectId) {
        if !self.all.is_empty() {
            self.all.remove(&object);
        }
    }

    fn tell_of_company(&mut self, object: ObjectId) {
        let Some(Broadcast { tree, alone, .. }) = self.all.get_mut(&object) else { return };
        let has_company = |it: &mut Asker<_>| tree.source_of(it.peer.id) != Some(Source::Direct);
        self.actions.extend(alone.extract_if(.., has_company).map(Action::Company));
    }
}
