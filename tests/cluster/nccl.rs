//! Where NCCL listens, on nodes that have a network. The GPUs and NCCL are the doubles.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Command;

use futures::future::try_join_all;
use stayput::collective::{Group, ReduceOp};
use stayput::prelude::*;
use tempfile::TempDir;

use crate::harness::{Machine, Process, assert_has, hear, program_line};
use crate::hosts::Hosts;
use crate::support::skip;

/// A folder for `LD_LIBRARY_PATH`.
fn doubles() -> TempDir {
    let folder = TempDir::new().unwrap();
    for (double, file) in
        [("cuda", "libcuda.so"), ("cuda", "libcuda.so.1"), ("nccl", "libnccl.so.2")]
    {
        let built = std::env::current_exe()
            .unwrap()
            .with_file_name(format!("libstayput_{double}_double.so"));
        std::os::unix::fs::symlink(built, folder.path().join(file)).unwrap();
    }
    folder
}

fn load_nccl() -> &'static libloading::Library {
    // SAFETY: the double has no initialisers.
    Box::leak(Box::new(unsafe { libloading::Library::new("libnccl.so.2") }.unwrap()))
}

/// The addresses on which this process listens for TCP.
fn listeners() -> BTreeSet<Ipv4Addr> {
    let files = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let files = Vec::from_iter(files.filter_map(|file| file.path().read_link().ok()));
    let table = std::fs::read_to_string("/proc/self/net/tcp").unwrap();
    let rows = table.lines().map(|row| Vec::from_iter(row.split_whitespace()));
    rows.filter(|row| {
        row[3] == "0A" && files.contains(&PathBuf::from(format!("socket:[{}]", row[9])))
    })
    .map(|row| u32::from_str_radix(&row[1][..8], 16).unwrap().to_ne_bytes().into())
    .collect()
}

#[derive(Default)]
struct GpuRank;

#[stayput::actor]
impl GpuRank {
    fn sum(&self, group: Group) -> stayput::Result<f32> {
        let one = Tensor::full(&[8], 1f32)?.to_device(Device::current())?;
        Ok(group.all_reduce(&one, ReduceOp::Sum).wait()?.to_vec()?[0])
    }

    /// Its listeners, RAS's among them, and whether a communicator has taken RDMA.
    fn doors(&self) -> String {
        let count = |hook: &str| {
            let name = format!("stayput_nccl_double_{hook}");
            // SAFETY: the double documents this signature.
            unsafe { load_nccl().get::<unsafe extern "C" fn() -> u64>(&name).unwrap()() }
        };
        format!("{:?}, ras {}, rdma {}", listeners(), count("ras_ports"), count("rdma_users") > 0)
    }

    fn interfaces(&self) -> String {
        std::env::var("NCCL_SOCKET_IFNAME").unwrap()
    }

    /// As a program that links PyTorch has.
    fn load_its_own_nccl(&self) {
        load_nccl();
    }
}

async fn rank_on(node: &str) -> GpuRankHandle {
    GpuRank::spawn().gpus(1.0).on_node(node).await.unwrap()
}

/// Forms a group and sums in it. It gives the group, which keeps its listeners open.
async fn summing(ranks: [&GpuRankHandle; 2], backend: Option<&str>) -> stayput::Result<Group> {
    let group = backend.into_iter().fold(Group::of(ranks), |form, name| form.backend(name)).await?;
    assert_eq!(try_join_all(ranks.map(|rank| rank.sum(&group).into_future())).await?, [2.0; 2]);
    Ok(group)
}

program! {
    async fn within_a_host() {
        let [one, two] = [rank_on("b").await, rank_on("b").await];
        let packed = GpuRank::spawn().beside(&two).await.unwrap();
        let group = summing([&one, &packed], None).await.unwrap();
        assert_eq!(group.backend(), "nccl");
        for rank in [&one, &two] {
            assert_eq!(rank.doors().await.unwrap(), "{127.0.0.1}, ras 0, rdma false");
            assert_eq!(rank.interfaces().await.unwrap(), "=wire", "its children get the node's");
        }

        let far = rank_on("c").await;
        for ranks in [[&one, &far], [&far, &one]] {
            let error = summing(ranks, Some("nccl")).await.unwrap_err().to_string();
            assert_has(&error, "NCCL has started on loopback in this process");
            assert_has(&error, "--net-devices all");
        }
    }
}

