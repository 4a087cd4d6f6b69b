//! Who waits for the end of which of this process's actors.

use std::collections::{BTreeMap, BTreeSet};

use stayput_gpu_objects::{ObjectId, ProcessId};

use crate::request::RequestId;

pub(super) type Mourner = (ProcessId, RequestId);

const FIRST: Mourner = (ProcessId::from_bits(0), RequestId(0));

#[derive(Default)]
pub(super) struct Mourners {
    tokens: BTreeMap<Mourner, ObjectId>,
    by_token: BTreeSet<(ObjectId, Mourner)>,
}

impl Mourners {
    pub fn add(&mut self, token: ObjectId, mourner: Mourner) {
        self.tokens.insert(mourner, token);
        self.by_token.insert((token, mourner));
    }

    pub fn withdraw(&mut self, process: ProcessId, id: RequestId) {
        if let Some(token) = self.tokens.remove(&(process, id)) {
            self.by_token.remove(&(token, (process, id)));
        }
    }

    pub fn forget(&mut self, process: ProcessId) {
        let its = (process, RequestId(0))..=(process, RequestId(u64::MAX));
        for (mourner, token) in self.tokens.extract_if(its, |_, _| true) {
            self.by_token.remove(&(token, mourner));
        }
    }

    pub fn take(&mut self, token: ObjectId) -> Vec<Mourner> {
        let its = self.by_token.range((token, FIRST)..).take_while(|it| it.0 == token);
        let mourners = Vec::from_iter(its.map(|it| it.1));
        mourners.iter().for_each(|&(process, id)| self.withdraw(process, id));
        mourners
    }
}
