//! Copies of an object that outlive its producer.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::try_join_all;
use stayput_gpu_objects::ProcessId;
use stayput_scheduler::{Claim, Place};
use stayput_transports::link::Peer;

use crate::proto::request::Replicate;
use crate::shell::query::{self, Queried};
use crate::shell::slot::Slot;
use crate::{ActorHandle, Error, ObjectRef, Result};

const REPLICAS_LIMIT: usize = 8;

impl<T> ObjectRef<T> {
    /// Waits for the object, and has `count` more processes keep a copy: each on another node while
    /// there are other nodes. A fetch turns to them if the producer is gone.
    ///
    /// They last as long as this ref, and the refs that are passed on from this process afterwards.
    /// Device tensors are kept in host memory, and arrive on a device as usual.
    ///
    /// If this fails or is dropped, the copies that have been made stay.
    pub async fn replicate(&self, count: usize) -> Result<()> {
        if count > REPLICAS_LIMIT {
            return Err(Error::usage(format!("an object has at most {REPLICAS_LIMIT} replicas")));
        }
        let (runtime, (_, home)) = (&self.slot.runtime, self.slot.home().await);
        self.slot.known().transpose()?;
        let mut taken: Vec<_> = self.slot.spares().iter().map(|spare| spare.keeper.id).collect();
        taken.push(home);

        let snapshot = query::snapshot(runtime).await?;
        let open = snapshot.nodes.iter().filter(|node| !node.is_draining);
        let mut copies: BTreeMap<_, _> = open.map(|node| (&node.name, (0, node.workers))).collect();
        for process in snapshot.processes.iter().filter(|process| taken.contains(&process.id)) {
            if let Some((copies, _)) = process.node.as_ref().and_then(|node| copies.get_mut(node)) {
                *copies += 1;
            }
        }
        // Every booking is kept to the end, so that no worker comes twice.
        let (mut bookings, mut workers) = (Vec::new(), Vec::new());
        while workers.len() < count {
            let emptiest = copies.iter_mut().min_by_key(|(_, load)| **load);
            let place = emptiest.map_or(Place::Any, |(node, (copies, _))| {
                *copies += 1;
                Place::OnNode(String::clone(node))
            });
            workers.push(booking_other(&self.slot, place, &taken, &mut bookings).await?);
        }
        try_join_all(workers.iter().map(|worker| copy_to(&self.slot, worker))).await.map(drop)
    }

    /// Like [`replicate`](Self::replicate), with one copy in this actor's process. The actor may be
    /// busy. Cancel safe.
    pub async fn replicate_to(&self, actor: &impl ActorHandle) -> Result<()> {
        let actor = &actor.__raw().slot;
        actor.check_runtime(&self.slot.runtime)?;
        copy_to(&self.slot, &actor.process().await?).await
    }
}

async fn booking_other(
    slot: &Slot,
    place: Place,
    taken: &[ProcessId],
    bookings: &mut Vec<Queried<Arc<Peer>>>,
) -> Result<Arc<Peer>> {
    loop {
        let claim = Claim { label: "replica".into(), place: place.clone(), ..Claim::default() };
        let mut booking = query::worker(&slot.runtime, claim);
        let worker = booking.reply().await?;
        bookings.push(booking);
        if !taken.contains(&worker.id) {
            return Ok(worker);
        }
    }
}

async fn copy_to(slot: &Arc<Slot>, process: &Arc<Peer>) -> Result<()> {
    let asked = slot.runtime.ask_with(process, Replicate {}, vec![slot.clone()]);
    slot.add_spare(asked.one_ref().await?);
    Ok(())
}