program! {
    async fn beside_a_programs_own() {
        let [one, two] = [rank_on("b").await, rank_on("b").await];
        two.load_its_own_nccl().await.unwrap();
        let group = Group::of([&one, &two]).await.unwrap();
        println!("{} because {}", group.backend(), group.backend_reason());
    }
}

program! {
    async fn unasked_between_hosts() {
        let [one, two, far] = [rank_on("b").await, rank_on("b").await, rank_on("c").await];
        let wide = Group::of([&one, &far]).await.unwrap();
        let near = summing([&one, &two], None).await.unwrap();
        println!("{}, then {}: {}", wide.backend(), near.backend(), one.doors().await.unwrap());
    }
}

program! {
    async fn between_hosts() {
        let how = hear().await;
        let far = GpuRank::spawn().gpus(1.0).on_node("c");
        let far = if how == "by rank 1" { far.transport("nccl") } else { far };
        let (one, far) = (rank_on("b").await, far.await.unwrap());
        match summing([&one, &far], (how == "by name").then_some("nccl")).await {
            Ok(group) => println!("{}: {}", group.backend(), one.doors().await.unwrap()),
            Err(error) => println!("{error}"),
        }
    }
}

#[test]
fn it_keeps_to_loopback_until_the_user_names_it_or_the_network() {
    let doubles = doubles();
    let hosts = Hosts::start(
        false,
        &[
            ("LD_LIBRARY_PATH", doubles.path().to_str().unwrap()),
            // The doubles of all hosts have the same GPUs, so each takes two of its own.
            ("CUDA_VISIBLE_DEVICES", "{host},1{host}"),
            ("STAYPUT_DOUBLE_DEVICES", "13"),
        ],
    );
    if !hosts.has_network() {
        return;
    }
    let run = |program: &str, flags: &[&str], line: Option<&str>| {
        let mut job = hosts.run(flags, &format!("nccl::{program}"));
        line.into_iter().for_each(|line| job.send(line));
        job.succeeds()
    };
    run("within_a_host", &[], None);

    assert_has(&run("unasked_between_hosts", &[], None), "host, then nccl: {127.0.0.1}");

    let shared = run("beside_a_programs_own", &[], None);
    assert_has(&shared, "host because rank 1: nccl: the program has loaded it for its own use");
    assert_has(&run("beside_a_programs_own", &["--net-devices", "all"], None), "nccl because");

    for (flags, how, outcome) in [
        (&[][..], "by name", "nccl: {10.7.0.2}, ras 0, rdma true"),
        (&[], "by rank 1", "nccl: {10.7.0.2}, ras 0, rdma true"),
        (&["--transport", "nccl"], "unasked", "nccl: {10.7.0.2}, ras 0, rdma true"),
        (&["--net-devices", "all"], "unasked", "nccl: {10.7.0.2}, ras 0, rdma true"),
        (&["--net-devices", "wire"], "unasked", "nccl: {10.7.0.2}, ras 0, rdma false"),
        (&["--net-devices", "lo"], "by name", "NCCL has only loopback in this process"),
    ] {
        assert_has(&run("between_hosts", flags, Some(how)), outcome);
    }
}

program! {
    async fn alone() {
        let rank = || GpuRank::spawn().gpus(1.0);
        let [one, two] = [rank().await.unwrap(), rank().await.unwrap()];
        println!("{}", summing([&one, &two], None).await.unwrap_err());
    }
}

#[test]
fn a_full_dev_shm_is_named_in_the_error() {
    let shrink = [
        "--map-root-user",
        "--mount",
        "sh",
        "-ec",
        "mount -t tmpfs -o size=8m none /dev/shm; exec \"$@\"",
        "sh",
    ];
    if !Command::new("unshare")
        .args(shrink)
        .arg("true")
        .output()
        .is_ok_and(|it| it.status.success())
    {
        return skip("no mount namespace can be made");
    }
    let (machine, doubles) = (Machine::new(), doubles());
    let plain = machine.command(&[]);
    let mut command = Command::new("unshare");
    command.args(shrink).args(program_line("nccl::alone")).env_clear();
    command.envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.env("LD_LIBRARY_PATH", doubles.path()).env_remove("CUDA_VISIBLE_DEVICES");
    let error = Process::start(&mut command).succeeds();
    assert_has(&error, "/dev/shm has only 8 MB free");
    assert_has(&error, "--shm-size");
}
