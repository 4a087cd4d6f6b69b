//! Programs that share a cluster, and what becomes of them when a part of it goes.

use rustix::process::Signal;
use stayput::{DeathCause, Error, named};

use crate::harness::{Cluster, assert_has, hear, until};
use crate::support::is_running;

#[derive(Default)]
struct Counter(u64);

#[stayput::actor]
impl Counter {
    fn add(&mut self, amount: u64) -> u64 {
        println!("adding {amount}");
        self.0 += amount;
        self.0
    }

    fn pid(&self) -> u32 {
        std::process::id()
    }
}

/// The same actor as another program would declare it: with other paths, and other bodies.
mod client {
    pub struct Counter;

    #[stayput::actor]
    impl Counter {
        pub fn new() -> Self {
            Self
        }

        pub fn add(&mut self, _: std::primitive::u64) -> Result<u64, String> {
            Err("this runs nowhere".into())
        }

        pub fn pid(&self) -> u32 {
            0
        }
    }
}

mod outdated {
    #[derive(Default)]
    pub struct Counter;

    #[stayput::actor]
    impl Counter {
        pub fn add(&mut self, _: String) {}
    }
}

#[stayput::task]
fn node_of_task() -> Option<String> {
    stayput::cluster::this_node()
}

program! {
    async fn owner() {
        let kept = Counter::spawn().name("kept").detached().on_node("other").await.unwrap();
        let passing = Counter::spawn().name("passing").on_node("other").await.unwrap();
        assert_eq!(kept.add(5).await, Ok(5));
        assert_eq!(node_of_task::call_with(node_of_task::needs().on_node("other")).await, Ok(Some("other".into())));
        println!("passing is {}", passing.pid().await.unwrap());
        hear().await;
    }
}

program! {
    async fn visitor() {
        let kept: client::CounterHandle = named("kept").await.unwrap().unwrap();
        let passing: client::CounterHandle = named("passing").await.unwrap().unwrap();
        println!("sum is {}", kept.add(2).await.unwrap());
        let outdated: outdated::CounterHandle = named("kept").await.unwrap().unwrap();
        println!("refused: {}", outdated.add("two").await.unwrap_err());
        hear().await;
        println!("passing: {}", passing.pid().await.unwrap_err());
        println!("later sum is {}", kept.add(3).await.unwrap());
        let _own = Counter::spawn().on_node("other").await.unwrap();
    }
}

#[test]
fn jobs_share_named_actors_and_only_detached_ones_outlive_a_killed_driver() {
    let mut cluster = Cluster::start(&[]);
    cluster.add_node(&["--node-name", "other"]);
    let mut owner = cluster.run(&[], "jobs::owner");
    let passing: u32 = owner.value_of("passing is").parse().unwrap();
    let mut visitor = cluster.run(&[], "jobs::visitor");
    assert_eq!(visitor.value_of("sum is"), "7");
    assert_has(
        &visitor.line_with("refused"),
        "a `u64` in `amount` cannot travel between actors: invalid type: a string",
    );
    assert_eq!(owner.line_with("adding 2"), "(Counter#0) adding 2");

    owner.signal(Signal::KILL);
    until("its actor is gone", || (!is_running(passing)).then_some(()));
    visitor.send("go on");
    let output = visitor.succeeds();
    assert_has(&output, "passing: Counter#1 is gone");
    assert_has(&output, "later sum is 10");
    assert_eq!(cluster.head.stderr().matches("received program").count(), 1);
    assert_eq!(cluster.nodes[0].stderr().matches("fetched program").count(), 1);
}

program! {
    async fn survivor() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("libc.so.6"), "no library").unwrap();
        let broken = Counter::spawn().on_node("killed").env("LD_LIBRARY_PATH", folder.path().to_str().unwrap());
        println!("broken: {}", broken.await.unwrap_err());

        let mut counters = Vec::new();
        for node in ["killed", "frozen", "head"] {
            let counter = Counter::spawn().on_node(node).await.unwrap();
            println!("pid on {node} is {}", counter.pid().await.unwrap());
            counters.push((node, counter));
        }
        for (node, counter) in &counters[..2] {
            hear().await;
            let error = counter.add(1).await.unwrap_err();
            assert!(matches!(&error, Error::Died { cause: DeathCause::NodeLost(lost), .. } if lost == node), "{error}");
            println!("lost {node}");
        }
        assert_eq!(counters[2].1.add(1).await, Ok(1));
        println!("the rest goes on");
        hear().await;
        assert_eq!(Counter::spawn().await.unwrap_err(), Error::Shutdown);
    }
}

#[test]
fn a_binary_that_cannot_run_a_lost_node_and_a_lost_head_are_errors() {
    let mut cluster = Cluster::start(&["--detection-ms", "2000", "--head-timeout-ms", "1"]);
    ["killed", "frozen"]
        .into_iter()
        .for_each(|name| drop(cluster.add_node(&["--node-name", name])));
    let mut driver = cluster.run(&[], "jobs::survivor");
    let broken = driver.line_with("broken:");
    assert_has(&broken, "does not run on node killed");
    assert_has(&broken, "error while loading shared libraries");
    let [killed, frozen, last] = ["killed", "frozen", "head"]
        .map(|node| driver.value_of(&format!("pid on {node} is")).parse().unwrap());

    cluster.nodes[0].signal(Signal::KILL);
    until("its worker is gone", || (!is_running(killed)).then_some(()));
    driver.send("call");
    driver.line_with("lost killed");

    cluster.nodes[1].signal(Signal::STOP);
    crate::support::signal(frozen, Signal::STOP);
    cluster.head.line_with("\"frozen\" has left");
    driver.send("call");
    driver.line_with("the rest goes on");
    cluster.nodes[1].signal(Signal::CONT);
    until("the node has killed what it had, and is back", || {
        (!is_running(frozen) && cluster.list(&["nodes"]).len() == 2).then_some(())
    });

    cluster.head.signal(Signal::KILL);
    driver.line_with("lost the head");
    until("no worker is left", || (!is_running(last)).then_some(()));
    driver.succeeds();
}
