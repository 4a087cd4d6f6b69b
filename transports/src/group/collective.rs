//! Issuing the operations in which every rank of a group takes part.
//!
//! A rank that cannot do its part ends the group, even if the fault is in its arguments: the others
//! would otherwise meet its next collective in place of this one.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use stayput_gpu_objects::{DType, Device, Fences, ReduceOp, Tensor};

use super::error::Result;
use super::inbox::Heard;
use super::intent::{Action, Intent};
use super::library::{Launch, Translation};
use super::membership::{Membership, Wait};
use super::note::{Body, Key, Round, Word};
use super::{Member, Task, host, reduce};
use crate::TransportError;

impl Member {
    /// Every rank gets `root`'s tensor.
    pub fn broadcast(&self, tensor: &Tensor, root: usize) -> Task<Tensor> {
        self.issue(Action::Broadcast { root }, std::slice::from_ref(tensor), only)
    }

    /// Every rank gets the reduction.
    pub fn all_reduce(&self, tensor: &Tensor, op: ReduceOp) -> Task<Tensor> {
        self.issue(Action::AllReduce(op), std::slice::from_ref(tensor), only)
    }

    /// `root` gets the reduction.
    pub fn reduce(&self, tensor: &Tensor, op: ReduceOp, root: usize) -> Task<Option<Tensor>> {
        self.issue(Action::Reduce { root, op }, std::slice::from_ref(tensor), |mut all| all.pop())
    }

    /// Every rank gets every rank's tensor.
    pub fn all_gather(&self, tensor: &Tensor) -> Task<Vec<Tensor>> {
        self.issue(Action::AllGather, std::slice::from_ref(tensor), |all| all)
    }

    /// Each rank gets its rows of the reduction.
    pub fn reduce_scatter(&self, tensor: &Tensor, op: ReduceOp) -> Task<Tensor> {
        self.issue(Action::ReduceScatter(op), std::slice::from_ref(tensor), only)
    }

    /// Each rank gets its part from every rank.
    pub fn all_to_all(&self, parts: &[Tensor]) -> Task<Vec<Tensor>> {
        self.issue(Action::AllToAll, parts, |all| all)
    }

    /// Ends when every rank has issued it.
    pub fn barrier(&self) -> Task<()> {
        self.issue(Action::Barrier, &[], drop)
    }

    fn issue<T: Send + 'static>(
        &self,
        action: Action,
        inputs: &[Tensor],
        shape_result: fn(Vec<Tensor>) -> T,
    ) -> Task<T> {
        let group = &self.group;
        let prepared = check(group, action, inputs).and_then(|()| prepare(inputs));
        let (inputs, fences) = match prepared {
            Ok(prepared) => prepared,
            Err(cause) => return Task::refused(group.fail(group.failed(cause))),
        };
        let number = group.inbox().next_collective();
        Task::spawn(self, |Member { group, .. }, is_awaited| async move {
            group.until(fences).await?;
            run(&group, action, inputs, number, is_awaited).await.map(shape_result)
        })
    }
}

fn only(mut results: Vec<Tensor>) -> Tensor {
    results.pop().expect("this collective has one result")
}

fn check(group: &Membership, action: Action, inputs: &[Tensor]) -> Result<(), TransportError> {
    if let Action::Broadcast { root } | Action::Reduce { root, .. } = action {
        group.roster.member(root)?;
    }
    if let Action::AllReduce(op) | Action::Reduce { op, .. } | Action::ReduceScatter(op) = action {
        reduce::check(inputs[0].dtype(), op)?;
    }
    let kind = |tensor: &Tensor| (tensor.dtype(), tensor.device());
    match action {
        Action::ReduceScatter(_) if inputs[0].shape().is_empty() => {
            Err("reduce_scatter splits the first dimension, and a scalar has none".into())
        }
        Action::AllToAll if inputs.len() != group.size() => Err(format!(
            "all_to_all takes one part for each of the {} ranks, not {}",
            group.size(),
            inputs.len()
        )
        .into()),
        Action::AllToAll if inputs.iter().any(|part| kind(part) != kind(&inputs[0])) => {
            Err("the parts of an all_to_all must have one type and one device".into())
        }
        _ => Ok(()),
    }
}

/// Contiguous tensors, and the device work that makes them. It runs on the caller's thread.
pub(super) fn prepare(inputs: &[Tensor]) -> Result<(Vec<Tensor>, Fences), TransportError> {
    let ready = |input: &Tensor| input.check_valid().and_then(|()| input.contiguous());
    let inputs = inputs.iter().map(ready).collect::<Result<Vec<_>, _>>();
    let inputs = inputs.map_err(|cause| cause.to_string())?;
    let fences = Fences::record(&inputs);
    Ok((inputs, fences.map_err(|cause| cause.to_string())?))
}

impl Membership {
    pub(super) fn intent(&self, action: Action, tensor: Option<&Tensor>) -> Intent {
        let device = tensor.map_or(Device::CPU, Tensor::device);
        Intent {
            action,
            dtype: tensor.map_or(DType::U8, Tensor::dtype),
            shape: tensor.map_or_else(Vec::new, |tensor| tensor.shape().to_vec()),
            on_host: device.is_cpu(),
            on_library: self.library.get().is_some() && device == Device::current(),
        }
    }

    pub(super) async fn until(&self, fences: Fences) -> Result<()> {
        if fences.are_done() { Ok(()) } else { self.blocking(move || fences.wait()).await }
    }
}

pub(super) fn intent_of(heard: &Heard) -> &Intent {
    match &heard.word {
        Word::Intent(intent) => intent,
        _ => unreachable!("an operation begins with its intent"),
    }
}

async fn run(
    group: &Arc<Membership>,
    action: Action,
    inputs: Vec<Tensor>,
    number: u64,
    is_awaited: Arc<AtomicBool>,
) -> Result<Vec<Tensor>> {
    let [first, second] = [Round::First, Round::Second].map(|round| Key::Collective(number, round));
    let (intent, others) = (group.intent(action, inputs.first()), group.others());
    for &rank in &others {
        let part = match intent.on_library {
            true => None,
            false => host::part_for(group, action, &inputs, rank).map_err(|e| group.failed(e))?,
        };
        let theirs = group.intent(action, inputs.get(rank).or(inputs.first()));
        group.post(rank, Body::Word(first, Word::Intent(theirs)), part)?;
    }
    let mut wait = Wait::new(&intent, group.roster.timeout);
    wait.in_order = Some((first, &is_awaited));
    let heard = group.hear(&others, first, &wait).await?;
    wait.in_order = None;
    for (heard, &rank) in heard.iter().zip(&others) {
        intent.check(group.rank, intent_of(heard), rank)?;
    }

    let Some(library) = group.library.get().filter(|_| intent.on_library) else {
        return host::finish(group, action, &inputs, heard, second, &wait).await;
    };
    let incoming = heard.iter().map(|heard| intent_of(heard).shape.clone()).collect();
    let (member, sources) = (group.clone(), inputs.clone());
    let mut translation =
        group.blocking(move || Translation::new(&member, action, &sources, incoming)).await?;
    let launch = Launch {
        channel: &library.user,
        ranks: &others,
        keys: (second, second),
        batch: None,
        operations: std::mem::take(&mut translation.operations),
    };
    let targets = launch.run(group, &wait).await?;
    translation.results(group, action, &inputs, targets).map_err(|cause| group.failed(cause))
}
