//! What a process opens to others by having NIXL, as the kernel lists it.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::end::{MIB, Peer, PeerHandle, hand_over, pair};
use super::has_nixl;
use crate::support::{nixl_status, promptly, skip, skip_on_this_machine, stats, until_all_threads};

/// The addresses, in the kernel's notation, on which a process listens for TCP.
fn listeners(pid: u32) -> Vec<String> {
    let files = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let files: HashSet<_> = files.filter_map(|file| fs::read_link(file.path()).ok()).collect();
    let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/{pid}/net/{name}")));
    let listener = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let is_its = files.contains(Path::new(&format!("socket:[{}]", fields[9])));
        (is_its && fields[3] == "0A").then(|| fields[1].split(':').next().unwrap().to_owned())
    };
    tables.iter().flatten().flat_map(|table| table.lines()).filter_map(listener).collect()
}

/// The modes of the System V segments that a process has made, and of its files in `/dev/shm`.
fn segment_modes(pid: u32) -> Vec<u32> {
    let table = fs::read_to_string("/proc/sysvipc/shm").unwrap_or_default();
    let rows = table.lines().map(|row| Vec::from_iter(row.split_whitespace()));
    let made = rows.filter(|row| row[4] == pid.to_string());
    let files = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().map(|file| file.path());
    let shared =
        files.filter(|file| fs::read_link(file).is_ok_and(|to| to.starts_with("/dev/shm")));
    let modes = shared.filter_map(|file| Some(file.metadata().ok()?.mode()));
    modes.chain(made.map(|row| u32::from_str_radix(row[2], 8).unwrap())).collect()
}

fn has_library(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().contains("libnixl_capi")
}

async fn pids(ends: &[PeerHandle; 2]) -> [u32; 2] {
    [stats(&ends[0]).await.pid, stats(&ends[1]).await.pid]
}

/// Two that share no memory, as on two hosts, with these devices named.
async fn apart(net_devices: &str) -> [PeerHandle; 2] {
    let end = |domain| {
        Peer::spawn().env("STAYPUT_MEMORY_DOMAIN", domain).env("STAYPUT_NET_DEVICES", net_devices)
    };
    [end("a").await.unwrap(), end("b").await.unwrap()]
}

#[stayput::test]
async fn within_a_host_an_agent_has_no_listener_and_private_segments_and_sleeps_when_idle() {
    if !has_nixl() {
        return;
    }
    if std::env::var_os("UCX_TLS").is_some() {
        return skip("UCX_TLS is set");
    }
    let ends = pair(|end| end).await;
    let pids = pids(&ends).await;
    assert_eq!(pids.map(has_library), [false; 2]);
    hand_over(&ends[0], &ends[1], &[MIB], 1).await;
    for pid in pids {
        assert!(has_library(pid));
        assert_eq!(listeners(pid), [""; 0]);
        let modes = segment_modes(pid);
        assert!(!modes.is_empty() && modes.iter().all(|mode| mode & 0o077 == 0), "{modes:?}");
        // A thread that spins is never asleep, even while it is preempted.
        until_all_threads(pid, 'S').await;
    }
}

#[stayput::test]
async fn with_no_rdma_it_is_not_started_unasked_even_on_a_named_network() {
    for net_devices in ["", "lo"] {
        if net_devices.is_empty() && nixl_status().is_ok_and(|it| !it.rdma_ports.is_empty()) {
            skip_on_this_machine("this machine has RDMA, so it is checked only with `lo` named");
            continue;
        }
        let ends = apart(net_devices).await;
        hand_over(&ends[0], &ends[1], &[MIB], 1).await;
        let path = stats(&ends[1]).await.paths.remove(0);
        assert_eq!(path.transport, "stream");
        assert!(path.reason.contains("nixl: it has no RDMA port"), "{path:?}");
        for pid in pids(&ends).await {
            // The one listener is the stream's.
            assert!(!has_library(pid) && listeners(pid).len() <= 1, "{:?}", listeners(pid));
        }
    }
}

#[stayput::test]
async fn tcp_is_opened_by_a_fetch_that_names_it_and_serves_no_other_fetch() {
    if !has_nixl() {
        return;
    }
    let ends @ [producer, consumer] = &apart("lo").await;
    assert_eq!(promptly(stayput::has_transport(producer, "nixl")).await, Ok(true));
    let pid = pids(ends).await[0];
    assert_eq!(listeners(pid), [""; 0]);

    let asked = stayput::via(producer, "nixl");
    hand_over(&asked, consumer, &[MIB], 1).await;
    assert_eq!(listeners(pid), ["0100007F"]);
    hand_over(producer, consumer, &[2 * MIB], 2).await;
    let moved = stats(consumer).await.moved;
    let bytes = ["nixl", "stream"].map(|name| moved[name].received_bytes as usize);
    assert_eq!(bytes, [MIB, 2 * MIB]);
}
