//! What the head knows of whether a member's process is there, apart from its silence.
//!
//! The end of a connection says nothing of that, since anything on its way can end one. The shell asks
//! the member's *beacon*, a socket that closes only with the membership.

use std::net::SocketAddr;

use stayput_gpu_objects::ProcessId;

use super::Roll;

/// How a member stands.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Presence {
    pub id: ProcessId,
    /// It rises whenever the member is heard.
    pub heard: u64,
}

impl Roll {
    /// The member's beacon has answered at this address.
    pub fn handle_beacon(&mut self, id: ProcessId, address: SocketAddr) {
        if self.members.contains_key(&id) && self.beacon(id) != Some(address) {
            self.beacons.insert(id, address);
        }
    }

    pub fn beacon(&self, id: ProcessId) -> Option<SocketAddr> {
        self.beacons.get(&id).copied()
    }

    /// Whether a member has a connection. One that was dismissed has none.
    pub fn is_connected(&self, id: ProcessId) -> bool {
        self.members.get(&id).is_some_and(|member| member.is_connected)
    }

    pub fn member_ids(&self) -> Vec<ProcessId> {
        self.members.keys().copied().collect()
    }

    /// The nodes that keep a new one from having this name, or a lower number after it.
    pub fn namesakes(&self, name: &str) -> Vec<Presence> {
        let ids = self.head.namesakes(name).0.into_iter().map(|node| self.nodes[&node]);
        ids.map(|id| Presence { id, heard: self.members[&id].heard }).collect()
    }
}
