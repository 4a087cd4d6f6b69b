//! Between hosts, NIXL and NCCL wait for the user's word, and a job that lacks it says so once.
//!
//! The hosts are memory domains of one machine, the RDMA card is only files, and the GPUs are doubles.

use std::process::Command;

use stayput::cluster::LocalNode;
use stayput::collective::Group;
use stayput::prelude::*;

use crate::harness::{Machine, Process, assert_has, program_line};
use crate::support::{RDMA_CARD, after_mounts, has_nixl};

const ADVICE: &str = "add `--net-devices all` to `stayput run`";

#[derive(Default)]
struct End;

#[stayput::actor]
impl End {
    fn make(&self) -> stayput::Result<Tensor> {
        Ok(Tensor::full(&[1000], 2f32)?)
    }

    fn first(&self, tensor: Tensor) -> stayput::Result<f32> {
        Ok(tensor.to_vec::<f32>()?[0])
    }

    /// What rank 0 broadcasts.
    fn hear(&self, group: Group, own: f32) -> stayput::Result<f32> {
        let own = Tensor::full(&[1000], own)?.to_device(Device::current())?;
        self.first(group.broadcast(&own, 0).wait()?)
    }
}

program! {
    async fn fetches() {
        let mut ends = Vec::new();
        for name in ["a", "b", "c"] {
            ends.push(End::spawn().on_node(LocalNode::new(name).start().unwrap()).await.unwrap());
        }
        for consumer in &ends[1..] {
            assert_eq!(consumer.first(ends[0].make()).await, Ok(2.0));
            print!("{} ", stayput::store_stats(consumer).await.unwrap().paths[0].transport);
        }
        println!("were used");
    }
}

program! {
    async fn groups() {
        let end = |domain| End::spawn().gpus(1.0).env("STAYPUT_MEMORY_DOMAIN", domain);
        let [a, near, far] = [end("a").await, end("a").await, end("b").await].map(Result::unwrap);
        let asking = end("b").transport("nccl").await.unwrap();
        let cases =
            [(&near, None), (&far, None), (&far, None), (&far, Some("nccl")), (&asking, None)];
        for (other, backend) in cases {
            let forming = backend.into_iter().fold(Group::of([&a, other]), |it, name| it.backend(name));
            let group = forming.await.unwrap();
            let heard = [a.hear(group.clone(), 1.0), other.hear(group.clone(), 2.0)];
            for each in heard {
                assert_eq!(each.await, Ok(1.0));
            }
            print!("{} ", group.backend());
        }
        println!("were used");
    }
}

#[track_caller]
fn check(mut job: Process, used: &str, times_advised: usize) {
    assert_has(&job.succeeds(), &format!("{used} were used"));
    assert_eq!(job.stderr().matches(ADVICE).count(), times_advised, "{}", job.stderr());
}

#[test]
fn rdma_is_used_once_the_network_is_named() {
    if !has_nixl() {
        return;
    }
    let library = std::env::var("STAYPUT_NIXL_LIBRARY").unwrap_or_default();
    for (net_devices, used, times_advised) in [("", "stream stream", 1), ("all", "nixl nixl", 0)] {
        let (machine, [program, args @ ..]) = (Machine::new(), program_line("trust::fetches"));
        let mut job = Command::new(program);
        job.args(args).env("HOME", machine.path("")).env("STAYPUT_TEST_PROGRAM", "1");
        job.env("STAYPUT_NIXL_LIBRARY", &library).env("STAYPUT_NET_DEVICES", net_devices);
        // The card carries nothing, so UCX may use shared memory in its place.
        job.env("UCX_MM_ERROR_HANDLING", "y");
        let Some(mut job) = after_mounts(RDMA_CARD, &job) else { return };
        check(Process::start(&mut job), used, times_advised);
    }
}

#[test]
fn a_group_leaves_its_host_by_nccl_once_the_network_or_nccl_is_named() {
    let machine = Machine::new();
    for (double, file) in [("cuda", "libcuda.so.1"), ("nccl", "libnccl.so.2")] {
        let name = format!("libstayput_{double}_double.so");
        let built = std::env::current_exe().unwrap().with_file_name(name);
        std::os::unix::fs::symlink(built, machine.path(file)).unwrap();
    }
    let mut head = machine.command(&["start", "--head", "--block", "--json"]);
    head.env_remove("CUDA_VISIBLE_DEVICES").env("STAYPUT_DOUBLE_DEVICES", "4");
    let mut head = Process::start(head.env("LD_LIBRARY_PATH", machine.path("")));
    let address = head.joined()["address"].as_str().unwrap().to_owned();
    for (flags, used, times_advised) in [
        (&[][..], "nccl host host nccl nccl", 1),
        (&["--net-devices", "all"], "nccl nccl nccl nccl nccl", 0),
        (&[], "nccl host host nccl nccl", 1),
    ] {
        let job = machine.run(&[&["--address", &address], flags].concat(), "trust::groups");
        check(job, used, times_advised);
    }
}
