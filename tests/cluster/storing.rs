//! What keeps the head's store: through a signal, a stop and a full disk.

use std::fs;

use rustix::process::Signal;
use stayput::{Error, named};

use crate::harness::{Cluster, Machine, Process, assert_has, column, hear, until};
use crate::support::after_mounts;
use crate::tally::{Tally, TallyHandle};

program! {
    async fn founder() {
        let kept = Tally::spawn().name("kept").detached().max_restarts(1).on_node("a").await.unwrap();
        kept.add(5);
        kept.save().await.unwrap();
        kept.add(1).await.unwrap();
        let near = Tally::spawn().name("near").detached().max_restarts(1).on_node("head").await.unwrap();
        near.add(7);
        near.save().await.unwrap();
    }
}

program! {
    async fn reader() {
        match named::<TallyHandle>("kept").await.unwrap() {
            Some(kept) => {
                let near = named::<TallyHandle>("near").await.unwrap().unwrap();
                assert_eq!(near.add(0).await, Ok(7));
                println!("it has {}", kept.add(0).await.unwrap());
            }
            None => println!("it has nothing"),
        }
    }
}

fn founded() -> Cluster {
    let mut cluster = Cluster::start_at_a_fixed_address(&[]);
    cluster.add_node(&["--node-name", "a"]);
    cluster.run(&[], "storing::founder").succeeds();
    cluster
}

fn read(machine: &Machine) -> String {
    machine.run(&[], "storing::reader").value_of("it has")
}

#[test]
fn after_a_signal_the_head_resumes_and_its_cluster_has_run_on() {
    let mut cluster = founded();
    for signal in [Signal::TERM, Signal::INT] {
        cluster.head.signal(signal);
        cluster.head.succeeds();
        assert_has(&cluster.head.stderr(), "picks up its store");
        cluster.restart_head();
        assert_eq!(read(&cluster), "6");
    }
}

#[test]
fn a_stop_discards_a_checkpoint_only_when_told_and_one_that_keeps_uses_up_no_restart() {
    let mut cluster = founded();
    let refusal = cluster.error(&["stop"]);
    ["Tally#0 of job 1", "--keep", "--forget"]
        .into_iter()
        .for_each(|part| assert_has(&refusal, part));
    assert_eq!(read(&cluster), "6");
    for how in ["--keep", "--keep", "--local", "--local"] {
        assert_has(&cluster.ok(&["stop", how]), "picks up its store");
        cluster.head.succeeds();
        cluster.nodes.pop().unwrap().succeeds();
        cluster.restart_head();
        assert_eq!(cluster.add_node(&["--node-name", "a"]), "a");
        assert_eq!(read(&cluster), "5");
        assert_eq!(column(&cluster.list(&["nodes"]), "state"), ["ready"; 2]);
    }
    for _ in 0..2 {
        cluster.ok(&["stop", "--node", "a"]);
        assert_eq!(cluster.add_node(&["--node-name", "a"]), "a");
        assert_eq!(read(&cluster), "5");
    }
    cluster.ok(&["stop", "--local", "--forget"]);
    assert!(!cluster.store().exists());
    cluster.restart_head();
    assert_eq!(read(&cluster), "nothing");
}

#[derive(Default)]
struct Hoarder;

#[stayput::actor]
impl Hoarder {
    fn save(&self, len: usize) -> stayput::Result<()> {
        stayput::checkpoint(&"x".repeat(len))
    }

    fn restored(&self) -> stayput::Result<usize> {
        Ok(stayput::restored::<String>()?.map_or(0, |text| text.len()))
    }
}

program! {
    async fn hoarding() {
        let hoarder = Hoarder::spawn().max_restarts(1).on_node("a").await.unwrap();
        hoarder.save(1).await.unwrap();
        println!("saved");
        hear().await;

        let is_full = |error: Error| assert_has(&error.to_string(), "cannot write its store");
        is_full(hoarder.save(1 << 20).await.unwrap_err());
        is_full(hoarder.save(2 << 20).await.unwrap_err());
        is_full(Tally::spawn().await.unwrap_err());
        is_full(Tally::spawn().max_restarts(1).name("new").await.unwrap_err());
        assert_eq!(hoarder.restored().await, Ok(0));
        println!("refused");
        hear().await;

        crate::support::eventually("it has heard", async || Tally::spawn().name("new").on_node("a").await.is_ok()).await;
        println!("recovered");
        hear().await;
        stayput::chaos::Process::of(&hoarder).crash().await.unwrap();
        assert_eq!(hoarder.restored().await, Ok(2 << 20));
    }
}

#[test]
fn with_a_full_disk_the_head_refuses_what_it_cannot_store_and_then_recovers() {
    let mut cluster = Cluster::start_at_a_fixed_address(&[]);
    cluster.ok(&["stop"]);
    let stores = cluster.store().parent().unwrap().to_owned();
    let mount = format!("mount -t tmpfs -o size=32m none {stores:?}");
    let Some(mut command) = after_mounts(&mount, &cluster.head_command()) else { return };
    cluster.head = Process::start(&mut command);
    cluster.head.joined();
    let inside =
        |path: &std::path::Path| format!("/proc/{}/root{}", cluster.head.pid(), path.display());
    let (filler, store) = (inside(&stores.join("filler")), inside(&cluster.store()));
    cluster.add_node(&["--node-name", "a"]);
    let mut driver = cluster.run(&[], "storing::hoarding");
    driver.line_with("saved");

    fs::write(&filler, vec![1; 32 << 20]).unwrap_err();
    driver.send("go on");
    driver.line_with("refused");
    assert_has(&cluster.ok(&["status"]), "No space left on device");
    for refused in [&["drain", "a"][..], &["kill", "Hoarder#0"], &["stop", "--keep"]] {
        assert_has(&cluster.error(refused), "make room there");
    }
    assert_has(&cluster.run(&[], "storing::reader").line_with("cannot start"), "make room there");

    fs::remove_file(filler).unwrap();
    driver.send("go on");
    driver.line_with("recovered");
    assert!(cluster.json(&["status"])["store_error"].is_null());
    until("the refused spawns have left nothing", || {
        (column(&cluster.list(&["actors"]), "name") == ["Hoarder#0"]).then_some(())
    });

    // The mount goes with the head, so the next one starts from a copy of what was on it.
    cluster.head.signal(Signal::STOP);
    fs::create_dir(cluster.store()).unwrap();
    for file in ["latest", "records.redb"] {
        fs::copy(format!("{store}/{file}"), cluster.store().join(file)).unwrap();
    }
    cluster.kill_head();
    cluster.restart_head();
    driver.succeeds();
}
