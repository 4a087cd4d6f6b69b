//! Who waits for the end of which of this process's actors.

use std::collections::{BTreeMap, BTreeSet};

use stayput_gpu_objects::{ObjectId, ProcessId};

use crate::proto::request::RequestId;

pub type Watcher = (ProcessId, RequestId);

const FIRST: Watcher = (ProcessId::from_bits(0), RequestId(0));

#[derive(Default)]
pub(super) struct Watchers {
    tokens: BTreeMap<Watcher, ObjectId>,
    by_token: BTreeSet<(ObjectId, Watcher)>,
}

impl Watchers {
    pub fn add(&mut self, token: ObjectId, watcher: Watcher) {
        self.tokens.insert(watcher, token);
        self.by_token.insert((token, watcher));
    }

    pub fn withdraw(&mut self, watcher: Watcher) {
        if let Some(token) = self.tokens.remove(&watcher) {
            self.by_token.remove(&(token, watcher));
        }
    }

    pub fn forget(&mut self, process: ProcessId) {
        let its = (process, RequestId(0))..=(process, RequestId(u64::MAX));
        for (watcher, token) in self.tokens.extract_if(its, |_, _| true) {
            self.by_token.remove(&(token, watcher));
        }
    }

    pub fn take(&mut self, token: ObjectId) -> Vec<Watcher> {
        let its = self.by_token.range((token, FIRST)..).take_while(|it| it.0 == token);
        let watchers = Vec::from_iter(its.map(|it| it.1));
        watchers.iter().for_each(|&watcher| self.withdraw(watcher));
        watchers
    }
}
