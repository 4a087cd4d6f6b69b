//! The host backend: each rank reads what it needs straight from the rank that has it.
//!
//! Tensors travel as attachments, by whichever transport suits the pair. On one host that is a view, so
//! a reduction reads its peers' memory in place and a broadcast copies nothing. On a GPU, a
//! reduction is a kernel.

use futures::future::try_join_all;
use stayput_gpu_objects::{Device, Fences, ReduceOp, Tensor, TensorError, cuda};

use super::error::Result;
use super::inbox::Heard;
use super::intent::Action;
use super::membership::{Membership, Wait};
use super::note::{Attachment, Body, Key, Word};
use super::reduce::{reduce, share};

/// Work on no more host memory than this is quicker than a change of threads.
const QUICK_BYTES: usize = 128 << 10;

/// Where one rank would move more than this, among three or more, a collective goes in two rounds.
/// Each rank first gets or reduces a share of the tensor, and then the shares are joined. So no rank
/// moves more than twice the tensor, however large the group.
const ONE_ROUND_BYTES: usize = 128 << 10;

/// An all-reduce of more than this ends only once the other ranks have let go of the input. Its owner
/// would otherwise have to copy it, to write the next one.
const LET_GO_BYTES: usize = 1 << 20;

/// Every rank must come to the same answer.
fn is_in_shares(group: &Membership, action: Action, input: &Tensor) -> bool {
    let members = &group.roster.members;
    let may_be = match action {
        Action::AllReduce(_) | Action::Reduce { .. } => true,
        // Within a host it moves nothing.
        Action::Broadcast { .. } => {
            members.iter().any(|it| it.address.ip() != members[0].address.ip())
                && input.dtype().bits().is_multiple_of(8)
        }
        _ => false,
    };
    may_be && group.size() > 2 && input.len_bytes() * (group.size() - 1) > ONE_ROUND_BYTES
}

/// What this rank has for rank `to`.
pub(super) fn part_for(
    group: &Membership,
    action: Action,
    inputs: &[Tensor],
    to: usize,
) -> Result<Option<Tensor>, TensorError> {
    let Some(input) = inputs.first() else { return Ok(None) };
    Ok(match action {
        Action::Broadcast { root } if root != group.rank => None,
        _ if is_in_shares(group, action, input) => {
            Some(share(&input.reshape(&[input.numel()])?, to, group.size())?)
        }
        Action::Reduce { root, .. } => (root == to).then(|| input.clone()),
        Action::ReduceScatter(_) => Some(share(input, to, group.size())?),
        Action::AllToAll => Some(inputs[to].clone()),
        _ => Some(input.clone()),
    })
}

/// Ends a collective on which all have agreed. `heard` is from each other rank, and `second` is the
/// key of its second round.
pub(super) async fn finish(
    group: &Membership,
    action: Action,
    inputs: &[Tensor],
    heard: Vec<Heard>,
    second: Key,
    wait: &Wait<'_>,
) -> Result<Vec<Tensor>> {
    let Some(input) = inputs.first() else { return Ok(Vec::new()) };
    let own = part_for(group, action, inputs, group.rank).map_err(|cause| group.failed(cause))?;
    let parts = open_all(group, own, heard, wait).await?;
    let device = input.device();
    match action {
        _ if is_in_shares(group, action, input) => {
            let share = match action {
                Action::AllReduce(op) | Action::Reduce { op, .. } => {
                    reduce_onto(group, op, parts, reducer(device)).await?
                }
                _ => parts.into_iter().next().expect("the root has a share for each"),
            };
            join_shares(group, action, (input, share), second, wait).await
        }
        Action::AllReduce(op) if input.len_bytes() > LET_GO_BYTES => {
            let sum = reduce_onto(group, op, parts, device).await?;
            for rank in group.others() {
                group.post(rank, Body::Word(second, Word::Done), None)?;
            }
            group.hear(&group.others(), second, wait).await.map(|_| vec![sum])
        }
        Action::AllReduce(op) | Action::Reduce { op, .. } | Action::ReduceScatter(op)
            if !parts.is_empty() =>
        {
            Ok(vec![reduce_onto(group, op, parts, device).await?])
        }
        _ if parts.iter().all(|part| part.device() == device) => Ok(parts),
        _ => {
            group.blocking(move || parts.iter().map(|part| part.to_device(device)).collect()).await
        }
    }
}

