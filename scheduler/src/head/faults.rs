//! Faults that tests ask for. A node's agent carries them out, and the head learns of their effects
//! as it would of a real one's.

use serde::{Deserialize, Serialize};

use super::{Action, Asker, Head};
use crate::placement::NodeId;
use crate::protocol::ToNode;
use crate::{Fault, Reply};

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Faults {
    /// Those who wait to hear that theirs has begun.
    askers: Vec<Asker>,
    /// How many freezes and cuts have been ordered and are not over.
    silences: u32,
}

impl Head {
    pub(super) fn inject(&mut self, asker: Asker, mut fault: Fault) {
        let node = match &mut fault {
            Fault::Crash(id) | Fault::Freeze(id, _) => {
                *id = self.supervisor(*id).and_then(|supervisor| supervisor.current).unwrap_or(*id);
                let worker = self.live.get(id).filter(|process| process.is_worker());
                worker
                    .and_then(|it| it.node)
                    .ok_or_else(|| format!("no worker {id} is running").into())
            }
            Fault::CrashNode(name) | Fault::FreezeNode(name, _) | Fault::CutNode(name, _) => {
                self.find_node(name)
            }
        };
        let node = match node {
            Ok(node) => node,
            Err(reason) => return self.reply(asker, Err(reason)),
        };
        let faults = &mut self.nodes.get_mut(&node).expect("it was just found").faults;
        let is_silent = faults.silences > 0;
        faults.silences += u32::from(matches!(fault, Fault::FreezeNode(..) | Fault::CutNode(..)));
        match is_silent {
            true => self.reply(asker, Ok(Reply::Done)),
            false => faults.askers.push(asker),
        }
        self.actions.push_back(Action::Node(node, ToNode::Fault(asker, fault)));
    }

    /// A node that falls silent could not tell of any other fault in time.
    pub(super) fn note_begun(&mut self, node: NodeId, asker: Option<Asker>) {
        let Some(node) = self.nodes.get_mut(&node) else { return };
        let is_meant = |each: &mut Asker| asker.is_none_or(|asker| asker == *each);
        for asker in node.faults.askers.extract_if(.., is_meant).collect::<Vec<_>>() {
            self.reply(asker, Ok(Reply::Done));
        }
    }

    pub(super) fn note_woken(&mut self, node: NodeId) {
        if let Some(node) = self.nodes.get_mut(&node) {
            node.faults.silences = node.faults.silences.saturating_sub(1);
        }
    }
}
