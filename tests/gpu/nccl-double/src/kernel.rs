//! What a launched group does once it has its device (rules 4 and 5).

use std::collections::{BTreeMap, VecDeque};

use crate::device::Device;
use crate::error::Result;
use crate::mesh::{Lane, Mesh};
use crate::reduce::Reduction;

#[derive(Clone, Copy)]
pub enum Kind {
    Send { to: usize },
    Receive { from: usize },
    Broadcast { root: usize },
    AllGather,
    AllReduce(Reduction),
    Reduce(Reduction, usize),
    ReduceScatter(Reduction),
}

pub struct Operation {
    pub kind: Kind,
    pub source: u64,
    pub target: u64,
    /// The call's count, in bytes.
    pub len_bytes: usize,
}

impl Operation {
    fn source_range(&self, mesh: &Mesh) -> (u64, usize) {
        let shares = match self.kind {
            Kind::Receive { .. } => 0,
            Kind::Broadcast { root } => usize::from(root == mesh.rank),
            Kind::ReduceScatter(_) => mesh.size,
            _ => 1,
        };
        (self.source, self.len_bytes * shares)
    }

    fn post(&self, mesh: &Mesh, source: &[u8]) {
        match self.kind {
            Kind::Send { to } => mesh.post(to, Lane::Data, source),
            Kind::Receive { .. } => {}
            kind => (0..mesh.size).for_each(|peer| {
                let part = match kind {
                    Kind::Reduce(_, root) if peer != root => &[],
                    Kind::ReduceScatter(_) => &source[peer * self.len_bytes..][..self.len_bytes],
                    _ => source,
                };
                mesh.post(peer, Lane::Collective, part);
            }),
        }
    }

    /// What to write to the target, given a receive's message or a collective's from every rank.
    fn result(&self, mesh: &Mesh, mut parts: Vec<Vec<u8>>) -> Result<Vec<u8>> {
        match self.kind {
            Kind::Reduce(_, root) if root != mesh.rank => return Ok(Vec::new()),
            Kind::Broadcast { root } if root == mesh.rank && self.source == self.target => {
                return Ok(Vec::new());
            }
            Kind::Broadcast { root } => parts = vec![parts.swap_remove(root)],
            _ => {}
        }
        if parts.iter().any(|part| part.len() < self.len_bytes) {
            return mesh.hang();
        }
        parts.iter_mut().for_each(|part| part.truncate(self.len_bytes));
        Ok(match self.kind {
            Kind::AllReduce(how) | Kind::Reduce(how, _) | Kind::ReduceScatter(how) => {
                how.apply(&parts)
            }
            Kind::AllGather => parts.concat(),
            _ => parts.swap_remove(0),
        })
    }
}

/// Hangs unless every rank has as many collectives in this group.
fn compare_groups(mesh: &Mesh, operations: &[Operation]) -> Result {
    let is_message = |it: &&Operation| matches!(it.kind, Kind::Send { .. } | Kind::Receive { .. });
    let count = operations.len() - operations.iter().filter(is_message).count();
    let peers = (0..mesh.size).filter(|_| count > 0);
    peers.clone().for_each(|peer| mesh.post(peer, Lane::Grouping, &count.to_ne_bytes()));
    for peer in peers {
        if mesh.receive(peer, Lane::Grouping)? != count.to_ne_bytes() {
            return mesh.hang();
        }
    }
    Ok(())
}

pub fn run(mesh: &Mesh, device: &Device, operations: &[Operation]) -> Result {
    compare_groups(mesh, operations)?;
    let ranges: Vec<_> = operations.iter().map(|operation| operation.source_range(mesh)).collect();
    // The receives by peer, and under `None` the collectives.
    let mut waiting = BTreeMap::<_, VecDeque<_>>::new();
    for (operation, source) in operations.iter().zip(device.read(&ranges)?) {
        operation.post(mesh, &source);
        match operation.kind {
            Kind::Send { .. } => {}
            Kind::Receive { from } => waiting.entry(Some(from)).or_default().push_back(operation),
            _ => waiting.entry(None).or_default().push_back(operation),
        }
    }
    while !waiting.is_empty() {
        let arrived = mesh.wait(|inbox| {
            let mut arrived = Vec::new();
            waiting.retain(|from, queue| {
                let (peers, lane) = match *from {
                    Some(from) => (from..from + 1, Lane::Data),
                    None => (0..mesh.size, Lane::Collective),
                };
                while peers.clone().all(|peer| inbox.has(peer, lane))
                    && let Some(operation) = queue.pop_front()
                {
                    let parts = peers.clone().filter_map(|peer| inbox.take(peer, lane));
                    arrived.push((*from, operation, parts.collect()));
                }
                !queue.is_empty()
            });
            (!arrived.is_empty()).then_some(arrived)
        })?;
        let (mut results, mut senders) = (Vec::new(), Vec::new());
        for (from, operation, parts) in arrived {
            results.push((operation.target, operation.result(mesh, parts)?));
            senders.extend(from);
        }
        device.write(&results)?;
        senders.into_iter().for_each(|sender| mesh.post(sender, Lane::Receipt, &[]));
    }
    operations.iter().try_for_each(|operation| match operation.kind {
        Kind::Send { to } => mesh.receive(to, Lane::Receipt).map(drop),
        _ => Ok(()),
    })
}