/// The second round of a collective in shares.
async fn join_shares(
    group: &Membership,
    action: Action,
    (input, share): (&Tensor, Tensor),
    key: Key,
    wait: &Wait<'_>,
) -> Result<Vec<Tensor>> {
    let joins = |rank| match action {
        Action::Broadcast { root } => rank != root,
        Action::Reduce { root, .. } => rank == root,
        _ => true,
    };
    // Its readers take an attachment to be finished.
    group.until(Fences::record([&share]).map_err(|cause| group.failed(cause))?).await?;
    for rank in group.others() {
        group.post(rank, Body::Word(key, Word::Done), joins(rank).then(|| share.clone()))?;
    }
    let (heard, input) = (group.hear(&group.others(), key, wait).await?, input.clone());
    if !joins(group.rank) {
        return Ok(Vec::from_iter(matches!(action, Action::Broadcast { .. }).then_some(input)));
    }
    let shares = open_all(group, Some(share), heard, wait).await?;
    let join = move || {
        let (mut whole, mut at) =
            (Tensor::allocate(input.device(), input.dtype(), &[input.numel()])?, 0);
        for share in shares {
            whole.write_block(&[at], &share)?;
            at += share.numel();
        }
        Ok::<_, TensorError>(vec![whole.reshape(input.shape())?])
    };
    group.blocking(join).await
}

/// The parts that the ranks have for this one, in their order.
async fn open_all(
    group: &Membership,
    own: Option<Tensor>,
    heard: Vec<Heard>,
    wait: &Wait<'_>,
) -> Result<Vec<Tensor>> {
    let before = heard[..group.rank].iter().filter(|heard| heard.attachment.is_some()).count();
    let attachments = heard.into_iter().filter_map(|heard| heard.attachment);
    let opened = try_join_all(attachments.map(|attachment| open(group, attachment)));
    let mut parts = group.attend(&[], wait, opened).await?;
    parts.splice(before..before, own);
    Ok(parts)
}

async fn open(group: &Membership, mut attachment: Box<dyn Attachment>) -> Result<Tensor> {
    match attachment.view() {
        Some(view) => Ok(view),
        None => attachment.fetch(None).await.map_err(|cause| group.failed(cause)),
    }
}

/// Where a reduction onto `device` is computed.
fn reducer(device: Device) -> Device {
    if device.kind() == cuda::KIND { device } else { Device::CPU }
}

async fn reduce_onto(
    group: &Membership,
    op: ReduceOp,
    parts: Vec<Tensor>,
    device: Device,
) -> Result<Tensor> {
    let is_quick = device.is_cpu() && is_quick(&parts);
    let work = move || {
        let reducer = reducer(device);
        let parts =
            parts.iter().map(|part| part.to_device(reducer)).collect::<Result<Vec<_>, _>>()?;
        if reducer.is_cpu() {
            reduce(op, &parts)?.to_device(device)
        } else {
            cuda::reduce(op, &parts)
        }
    };
    compute(group, is_quick, work).await
}

/// Puts an attachment into `buffer`, or into fresh memory on its device if something else holds it.
pub(super) async fn receive(
    group: &Membership,
    mut attachment: Box<dyn Attachment>,
    is_on_host: bool,
    mut buffer: Tensor,
) -> Result<Tensor> {
    let source = match attachment.view() {
        Some(view) => view,
        None if is_on_host && buffer.device().is_cpu() && buffer.is_unique() => {
            return attachment.fetch(Some(buffer)).await.map_err(|cause| group.failed(cause));
        }
        None => open(group, attachment).await?,
    };
    let is_quick = buffer.device().is_cpu() && is_quick(std::slice::from_ref(&source));
    let copy = move || {
        if !buffer.is_unique() {
            buffer = Tensor::allocate(buffer.device(), buffer.dtype(), buffer.shape())?;
        }
        buffer.copy_from(&source).map(|()| buffer)
    };
    compute(group, is_quick, copy).await
}

fn is_quick(tensors: &[Tensor]) -> bool {
    tensors.iter().all(|tensor| tensor.device().is_cpu())
        && tensors.iter().map(Tensor::len_bytes).sum::<usize>() <= QUICK_BYTES
}

async fn compute(
    group: &Membership,
    is_quick: bool,
    work: impl FnOnce() -> Result<Tensor, TensorError> + Send + 'static,
) -> Result<Tensor> {
    if is_quick { work().map_err(|cause| group.failed(cause)) } else { group.blocking(work).await }
}
