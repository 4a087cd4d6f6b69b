//! The agent's life: finding the library, its network, its peers, and its process's end.

use std::fs;

use rustix::process::Signal;
use stayput::{DeathCause, Error};

use super::end::{MIB, Peer, PeerHandle, counts, hand_over, pair, peer, read};
use super::has_nixl;
use crate::support::{
    Gate, eventually, freeze, promptly, signal, skip_on_this_machine, stats, until_all_threads,
    until_empty, until_gone, until_stats,
};

const LIBRARY: &str = "STAYPUT_NIXL_LIBRARY";
const NET_DEVICES: &str = "STAYPUT_NET_DEVICES";

async fn refusal(producer: &PeerHandle, consumer: &PeerHandle) -> String {
    let error = read(producer, consumer, &[100], 1).await.unwrap_err();
    assert!(matches!(error, Error::Transfer { .. }), "{error}");
    error.to_string()
}

#[stayput::test]
async fn a_missing_or_foreign_library_is_an_error_that_says_so() {
    let producer = peer().await.unwrap();
    for (library, reason) in [("/no/such/nixl.so", "No such file"), ("libc.so.6", "lacks nixl_")] {
        let error = refusal(&producer, &peer().env(LIBRARY, library).await.unwrap()).await;
        assert!(error.contains(LIBRARY) && error.contains(reason), "{error}");
    }
    if has_nixl() {
        let lacking = peer().env(LIBRARY, "/no/such/nixl.so").await.unwrap();
        let error = refusal(&lacking, &producer).await;
        assert!(error.contains(&format!("nixl: at the producer: {LIBRARY}")), "{error}");
    }
}

#[stayput::test]
async fn memory_that_cannot_be_mapped_is_read_if_it_is_asked_for_and_else_streamed() {
    if !has_nixl() {
        return;
    }
    // With one heap the consumer reserves no more address space as its threads start.
    let consumer = Peer::spawn().env("MALLOC_ARENA_MAX", "1").await.unwrap();
    consumer.cramp(peer().await.unwrap().make(vec![100], 1)).await.unwrap();
    for used in ["nixl", "stream"] {
        let plain = Peer::spawn().await.unwrap();
        let producer = if used == "nixl" { stayput::via(&plain, used) } else { plain };
        assert_eq!(promptly(consumer.is_sevens(producer.make_unmappable())).await, Ok(true));
        let (name, paths) = (stats(&producer).await.name, stats(&consumer).await.paths);
        assert_eq!(paths.iter().find(|path| path.producer == name).unwrap().transport, used);
    }
}

#[stayput::test]
async fn an_unknown_network_device_is_named() {
    let error = peer().env(NET_DEVICES, "lo,pigeon0").await.unwrap_err().to_string();
    assert!(error.contains(r#"net_devices names "pigeon0""#), "{error}");
}

#[stayput::test]
async fn a_busy_producer_is_read_over_tcp_on_a_chosen_device() {
    if !has_nixl() {
        return;
    }
    // With UCX's own setting alone it would have no device.
    let over_tcp = |end: stayput::Spawn<_>| {
        end.env("UCX_TLS", "tcp").env("UCX_NET_DEVICES", "pigeon0").env(NET_DEVICES, "lo,lo")
    };
    let ([producer, consumer], gate) = (pair(over_tcp).await, Gate::new());
    let object = producer.make(vec![20 * MIB, 5], 1);
    let _busy = producer.pass(gate.path());
    gate.until_reached().await;
    assert_eq!(promptly(consumer.is_exact(object, vec![20 * MIB, 5], 1)).await, Ok(true));
}

#[stayput::test]
async fn the_targets_of_a_dropped_read_are_kept_until_the_library_has_stopped() {
    if !has_nixl() {
        return;
    }
    // Over TCP a read waits for its producer's progress thread.
    let over_tcp = || peer().env("UCX_TLS", "tcp").env("STAYPUT_ARENA_IDLE_MS", "600000");
    let consumer = over_tcp().await.unwrap();
    let consumer_pid = stats(&consumer).await.pid;
    for then in [Signal::CONT, Signal::KILL] {
        let producer = over_tcp().await.unwrap();
        hand_over(&producer, &consumer, &[MIB], 1).await;
        until_stats(&consumer, |s| s.host_used_bytes == 0).await;
        until_empty(&producer).await;

        // The producer describes the object, and is frozen before the consumer hears of that.
        let (pid, gate) = (stats(&producer).await.pid, Gate::new());
        let _busy = producer.pass(gate.path());
        let object = producer.make(vec![MIB], 2);
        let dropped = consumer.drop_a_read(&object);
        until_stats(&producer, |s| s.fetches == 1).await;
        until_all_threads(consumer_pid, 'S').await;
        freeze(consumer_pid).await;
        gate.open();
        stayput::wait([object.clone()], 1, None).await;
        until_all_threads(pid, 'S').await;
        freeze(pid).await;
        signal(consumer_pid, Signal::CONT);

        promptly(dropped).await.unwrap();
        until_all_threads(consumer_pid, 'S').await;
        assert_eq!(stats(&consumer).await.host_used_bytes, MIB as u64);
        signal(pid, then);
        until_stats(&consumer, |s| s.host_used_bytes == 0).await;
    }
}

#[stayput::test]
async fn a_producer_that_replaces_a_dead_one_is_a_new_agent() {
    if !has_nixl() {
        return;
    }
    let consumer = peer().await.unwrap();
    for round in 1..=2 {
        let producer = peer().await.unwrap();
        hand_over(&producer, &consumer, &[4096], round).await;
        stayput::kill(&producer).await;
        eventually("it is dropped", async || counts(&consumer).await.disconnected == round).await;
        let counts = counts(&consumer).await;
        assert_eq!((counts.connected, counts.keys_loaded), (round, round));
    }
}

fn ignores_hang_ups(pid: u32) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:")).unwrap();
    u64::from_str_radix(mask.trim(), 16).unwrap() & 1 << (Signal::HUP.as_raw() - 1) != 0
}

#[stayput::test]
async fn a_process_with_an_agent_ends_as_any_other_does() {
    if !has_nixl() {
        return;
    }
    let [producer, consumer] = pair(|end| end).await;
    hand_over(&producer, &consumer, &[4096], 1).await;
    for exit in [consumer.exit(7), peer().await.unwrap().exit_during_start(7)] {
        let error = promptly(exit).await.unwrap_err();
        assert!(matches!(error, Error::Died { cause: DeathCause::Exited(7), .. }), "{error}");
    }
    let pid = stats(&producer).await.pid;
    // Under `nohup` every process ignores a hang-up, and the agent must not change that either.
    assert_eq!(ignores_hang_ups(pid), ignores_hang_ups(std::process::id()));
    if ignores_hang_ups(pid) {
        return skip_on_this_machine(
            "the hang-up is not sent, since this process was started to ignore them",
        );
    }
    signal(pid, Signal::HUP);
    until_gone(pid).await;
}
