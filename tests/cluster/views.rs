//! What a driver leaves behind: a view that outlasts its `main`, or a forked child.

use std::sync::OnceLock;
use std::time::Duration;

use stayput::prelude::*;
use stayput::{TensorError, named};

use crate::harness::{Cluster, assert_has, hear};
use crate::proxy::Proxy;
use crate::support::{Child, Gate, PATIENCE, count_sockets, until_stats};

struct Weights(Tensor);

#[stayput::actor]
impl Weights {
    fn new() -> Result<Self, TensorError> {
        Tensor::full(&[100_000], 1u32).map(Self)
    }

    fn share(&self) -> Tensor {
        self.0.clone()
    }

    async fn overwrite(&mut self, timeout: Duration) -> Result<(), TensorError> {
        self.0.unique(timeout).await?;
        self.0.make_mut::<u32>().map(|words| words.fill(2))
    }
}

#[test]
#[ignore = "a program that other tests run"]
fn lingerer() {
    static VIEW: OnceLock<Tensor> = OnceLock::new();
    if std::env::var_os("STAYPUT_TEST_PROGRAM").is_none() {
        return;
    }
    stayput::__generated::run_test_as_main(concat!(module_path!(), "::lingerer"), async || {
        let weights = Weights::spawn().name("weights").detached().await.unwrap();
        VIEW.set(weights.share().await.unwrap()).unwrap();
    });
    println!("main has returned");
    std::io::stdin().lines().next();
    assert!(VIEW.get().unwrap().as_slice::<u32>().unwrap().iter().all(|&word| word == 1));
}

program! {
    async fn writer() {
        let weights: WeightsHandle = named("weights").await.unwrap().unwrap();
        until_stats(&weights, |s| s.holders.is_empty()).await;
        let error = weights.overwrite(Duration::ZERO).await.unwrap_err();
        assert_has(&error.to_string(), "driver (a view; it has left the cluster, and still runs)");
        println!("refused");
        hear().await;
        weights.overwrite(PATIENCE).await.unwrap();
    }
}

#[test]
fn a_view_that_outlasts_main_stays_as_it_is_until_its_process_ends() {
    let cluster = Cluster::start(&[]);
    let mut reader = cluster.run(&[], "views::lingerer");
    reader.line_with("main has returned");
    let mut writer = cluster.run(&[], "views::writer");
    writer.line_with("refused");
    reader.succeeds();
    writer.succeeds();
}

program! {
    async fn holder() {
        let weights = Weights::spawn().name("weights").detached().await.unwrap();
        let view = weights.share().await.unwrap();
        println!("it has a view");
        std::io::stdin().lines().next();
        assert!(view.as_slice::<u32>().unwrap().iter().all(|&word| word == 1));
        println!("it is as it was");
    }
}

#[test]
fn a_view_stays_as_it_is_when_its_driver_is_reset_and_given_up() {
    let mut cluster = Cluster::start(&["--detection-ms", "2000"]);
    let proxy = Proxy::to(cluster.head.joined()["address"].as_str().unwrap());
    let mut reader = cluster.run(&["--address", &proxy.address], "views::holder");
    reader.line_with("it has a view");
    proxy.shut(true);
    let mut writer = cluster.run(&[], "views::writer");
    writer.line_with("refused");
    reader.send("");
    reader.line_with("it is as it was");
    reader.wait();
    writer.succeeds();
}

program! {
    async fn forker() {
        let gate = Gate::new();
        let child = Child::fork(gate.path(), || true);
        gate.until_reached().await;
        assert_eq!(count_sockets(child.pid), 0);
        assert!(child.passes(&gate).await);
    }
}

#[test]
fn a_drivers_child_does_not_keep_its_connection_to_the_head_open() {
    Cluster::start(&[]).run(&[], "views::forker").succeeds();
}
