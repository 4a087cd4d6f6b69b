//! NCCL as a group's backend and as a transport, beyond the suites that all of those pass.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char};
use std::time::Duration;

use futures::future::try_join_all;
use stayput::collective::{Group, GroupError, ReduceOp};
use stayput::prelude::*;
use stayput::{Result, via};

use crate::collectives::rank::{RankHandle, Rig, Step, all_ok, ramp};
use crate::driver::{has_double, has_gpus, skip};
use crate::support::{Gate, eventually, promptly, received_by, until_empty, until_stats};

const LEN: usize = 1 << 18;

/// Ranks with a GPU each, if there are that many and NCCL loads.
pub fn rig(gpus: usize) -> Option<Rig> {
    let version =
        || "cuda".parse::<Device>().ok()?.backend()?.collective_backend()?.version().err();
    let can_run = has_gpus(gpus) && version().is_none_or(|cause| skip(&cause.to_string()));
    can_run.then_some(Rig { kind: "cuda", amount: 1.0, backend: "nccl", transport: "auto" })
}

pub fn sharing_a_gpu() -> Option<Rig> {
    has_gpus(1).then_some(Rig { kind: "cuda", amount: 0.125, backend: "host", transport: "auto" })
}

/// Calls a hook of the NCCL double, which takes one name or nothing.
fn hook(function: &str, name: &str) -> u64 {
    let (symbol, name) = (format!("stayput_nccl_double_{function}"), CString::new(name).unwrap());
    // SAFETY: each hook used here takes at most a string, and a result that it lacks is not used.
    unsafe {
        let library = libloading::Library::new("libnccl.so.2").unwrap();
        library.get::<unsafe extern "C" fn(*const c_char) -> u64>(&symbol).unwrap()(name.as_ptr())
    }
}

#[derive(Default)]
struct Member;

#[stayput::actor(lane(side, limit = 4))]
impl Member {
    #[stayput(lane = side)]
    fn hook(&self, function: String, name: String) -> u64 {
        hook(&function, &name)
    }

    #[stayput(lane = side)]
    fn make(&self, seed: usize) -> Result<Tensor> {
        Ok(ramp(LEN, seed).to_device(Device::current())?)
    }

    #[stayput(lane = side)]
    fn is_ramp(&self, tensor: Tensor, seed: usize) -> bool {
        tensor.device() == Device::current() && tensor == ramp(LEN, seed)
    }

    fn make_after(&self, gate: std::path::PathBuf, seed: usize) -> Result<Tensor> {
        Gate::pass(&gate);
        self.make(seed)
    }

    fn sum(&self, group: Group) -> Result<(Result<f32, GroupError>,)> {
        let one = Tensor::full(&[LEN], 1f32)?.to_device(Device::current())?;
        Ok((group
            .all_reduce(&one, ReduceOp::Sum)
            .wait()
            .map(|sum| sum.to_vec::<f32>().unwrap()[LEN - 1]),))
    }

    /// It makes the file once its sum has been issued.
    fn sum_and_say(
        &self,
        group: Group,
        issued: std::path::PathBuf,
    ) -> Result<(Result<f32, GroupError>,)> {
        let one = Tensor::full(&[LEN], 1f32)?.to_device(Device::current())?;
        let sum = group.all_reduce(&one, ReduceOp::Sum);
        std::fs::write(issued, "").unwrap();
        Ok((sum.wait().map(|sum| sum.to_vec::<f32>().unwrap()[LEN - 1]),))
    }

    /// Issues `count` small sums, and as many small messages to rank 1, while the device is held up
    /// in an earlier sum. It checks each result, and gives the number of NCCL groups that they took.
    fn queue_up(&self, group: Group, count: usize) -> Result<u64> {
        let small = |value: usize| Tensor::full(&[4], value as f32)?.to_device(Device::current());
        let inputs = (0..count).map(small).collect::<Result<Vec<_>, _>>()?;
        let before = hook("calls", "ncclGroupEnd");
        hook("stall", "kernel");
        let held = group.all_reduce(&inputs[0], ReduceOp::Max);
        let sums = Vec::from_iter(inputs.iter().map(|it| group.all_reduce(it, ReduceOp::Sum)));
        // Each takes a message from the peer, which gives those of the others time to arrive.
        let settle = || (0..20).try_for_each(|_| group.barrier().wait());
        settle()?;
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        for input in &inputs {
            match group.rank()? {
                0 => sends.push(group.isend(input, 1)),
                _ => receives.push(group.irecv(small(count)?, 0)),
            }
        }
        settle()?;
        hook("release", "");
        held.wait()?;
        for (index, sum) in sums.into_iter().enumerate() {
            assert_eq!(sum.wait()?.to_vec::<f32>()?, [2.0 * index as f32; 4]);
        }
        sends.into_iter().try_for_each(|send| send.wait().map(drop))?;
        for (index, received) in receives.into_iter().enumerate() {
            assert_eq!(received.wait()?.to_vec::<f32>()?, [index as f32; 4]);
        }
        Ok(hook("calls", "ncclGroupEnd") - before)
    }

