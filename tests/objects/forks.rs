//! An actor that forks, as one with a data loader does.

use std::fs;
use std::path::PathBuf;

use rustix::process::{Pid, Resource, Rlimit, setpgid, setrlimit};
use stayput::prelude::*;
use stayput::{Error, kill};

use crate::node::{Node, NodeHandle, neighbours, nodes, sample};
use crate::support::{Child, Gate, count_sockets, stats, until_empty, until_stats};

#[derive(Default)]
struct Forker(Vec<Tensor>);

#[stayput::actor]
impl Forker {
    fn keep(&mut self, tensor: Tensor) {
        self.0.push(tensor);
    }

    fn keep_sample(&mut self, seed: u64) {
        self.0.push(sample(seed));
    }

    fn first(&self) -> Tensor {
        self.0[0].clone()
    }

    fn keeps(&self, seeds: Vec<u64>) -> bool {
        self.0 == Vec::from_iter(seeds.into_iter().map(sample))
    }

    /// Writes to the first tensor, fetches into the second, and lets go of the rest.
    async fn move_on(&mut self, source: ObjectRef<Tensor>) {
        assert!(self.0[0].is_unique());
        self.0[0].make_mut_bytes().unwrap().copy_from_slice(sample(8).as_bytes().unwrap());
        self.0.truncate(2);
        let buffer = self.0.pop().unwrap();
        self.0.push(source.fetch().into_buffers(buffer).await.unwrap());
        drop(Vec::from_iter((0..16).map(|seed| sample(!seed))));
    }

    fn fork_reader(&self, gate: PathBuf, seeds: Vec<u64>) -> Child {
        Child::fork(gate, || self.keeps(seeds))
    }

    /// Like a driver's child, it is not ended with its parent: it has neither its mark nor its group.
    fn fork_survivor(&self, gate: PathBuf, seeds: Vec<u64>) -> Child {
        setrlimit(Resource::Locks, Rlimit { current: None, maximum: None }).unwrap();
        let child = self.fork_reader(gate, seeds);
        setpgid(Pid::from_raw(child.pid as _), None).unwrap();
        child
    }

    fn fork_writer(&mut self, gate: PathBuf) -> Child {
        let [first, second] = &mut self.0[..] else { panic!("it takes two") };
        let taken_before = first.make_mut_bytes().unwrap();
        Child::fork(gate, || {
            taken_before.fill(0);
            second.make_mut_bytes().unwrap().fill(0);
            let own = Vec::from_iter((10..14).map(sample));
            second.as_bytes().unwrap().iter().all(|&byte| byte == 0)
                && own.iter().zip(10..).all(|(tensor, seed)| *tensor == sample(seed))
        })
    }

    fn fork_caller(&mut self, gate: PathBuf, node: NodeHandle) -> Child {
        Child::fork(gate, || {
            self.0.clear();
            let called = futures::executor::block_on(node.keep_sample(5).into_future());
            let refusal = stayput::put(1).unwrap_err().to_string();
            called == Err(Error::Shutdown) && refusal.contains("a forked child")
        })
    }
}

#[stayput::test]
async fn a_childs_writes_and_tensors_leave_its_parents_alone() {
    let (parent, gate) = (Forker::spawn().await.unwrap(), Gate::new());
    drop((parent.keep_sample(1), parent.keep_sample(2)));
    let child = parent.fork_writer(gate.path()).await.unwrap();
    parent.keep_sample(3).await.unwrap();
    assert!(child.passes(&gate).await);
    assert_eq!(parent.keeps(vec![1, 2, 3]).await, Ok(true));
}

#[stayput::test]
async fn a_child_reads_what_it_inherited_whatever_its_parent_does_with_that() {
    let parent = Forker::spawn().env("STAYPUT_ARENA_IDLE_MS", "20").await.unwrap();
    let ([producer], gate) = (nodes("auto").await, Gate::new());
    (1..=3).for_each(|seed| drop(parent.keep_sample(seed)));
    parent.keep(producer.make(4)).await.unwrap();
    let child = parent.fork_reader(gate.path(), vec![1, 2, 3, 4]).await.unwrap();
    parent.move_on(producer.make(9)).await.unwrap();
    until_stats(&producer, |s| (s.objects, s.fetches) == (0, 0)).await;
    producer.scribble().await.unwrap();
    assert_eq!(parent.keeps(vec![8, 9]).await, Ok(true));
    assert!(child.passes(&gate).await);
    until_empty(&producer).await;
    until_stats(&parent, |s| s.host_committed_bytes <= 512 << 10).await;
}

#[stayput::test]
async fn a_childs_view_outlasts_its_parent() {
    let (parent, producer) = (Forker::spawn().await.unwrap(), Node::spawn().await.unwrap());
    parent.keep(producer.make(1)).await.unwrap();
    let gate = Gate::new();
    let child = parent.fork_survivor(gate.path(), vec![1]).await.unwrap();
    kill(&parent).await;
    until_stats(&producer, |s| s.holders.is_empty()).await;
    producer.scribble().await.unwrap();
    assert!(child.passes(&gate).await);
    until_stats(&producer, |s| s.host_used_bytes == 0).await;
}

#[stayput::test]
async fn a_child_has_none_of_its_parents_sockets_or_rings() {
    let parent = Forker::spawn().transport("stream").env("STAYPUT_LINK", "auto").await.unwrap();
    let ([producer, mapper], gate) = (neighbours("auto").await, Gate::new());
    parent.keep(producer.make(1)).await.unwrap();
    mapper.keep(parent.first()).await.unwrap();
    let child = parent.fork_reader(gate.path(), vec![1]).await.unwrap();
    gate.until_reached().await;
    let shared = |pid| {
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
        (count_sockets(pid), maps.matches("stayput-ring").count())
    };
    let (sockets, rings) = shared(stats(&parent).await.pid);
    assert!(sockets >= 7 && rings >= 2, "{sockets} {rings}");
    assert_eq!(shared(child.pid), (0, 0));
    assert!(child.passes(&gate).await);
}

#[stayput::test]
async fn a_child_can_neither_call_nor_release_in_its_parents_name() {
    let (parent, producer) = (Forker::spawn().await.unwrap(), Node::spawn().await.unwrap());
    parent.keep(producer.make(1)).await.unwrap();
    let gate = Gate::new();
    let child = parent.fork_caller(gate.path(), &producer).await.unwrap();
    assert!(child.passes(&gate).await);
    producer.scribble().await.unwrap();
    assert_eq!(producer.keeps_sample(5).await, Ok(false));
    assert_eq!(parent.keeps(vec![1]).await, Ok(true));
    assert_eq!(stats(&producer).await.views, 1);
}
