//! Sends and receives between two ranks, alone or in batches.
//!
//! A rank's nth send to a peer meets that peer's nth receive from it. Nothing else orders them, so
//! sends that cross do not wait for each other, on any backend.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use stayput_gpu_objects::{Fences, Operation, RegionMut, Tensor};
use tokio::sync::Barrier;

use super::collective::{intent_of, prepare};
use super::error::Result;
use super::intent::Action;
use super::library::Launch;
use super::membership::{Membership, Wait};
use super::note::{Body, Key, Round, Word};
use super::order::BatchId;
use super::{GroupError, Member, Task, host};
use crate::TransportError;

/// How long the part of a batch whose peers are ready waits for the rest, to be launched with it.
/// It cannot wait for good: a peer may issue its receive only after its send has ended.
const COALESCE_WINDOW: Duration = Duration::from_millis(50);

/// Set in the number of a tagged operation, which no count reaches.
const TAGGED: u64 = 1 << 63;

/// One send or receive of a batch.
#[derive(Clone, Debug)]
#[must_use = "give it to Group::batch_isend_irecv"]
pub struct P2pOp {
    action: Action,
    peer: usize,
    tensor: Tensor,
}

impl P2pOp {
    /// Sends `tensor` to rank `to`. Its task gives the tensor back.
    pub fn send(tensor: &Tensor, to: usize) -> Self {
        Self { action: Action::Send { to }, peer: to, tensor: tensor.clone() }
    }

    /// Receives a tensor of the type and shape of `buffer` from rank `from`. Its task gives that
    /// tensor, in the buffer's memory if it [is unique](Tensor::is_unique).
    pub fn recv(buffer: Tensor, from: usize) -> Self {
        Self { action: Action::Receive { from }, peer: from, tensor: buffer }
    }

    fn is_send(&self) -> bool {
        matches!(self.action, Action::Send { .. })
    }

    /// Leaves a tensor that a library can use as it is. It runs on the caller's thread.
    fn prepare(mut self, group: &Membership) -> Result<(Self, Fences), TransportError> {
        let tensor = &mut self.tensor;
        if let Action::Send { .. } = self.action {
            let (mut tensors, fences) = prepare(std::slice::from_ref(tensor))?;
            return Ok((Self { tensor: tensors.remove(0), ..self }, fences));
        }
        let must_be_unique = group.intent(self.action, Some(tensor)).on_library;
        if must_be_unique && !(tensor.is_unique() && tensor.is_valid()) {
            let fresh = Tensor::allocate(tensor.device(), tensor.dtype(), tensor.shape());
            *tensor = fresh.map_err(|cause| cause.to_string())?;
        }
        let fences = Fences::record([&*tensor]);
        Ok((self, fences.map_err(|cause| cause.to_string())?))
    }
}

/// The operations of a batch, as they gather to be launched together.
struct Batch {
    id: BatchId,
    matched: Barrier,
}

/// An operation that has its number.
struct Issued {
    op: P2pOp,
    fences: Fences,
    number: u64,
    batch: Option<Arc<Batch>>,
}