    fn swap(&self, group: Group) -> Result<()> {
        use stayput::collective::P2pOp;
        let (peer, tensor) = (1 - group.rank()?, ramp(8, 0).to_device(Device::current())?);
        let tasks = group
            .batch_isend_irecv([P2pOp::send(&tensor, peer), P2pOp::recv(tensor.copy()?, peer)])?;
        tasks.into_iter().try_for_each(|task| Ok(task.wait().map(drop)?))
    }
}

/// Members whose GPUs cannot map each other's memory, as on different hosts.
async fn apart(count: usize, stall_timeout_ms: u64) -> (Vec<MemberHandle>, Group) {
    let spawn = |_| {
        let spawn = Member::spawn().gpus(1.0).env("STAYPUT_DOUBLE_PEER_ACCESS", "0");
        spawn.env("STAYPUT_STALL_TIMEOUT_MS", stall_timeout_ms.to_string()).into_future()
    };
    let members = try_join_all((0..count).map(spawn)).await.unwrap();
    let group = Group::of(&members).backend("nccl").await.unwrap();
    (members, group)
}

async fn sums(members: &[MemberHandle], group: &Group) -> Vec<Result<f32, GroupError>> {
    let sums = try_join_all(members.iter().map(|member| member.sum(group).into_future()));
    promptly(sums).await.unwrap().into_iter().map(|(sum,)| sum).collect()
}

async fn until_hook(member: &MemberHandle, function: &str, count: u64) {
    eventually(function, async || member.hook(function, "").await == Ok(count)).await;
}

#[stayput::test]
async fn a_group_of_one_runs_on_the_library() {
    let Some(rig) = rig(1) else { return };
    let (ranks, group): (Vec<RankHandle>, _) = rig.group(1).await;
    let own = || ramp(LEN, 3);
    let batch = Step::Batch(vec![Step::Send(own(), 0), Step::Recv(ramp(LEN, 0), 0)]);
    let steps =
        |_| vec![Step::AllReduce(own(), ReduceOp::Sum), Step::AllGather(own()), batch.clone()];
    assert_eq!(all_ok(&ranks, &group, steps).await[0], vec![own(); 4]);
}

#[stayput::test]
async fn a_group_falls_back_and_says_why_when_nccl_is_missing_or_a_gpu_is_shared() {
    let Some(_) = rig(1) else { return };
    let spawn = || Member::spawn().gpus(0.25);
    let lacking = spawn().env("STAYPUT_NCCL_LIBRARY", "/nowhere").await.unwrap();
    let members = [spawn().await.unwrap(), spawn().await.unwrap(), lacking];
    for (pair, reason) in
        [(0..2, "ranks 0 and 1 share a device"), (1..3, "rank 1: nccl: STAYPUT_NCCL_LIBRARY")]
    {
        let group = Group::of(&members[pair.clone()]).await.unwrap();
        assert!(
            group.backend() == "host" && group.backend_reason().contains(reason),
            "{}",
            group.backend_reason()
        );
        assert_eq!(sums(&members[pair.clone()], &group).await, [Ok(2.0), Ok(2.0)]);
        let error = Group::of(&members[pair]).backend("nccl").await.unwrap_err();
        assert!(error.to_string().contains(reason), "{error}");
    }
    assert_eq!(stayput::has_transport(&members[0], "nccl").await, Ok(true));
    assert_eq!(stayput::has_transport(&members[2], "nccl").await, Ok(false));
}

#[stayput::test]
async fn a_batch_is_one_group_of_the_library_and_its_communicators_go_with_the_group() {
    if !has_double() {
        return;
    }
    let (members, group) = apart(2, 30_000).await;
    let is_coalesced = async || {
        try_join_all(members.iter().map(|member| member.swap(&group).into_future())).await.unwrap();
        members[0].hook("largest_group", "").await == Ok(2)
    };
    eventually("a batch is coalesced", is_coalesced).await;
    assert_eq!(members[1].hook("communicators", "").await, Ok(2));
    drop(group);
    until_hook(&members[1], "communicators", 0).await;
}

#[stayput::test]
async fn small_operations_that_are_queued_together_are_launched_together() {
    if !has_double() {
        return;
    }
    let (members, group) = apart(2, 30_000).await;
    // The held sum, then the other 24, then the 24 messages. A busy machine may split a run.
    let takes_three_groups = async || {
        let counts = members.iter().map(|member| member.queue_up(&group, 24usize).into_future());
        promptly(try_join_all(counts)).await.unwrap().iter().all(|&groups| groups <= 3)
    };
    eventually("49 operations take three groups", takes_three_groups).await;
}

