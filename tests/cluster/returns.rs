//! A node that comes back has its name, and its drain.

use rustix::process::Signal;

use crate::harness::{Cluster, assert_has, column, hear, row, until};
use crate::support::eventually;
use crate::tally::Tally;

program! {
    async fn pinner() {
        let pinned = Tally::spawn().max_restarts(1).on_node("b").await.unwrap();
        pinned.add(5);
        pinned.save().await.unwrap();
        println!("saved");
        hear().await;
        eventually("it is back", async || pinned.place().await == Ok(("b".into(), 1))).await;
        assert_eq!(pinned.add(0).await, Ok(5));
    }
}

#[test]
fn a_node_waits_for_the_name_that_its_ghost_has() {
    let mut cluster = Cluster::start(&["--detection-ms", "2000"]);
    cluster.add_node(&["--node-name", "b"]);
    let mut driver = cluster.run(&[], "returns::pinner");
    driver.line_with("saved");
    // Like a machine with no power, it closes nothing and answers nothing.
    cluster.nodes[0].signal(Signal::STOP);
    assert_eq!(cluster.add_node(&["--node-name", "b"]), "b");
    assert_eq!(cluster.add_node(&["--node-name", "b"]), "b-2");
    driver.succeeds();
}

#[test]
fn a_node_that_lost_its_power_with_the_head_has_its_name_at_once() {
    let mut cluster = Cluster::start_at_a_fixed_address(&["--detection-ms", "3600000"]);
    cluster.add_node(&["--node-name", "b"]);
    let mut driver = cluster.run(&[], "returns::pinner");
    driver.line_with("saved");
    cluster.kill_head();
    cluster.nodes.clear();
    cluster.restart_head();
    assert_eq!(cluster.add_node(&["--node-name", "b"]), "b");
    driver.succeeds();
}

program! {
    async fn settler() {
        println!("has room: {}", Tally::spawn().on_node("head").await.is_ok());
    }
}

#[test]
fn a_drain_lasts_until_it_is_taken_back_or_its_node_is_stopped() {
    let mut cluster = Cluster::start_at_a_fixed_address(&[]);
    let state =
        |cluster: &Cluster, node| row(&cluster.list(&["nodes"]), "name", node)["state"].clone();
    cluster.add_node(&["--node-name", "b"]);
    cluster.ok(&["drain", "head"]);
    cluster.ok(&["drain", "b"]);
    cluster.nodes.clear();
    until("it has left", || (column(&cluster.list(&["nodes"]), "name") == ["head"]).then_some(()));
    cluster.kill_head();
    cluster.restart_head();
    assert_has(&cluster.ok(&["status"]), "drained when they return: b");
    cluster.add_node(&["--node-name", "b"]);
    assert_eq!(["head", "b"].map(|node| state(&cluster, node)), ["draining"; 2]);
    assert_eq!(cluster.run(&[], "returns::settler").value_of("has room:"), "false");

    cluster.ok(&["drain", "--undo", "head"]);
    assert_eq!(cluster.run(&[], "returns::settler").value_of("has room:"), "true");
    cluster.ok(&["stop", "--node", "b"]);
    cluster.add_node(&["--node-name", "b"]);
    assert_eq!(["head", "b"].map(|node| state(&cluster, node)), ["ready"; 2]);
}
