//! What is said of an actor's end is what has happened.

use std::time::Duration;

use rustix::process::Signal;
use stayput::{DeathCause, Error, chaos};

use crate::harness::{Cluster, assert_has, column, hear, row, until};
use crate::support::eventually;
use crate::tally::Tally;

struct Stillborn;

#[stayput::actor]
impl Stillborn {
    fn new(panics: bool) -> Result<Self, String> {
        assert!(!panics, "no weights");
        Err("no weights".into())
    }
}

#[stayput::task]
fn doomed() {
    panic!("no weights");
}

program! {
    async fn mourner() {
        for (panics, restarts) in [(false, 0), (true, 0), (false, 1), (true, 1)] {
            Stillborn::spawn(panics).max_restarts(restarts).await.unwrap_err();
        }
        doomed::call().await.unwrap_err();
        let movable = Tally::spawn().max_restarts(1).label("side", "far").await.unwrap();
        println!("placed");
        hear().await;
        let mut actors = Vec::new();
        for node in ["signalled", "stopped"] {
            actors.push((node, Tally::spawn().on_node(node).await.unwrap()));
        }
        println!("spawned");
        for (node, actor) in actors {
            let death = stayput::watch(&actor).await;
            assert!(matches!(&death, Error::Died { cause: DeathCause::NodeLost(lost), .. } if lost == node), "{death}");
        }
        println!("mourned");
        // It was not started again on the node that was ending.
        eventually("it has moved", async || movable.place().await == Ok(("spare".into(), 1))).await;
        std::mem::forget(Tally::spawn().on_node("spare").await.unwrap());
    }
}

#[test]
fn a_failed_constructor_a_stopped_node_and_the_end_of_a_job_are_no_kill() {
    let mut cluster = Cluster::start(&[]);
    cluster.add_node(&["--node-name", "signalled", "--labels", "side=far"]);
    cluster.add_node(&["--node-name", "stopped"]);
    let mut driver = cluster.run(&[], "causes::mourner");
    driver.line_with("placed");
    driver.send("go on");
    driver.line_with("spawned");
    cluster.nodes[0].signal(Signal::TERM);
    cluster.ok(&["stop", "--node", "stopped"]);
    driver.line_with("mourned");
    cluster.add_node(&["--node-name", "spare", "--labels", "side=far"]);
    driver.succeeds();
    let actors = cluster.list(&["actors", "--all"]);
    let stillborn =
        actors.iter().filter(|it| it["name"].as_str().unwrap().starts_with("Stillborn"));
    assert_eq!(
        stillborn.inspect(|it| assert_has(&it["reason"].to_string(), "no weights")).count(),
        5
    );
    assert_has(&column(&actors, "reason").concat(), "its job has ended");
    assert!(!column(&actors, "reason").concat().contains("on request"), "{actors:#?}");
}

#[derive(Default)]
struct Phoenix;

#[stayput::actor]
impl Phoenix {
    fn speak(&self) {
        println!("life {}", stayput::incarnation());
    }
}

program! {
    async fn breeder() {
        let spawn = |name| Phoenix::spawn().name(name).detached().max_restarts(9).restart_backoff(Duration::from_secs(3600));
        spawn("serving").await.unwrap().speak().await.unwrap();
        let resting = spawn("resting").await.unwrap();
        for _ in 0..2 {
            eventually("it serves", async || resting.speak().await.is_ok()).await;
            chaos::Process::of(&resting).crash().await.unwrap();
        }
    }
}

#[test]
fn the_commands_know_a_restartable_actor_by_its_name_and_kill_it_for_good() {
    let cluster = Cluster::start(&[]);
    cluster.run(&[], "causes::breeder").succeeds();
    let actors = until("one backs off", || {
        Some(cluster.list(&["actors"])).filter(|all| column(all, "state") == ["running", "waiting"])
    });
    assert_eq!(column(&actors, "registered_name"), ["serving", "resting"]);
    assert_has(&row(&actors, "name", "Phoenix#1")["reason"].to_string(), "backs off");
    assert_has(&cluster.ok(&["status"]), "backs off");
    assert_eq!(cluster.ok(&["logs", "serving"]), "life 0\n");
    assert_eq!(cluster.ok(&["logs", "resting"]), "life 1\n");

    assert_has(&cluster.ok(&["kill", "serving"]), "Killed Phoenix#0");
    assert_eq!(column(&cluster.list(&["actors"]), "name"), ["Phoenix#1"]);
    assert_eq!(column(&cluster.list(&["jobs"]), "state"), ["detached"]);
    // A process that it has left stands for it too.
    let all = cluster.list(&["actors", "--all"]);
    let former = all.iter().find(|it| it["name"] == "Phoenix#1" && it["state"] == "dead").unwrap();
    assert_has(&cluster.ok(&["kill", former["id"].as_str().unwrap()]), "Killed Phoenix#1");
    assert!(cluster.list(&["actors"]).is_empty() && cluster.list(&["jobs"]).is_empty());
    assert_has(&cluster.ok(&["kill", "Phoenix#1"]), "has already ended");
}