#[stayput::test]
async fn survivors_get_an_error_even_if_the_abort_blocks_and_can_form_again() {
    if !has_double() {
        return;
    }
    let (members, group) = apart(3, 30_000).await;
    members[2].hook("stall", "kernel").await.unwrap();
    members[0].hook("stall", "abort").await.unwrap();
    let pending: Vec<_> = members.iter().map(|member| member.sum(&group)).collect();
    until_hook(&members[2], "stalled", 1).await;
    stayput::kill(&members[2]).await;
    for sum in &pending[..2] {
        let (sum,) = promptly(sum).await.unwrap();
        assert!(matches!(sum, Err(GroupError::Died { rank: 2, .. })), "{sum:?}");
    }
    until_hook(&members[0], "stalled", 1).await;
    members[0].hook("release", "").await.unwrap();
    let again = Group::of(&members[..2]).backend("nccl").await.unwrap();
    assert_eq!(sums(&members[..2], &again).await, [Ok(2.0), Ok(2.0)]);
    until_hook(&members[0], "communicators", 2).await;
}

#[stayput::test]
async fn a_collective_that_stalls_in_the_library_times_out_and_is_aborted() {
    if !has_double() {
        return;
    }
    let (members, whole) = apart(2, 30_000).await;
    let group = whole.subgroup([0, 1]).timeout(Duration::from_secs(2)).await.unwrap();
    members[1].hook("stall", "kernel").await.unwrap();
    for sum in sums(&members, &group).await {
        assert!(matches!(sum, Err(GroupError::Timeout { .. })), "{sum:?}");
    }
    let aborts = async || members[1].hook("calls", "ncclCommAbort").await.unwrap();
    eventually("it is aborted", async || aborts().await > 0).await;
    members[1].hook("release", "").await.unwrap();
    assert_eq!(sums(&members, &whole).await, [Ok(2.0), Ok(2.0)]);
}

#[stayput::test]
async fn members_get_objects_by_nccl_while_their_code_is_in_an_all_reduce() {
    if !has_double() {
        return;
    }
    let (members, group) = apart(2, 30_000).await;
    let folder = tempfile::tempdir().unwrap();
    let issued = folder.path().join("issued");
    let waiting = members[0].sum_and_say(&group, &issued);
    eventually("rank 0 is in its sum", async || issued.exists()).await;
    assert_eq!(promptly(members[1].is_ramp(members[0].make(1), 1)).await, Ok(true));
    assert_eq!(received_by(&members[1], "nccl").await, 4 * LEN as u64);
    assert_eq!((members[1].sum(&group).await, waiting.await), (Ok((Ok(2.0),)), Ok((Ok(2.0),))));

    let transfer = |seed: usize| {
        via(&members[seed % 2], "nccl").is_ramp(members[1 - seed % 2].make(seed), seed)
    };
    let transfers: Vec<_> = (0..20).map(transfer).collect();
    for _ in 0..10 {
        assert_eq!(sums(&members, &group).await, [Ok(2.0), Ok(2.0)]);
    }
    for transfer in transfers {
        assert_eq!(promptly(transfer).await, Ok(true));
    }
}

#[stayput::test]
async fn one_object_for_all_other_members_is_a_broadcast() {
    if !has_double() {
        return;
    }
    let (members, _group) = apart(3, 30_000).await;
    for consumer in &members[1..] {
        assert_eq!(consumer.is_ramp(members[0].make(0), 0).await, Ok(true));
    }
    until_empty(&members[0]).await;
    let sends = members[0].hook("calls", "ncclSend").await;
    let is_broadcast = async || {
        let gate = Gate::new();
        let object = members[0].make_after(gate.path(), 5);
        let checks = [1, 2].map(|rank| members[rank].is_ramp(&object, 5));
        until_stats(&members[0], |stats| stats.fetches == 2).await;
        gate.open();
        for check in checks {
            assert_eq!(promptly(check).await, Ok(true));
        }
        members[0].hook("calls", "ncclBroadcast").await == Ok(1)
    };
    assert_eq!(sends, Ok(2));
    eventually("the two reads are one broadcast", is_broadcast).await;
}

#[stayput::test]
async fn a_stalled_transfer_takes_another_path_and_leaves_the_group_whole() {
    if !has_double() {
        return;
    }
    let (members, group) = apart(2, 3000).await;
    assert_eq!(members[1].is_ramp(members[0].make(1), 1).await, Ok(true));
    members[0].hook("stall", "kernel").await.unwrap();
    assert_eq!(promptly(members[1].is_ramp(members[0].make(2), 2)).await, Ok(true));
    assert_eq!(received_by(&members[1], "stream").await, 4 * LEN as u64);
    let error = via(&members[1], "nccl").is_ramp(members[0].make(3), 3).await.unwrap_err();
    assert!(error.to_string().contains("was aborted"), "{error}");
    members[0].hook("release", "").await.unwrap();
    assert_eq!(sums(&members, &group).await, [Ok(2.0), Ok(2.0)]);

    let _again = group.subgroup([0, 1]).await.unwrap();
    assert_eq!(via(&members[1], "nccl").is_ramp(members[0].make(4), 4).await, Ok(true));
}
