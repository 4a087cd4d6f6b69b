//! A head that is killed, and started again from its store.

use std::fs;

use futures::future::join_all;
use rustix::process::Signal;
use stayput::{DeathCause, Error, named};

use crate::harness::{Cluster, assert_has, column, hear, row, until};
use crate::support::{eventually, is_running, signal};
use crate::tally::{Tally, TallyHandle};

program! {
    async fn outlasting() {
        let kept = Tally::spawn().name("kept").detached().max_restarts(5).cpus(1.0).on_node("a").await.unwrap();
        let plain = Tally::spawn().on_node("b").await.unwrap();
        let doomed = Tally::spawn().on_node("b").await.unwrap();
        let beside = Tally::spawn().max_restarts(5).on_node("head").await.unwrap();
        kept.add(5);
        kept.save().await.unwrap();
        println!("doomed is {}", doomed.pid().await.unwrap());
        hear().await;

        assert_eq!(plain.count(kept.ones()).await, Ok(100_000));
        assert_eq!(kept.add(1).await, Ok(6));
        let late = tokio::spawn(async { Tally::spawn().on_node("b").await });
        println!("went on");
        hear().await;

        assert_eq!(late.await.unwrap().unwrap().add(1).await, Ok(1));
        let death = stayput::watch(&doomed).await;
        assert!(matches!(death, Error::Died { cause: DeathCause::Signal(9), .. }), "{death}");
        eventually("the one that died with the head is back", async || {
            beside.place().await == Ok(("head".into(), 1))
        }).await;
        assert_eq!(kept.place().await, Ok(("a".into(), 0)));
        println!("plain is {}", plain.pid().await.unwrap());
    }
}

program! {
    async fn heir() {
        let kept: TallyHandle = named("kept").await.unwrap().unwrap();
        assert_eq!(kept.add(0).await, Ok(6));
        stayput::chaos::Process::of(&kept).crash().await.unwrap();
        assert_eq!(kept.add(0).await, Ok(5));
    }
}

#[test]
fn calls_go_on_without_the_head_and_it_picks_up_names_placement_and_detached_actors() {
    let mut cluster = Cluster::start_at_a_fixed_address(&["--detection-ms", "2000"]);
    for name in ["a", "b"] {
        cluster.add_node(&["--node-name", name, "--cpus", "2"]);
    }
    let mut driver = cluster.run(&[], "head::outlasting");
    let doomed = driver.value_of("doomed is").parse().unwrap();
    cluster.kill_head();
    signal(doomed, Signal::KILL);
    driver.send("go on");
    driver.line_with("went on");
    driver.line_with("the head is away");

    cluster.restart_head();
    driver.send("go on");
    let plain = driver.value_of("plain is").parse().unwrap();
    driver.succeeds();
    assert!(!is_running(plain));

    cluster.kill_head();
    cluster.restart_head();
    let nodes = cluster.list(&["nodes"]);
    assert_eq!(column(&nodes, "name"), ["a", "b", "head"]);
    assert_eq!(row(&nodes, "name", "a")["resources"]["cpu"]["used"], 1.0);
    cluster.run(&[], "head::heir").succeeds();

    assert!(cluster.store().exists());
    cluster.ok(&["stop", "--forget"]);
    cluster.nodes.iter_mut().for_each(|node| drop(node.succeeds()));
    assert!(!cluster.store().exists());
}

program! {
    async fn spawner() {
        let mut actors = Vec::new();
        while let Ok(round) = hear().await.parse::<u32>() {
            let spawns = (0..3).map(|restarts| async move {
                let spawn = Tally::spawn().name(format!("{round}-{restarts}")).max_restarts(restarts);
                let actor = spawn.on_node("a").await.unwrap();
                println!("one of round {round} is up");
                actor
            });
            println!("round {round} begins");
            actors.extend(join_all(spawns).await);
            let mut pids = futures::future::try_join_all(actors.iter().map(|it| it.pid().into_future())).await.unwrap();
            pids.sort();
            println!("after round {round}: {pids:?}");
        }
    }
}