impl Member {
    /// Issues one send or receive. With `in_order`, its caller issues nothing else until it ends.
    pub fn p2p<T: Send + 'static>(
        &self,
        op: P2pOp,
        in_order: bool,
        shape_result: fn(Tensor) -> T,
    ) -> Task<T> {
        match self.number(vec![op]) {
            Ok(mut issued) => self.start(issued.remove(0), in_order, shape_result),
            Err(error) => Task::refused(error),
        }
    }

    /// Issues all of `ops`, or none.
    pub fn batch(&self, ops: Vec<P2pOp>) -> Result<Vec<Task<Tensor>>> {
        let Some(first) = ops.first().map(|op| op.tensor.device()) else {
            return Err(GroupError::usage("the batch is empty; give it a send or a receive"));
        };
        if let Some(other) = ops.iter().map(|op| op.tensor.device()).find(|other| *other != first) {
            return Err(GroupError::usage(format!(
                "the batch mixes backends, with tensors on {first} and on {other}; make one for each"
            )));
        }
        let issued = self.number(ops)?;
        Ok(issued.into_iter().map(|issued| self.start(issued, false, |tensor| tensor)).collect())
    }

    /// Issues operations that meet their counterparts by tag, from `first_tag` on, and not by
    /// order. Each waits for its counterpart for as long as that takes, and so does not keep
    /// the group from being released.
    pub fn tagged(&self, ops: Vec<P2pOp>, first_tag: u64) -> Result<Vec<Task<Tensor>>> {
        let member = Self { group: self.group.clone(), _token: None };
        let start = |(tag, (op, fences))| {
            let issued = Issued { op, fences, number: TAGGED | tag, batch: None };
            member.start(issued, false, |tensor| tensor)
        };
        Ok((first_tag..).zip(self.prepare(ops)?).map(start).collect())
    }

    fn prepare(&self, ops: Vec<P2pOp>) -> Result<Vec<(P2pOp, Fences)>> {
        let group = &self.group;
        ops.iter()
            .try_for_each(|op| group.roster.member(op.peer).map(drop))
            .map_err(GroupError::usage)?;
        let prepared = ops.into_iter().map(|op| op.prepare(group));
        prepared.collect::<Result<_, _>>().map_err(GroupError::usage)
    }

    fn number(&self, ops: Vec<P2pOp>) -> Result<Vec<Issued>> {
        let (group, prepared) = (&self.group, self.prepare(ops)?);
        let batch = (prepared.len() > 1 && group.library.get().is_some()).then(|| {
            let id = group.engine.sequencer.next_batch();
            Arc::new(Batch { id, matched: Barrier::new(prepared.len()) })
        });
        let mut inbox = group.inbox();
        let number = |(op, fences): (P2pOp, Fences)| {
            let number =
                if op.is_send() { inbox.next_send(op.peer) } else { inbox.next_receive(op.peer) };
            Issued { op, fences, number, batch: batch.clone() }
        };
        Ok(prepared.into_iter().map(number).collect())
    }

    fn start<T: Send + 'static>(
        &self,
        issued: Issued,
        in_order: bool,
        shape_result: fn(Tensor) -> T,
    ) -> Task<T> {
        Task::spawn(self, |Member { group, .. }, is_awaited| async move {
            issued.run(&group, in_order.then_some(is_awaited)).await.map(shape_result)
        })
    }
}

impl Issued {
    async fn run(self, group: &Membership, is_awaited: Option<Arc<AtomicBool>>) -> Result<Tensor> {
        let Self { op, fences, number, batch } = self;
        group.until(fences).await?;
        let (is_send, peer) = (op.is_send(), [op.peer]);
        let keys = |round| match (Key::Send(number, round), Key::Receive(number, round)) {
            (send, receive) if is_send => (send, receive),
            (send, receive) => (receive, send),
        };
        let mut intent = group.intent(op.action, Some(&op.tensor));
        intent.on_library &= op.peer != group.rank;

        let (said, awaited) = keys(Round::First);
        let attachment = (is_send && !intent.on_library).then(|| op.tensor.clone());
        group.post(op.peer, Body::Word(said, Word::Intent(intent.clone())), attachment)?;
        let (is_tagged, timeout) = (number & TAGGED != 0, group.roster.timeout);
        let mut wait = Wait::new(&intent, if is_tagged { Duration::MAX } else { timeout });
        wait.in_order = is_awaited.as_ref().map(|flag| (said, flag));
        let heard = group.hear(&peer, awaited, &wait).await?.remove(0);
        wait.in_order = None;
        if is_tagged {
            wait = Wait::new(&intent, timeout);
        }
        intent.check(group.rank, intent_of(&heard), op.peer)?;

        if let Some(batch) = batch.as_ref().filter(|_| !intent.on_host) {
            let _ = tokio::time::timeout(COALESCE_WINDOW, batch.matched.wait()).await;
        }
        let Some(library) = group.library.get().filter(|_| intent.on_library) else {
            let is_on_host = intent_of(&heard).on_host;
            let Some(attachment) = heard.attachment else { return Ok(op.tensor) };
            return group
                .attend(&[], &wait, host::receive(group, attachment, is_on_host, op.tensor))
                .await;
        };
        if op.tensor.numel() == 0 {
            return Ok(op.tensor);
        }
        let (sent, region) = (is_send.then(|| op.tensor.clone()), op.tensor.into_region());
        let operation = match is_send {
            true => Operation::Send { to: op.peer, source: region },
            false => {
                let target =
                    RegionMut::claim(region).expect("it was made unique when it was issued");
                Operation::Receive { from: op.peer, target }
            }
        };
        let launch = Launch {
            channel: &library.user,
            ranks: &peer,
            keys: keys(Round::Second),
            batch: batch.map(|batch| batch.id),
            operations: vec![operation],
        };
        let received =
            launch.run(group, &wait).await?.pop().map(|target| {
                Tensor::from_contiguous(target.freeze(), intent.dtype, &intent.shape)
            });
        sent.map(Ok).or(received).expect("it sent or received").map_err(|cause| group.failed(cause))
    }
}