#[test]
fn a_head_killed_during_a_spawn_leaves_one_actor_and_no_orphan() {
    let mut cluster = Cluster::start_at_a_fixed_address(&[]);
    cluster.add_node(&["--node-name", "a"]);
    let (mut driver, node) = (cluster.run(&[], "head::spawner"), cluster.nodes[0].pid());
    let workers = || {
        let children = fs::read_to_string(format!("/proc/{node}/task/{node}/children")).unwrap();
        let mut pids: Vec<u32> =
            children.split_whitespace().map(|pid| pid.parse().unwrap()).collect();
        pids.sort();
        pids
    };
    // While the binary is on its way, while a worker starts, and when one of three is up.
    for round in 0..3 {
        driver.send(&round.to_string());
        match round {
            0 => drop(driver.line_with("round 0 begins")),
            1 => until("a worker starts", || (workers().len() > 3).then_some(())),
            _ => drop(driver.line_with("one of round 2 is up")),
        }
        cluster.kill_head();
        cluster.restart_head();
        assert_eq!(driver.value_of(&format!("after round {round}:")), format!("{:?}", workers()));
        assert_eq!(workers().len(), 3 * (round + 1));
    }
    driver.succeeds();
    assert_eq!(workers(), [0; 0]);
}

/// Its constructor waits for the file `go`.
struct Gated;

#[stayput::actor]
impl Gated {
    fn new() -> Self {
        println!("constructing");
        let go = std::path::Path::new(&std::env::var("HOME").unwrap()).join("go");
        until("it may go on", || go.exists().then_some(Self))
    }
}

program! {
    async fn hasty() {
        Gated::spawn().name("gated").detached().on_node("a").await.unwrap();
    }
}

program! {
    async fn seeker() {
        assert!(named::<GatedHandle>("gated").await.unwrap().is_some());
    }
}

#[test]
fn a_detached_spawn_returns_only_once_the_head_has_its_name() {
    let mut cluster = Cluster::start_at_a_fixed_address(&["--detection-ms", "2000"]);
    cluster.add_node(&["--node-name", "a"]);
    let mut driver = cluster.run(&[], "head::hasty");
    driver.line_with("constructing");
    cluster.kill_head();
    fs::write(cluster.path("go"), "").unwrap();
    driver.line_with("the head is away");
    cluster.restart_head();
    driver.succeeds();
    cluster.run(&[], "head::seeker").succeeds();
}

program! {
    async fn bystander() {
        let actor = Tally::spawn().on_node("a").await.unwrap();
        println!("its pid is {}", actor.pid().await.unwrap());
        hear().await;
        assert_eq!(Tally::spawn().await.unwrap_err(), Error::Shutdown);
    }
}

#[test]
fn a_damaged_store_is_named_and_kept_and_a_head_without_it_leaves_no_orphan() {
    let mut cluster = Cluster::start_at_a_fixed_address(&[]);
    cluster.add_node(&["--node-name", "a"]);
    let mut driver = cluster.run(&[], "head::bystander");
    let pid = driver.value_of("its pid is").parse().unwrap();
    cluster.kill_head();

    let file = cluster.store().join("records.redb");
    let whole = fs::read(&file).unwrap();
    let mut altered = whole.clone();
    for at in (0..whole.len()).filter(|&at| whole[at..].starts_with(b"Tally#0")) {
        altered[at] = b'S';
    }
    for damaged in [&whole[..whole.len() / 2], &[], &altered] {
        fs::write(&file, damaged).unwrap();
        let error = cluster.spawn_head().fails();
        assert_has(&error, &format!("{:?} is cut short or damaged", cluster.store()));
        assert_has(&error, "move that folder away");
        assert!(!error.contains("panicked") && fs::read(&file).unwrap() == damaged, "{error}");
    }
    assert!(is_running(pid));

    fs::rename(cluster.store(), cluster.path("damaged")).unwrap();
    cluster.restart_head();
    assert_has(&driver.line_with("lost the head"), "without the store that it had");
    until("the node has killed what it had, and is back", || {
        (!is_running(pid) && cluster.list(&["nodes"]).len() == 2).then_some(())
    });
    driver.succeeds();
}

#[test]
fn nobody_waits_for_a_head_that_was_stopped_or_has_ended_with_no_store() {
    for store in ["true", "false"] {
        let mut cluster = Cluster::start(&["--store", store]);
        cluster.add_node(&["--node-name", "a"]);
        let mut driver = cluster.run(&[], "head::bystander");
        driver.line_with("its pid is");
        match store {
            "true" => drop(cluster.ok(&["stop"])),
            _ => cluster.head.signal(Signal::TERM),
        }
        assert_has(&driver.line_with("lost the head"), "it has stopped");
        driver.succeeds();
    }
}
