//! Resources, nodes and placement groups, on local nodes.

use futures::future::{poll_immediate, try_join_all};
use stayput::cluster::{self, LocalNode};
use stayput::{Error, Needs, Packing, PlacementGroup, Spawn};

use crate::cast::{Log, LogHandle, Relay, add_nodes, used};
use crate::support::{eventually, promptly, stats};

async fn node_of(spawn: Spawn<LogHandle>) -> (String, LogHandle) {
    let log = promptly(spawn).await.unwrap();
    (stats(&log).await.node.unwrap(), log)
}

fn slots(amount: f64) -> Needs {
    Needs::new().resource("slot", amount)
}

#[stayput::test]
async fn an_actor_goes_where_its_options_say() {
    add_nodes(2);
    assert_eq!(cluster::this_node().unwrap(), "local");
    let (node, on_b) = node_of(Log::spawn().on_node("b")).await;
    assert_eq!(node, "b");
    assert_eq!(used("cpu").await, 0.0);
    assert_eq!(node_of(Log::spawn().label("rack", "a")).await.0, "a");
    assert_eq!(node_of(Log::spawn().near(&on_b.ones(10))).await.0, "b");
    assert_eq!(node_of(Log::spawn().resource("slot", 1.0).away_from(&on_b)).await.0, "a");
    let spread = futures::future::join_all((0..3).map(|_| node_of(Log::spawn().spread()))).await;
    let mut nodes: Vec<_> = spread.iter().map(|(node, _)| node).collect();
    nodes.sort();
    assert_eq!(nodes, ["a", "b", "local"]);
}

#[stayput::test]
async fn nodes_share_no_memory_and_an_actor_can_place_others() {
    add_nodes(1);
    let (producer, consumer) =
        (Log::spawn().on_node("local").await.unwrap(), Log::spawn().on_node("a").await.unwrap());
    assert_eq!(consumer.push_len(producer.ones(1000)).await, Ok(1000));
    let path = stats(&consumer).await.paths.remove(0);
    assert!(path.transport != "shm" && path.reason.contains("memory domain"), "{path:?}");
    assert!(Relay::spawn().on_node("a").await.unwrap().start().await.is_ok());
}

#[stayput::test]
async fn a_request_that_no_node_can_meet_says_so_at_once_with_what_exists() {
    add_nodes(1);
    let impossible = [
        (Log::spawn().resource("slot", 3.0), ["3 slot", "2 slot"]),
        (Log::spawn().memory_bytes(1 << 50), ["1024 TiB memory", "memory"]),
        (Log::spawn().label("rack", "z"), ["rack=z", "rack"]),
        (Log::spawn().on_node("z"), ["z", "local"]),
        (Log::spawn().cpus(-1.0), ["-1", "cpu"]),
        (Log::spawn().cpus(f64::NAN), ["NaN", "cpu"]),
        (Log::spawn().gpus(1.5), ["1.5", "whole"]),
    ];
    for (spawn, texts) in impossible {
        let error = promptly(spawn).await.unwrap_err();
        let is_named = texts.iter().all(|text| error.to_string().contains(text));
        assert!(matches!(error, Error::Spawn { .. }) && is_named, "{error}");
    }
    let error = promptly(PlacementGroup::reserve(vec![slots(1.0); 2], Packing::StrictSpread))
        .await
        .unwrap_err();
    assert!(matches!(error, Error::Refused { .. }), "{error}");
    assert!(PlacementGroup::reserve([], Packing::Pack).await.is_err());
    assert!(PlacementGroup::reserve([Needs::new().spread()], Packing::Pack).await.is_err());
    assert!(LocalNode::new("bad").cpus(-2.0).start().is_err());
}

#[stayput::test]
async fn an_actor_waits_for_resources_and_a_dropped_wait_takes_none() {
    add_nodes(1);
    let first = Log::spawn().resource("slot", 2.0).await.unwrap();
    let mut dropped = Log::spawn().resource("slot", 2.0).into_future();
    let mut second = Log::spawn().resource("slot", 1.0).into_future();
    assert!(
        poll_immediate(&mut dropped).await.is_none() && poll_immediate(&mut second).await.is_none()
    );
    assert_eq!(used("slot").await, 2.0);
    assert!(poll_immediate(&mut second).await.is_none());
    drop((dropped, first));
    let _second = promptly(second).await.unwrap();
    assert_eq!(used("slot").await, 1.0);
}

#[stayput::test]
async fn each_packing_lays_its_bundles_out_and_actors_run_in_them() {
    add_nodes(2);
    for (packing, bundles, distinct) in [
        (Packing::Pack, 2, 1),
        (Packing::StrictPack, 2, 1),
        (Packing::Spread, 3, 2),
        (Packing::StrictSpread, 2, 2),
    ] {
        let group =
            promptly(PlacementGroup::reserve(vec![slots(1.0); bundles], packing)).await.unwrap();
        assert_eq!(
            group.nodes().iter().collect::<std::collections::BTreeSet<_>>().len(),
            distinct,
            "{packing:?}"
        );
        let (node, _first) = node_of(Log::spawn().resource("slot", 1.0).in_bundle(&group, 1)).await;
        assert_eq!(node, group.nodes()[1]);
        let _second = node_of(Log::spawn().resource("slot", 1.0).in_group(&group)).await;
        assert!(promptly(Log::spawn().resource("slot", 2.0).in_group(&group)).await.is_err());
        assert!(promptly(Log::spawn().in_bundle(&group, 9)).await.is_err());
        assert_eq!(used("slot").await, bundles as f64);
        drop((group, _first, _second));
        eventually("all is given back", async || used("slot").await == 0.0).await;
    }
}

#[stayput::test]
async fn of_two_large_placement_groups_one_is_placed_whole_and_the_other_waits() {
    add_nodes(2);
    let reserve = || PlacementGroup::reserve(vec![slots(1.0); 3], Packing::Spread);
    let (first, second) = (Box::pin(reserve()), Box::pin(reserve()));
    let (placed, mut waiting) =
        promptly(futures::future::select(first, second)).await.factor_first();
    assert_eq!(used("slot").await, 3.0);
    assert!(poll_immediate(&mut waiting).await.is_none());
    drop(placed.unwrap());
    assert_eq!(promptly(waiting).await.unwrap().nodes().len(), 3);
}

#[stayput::test]
async fn nothing_new_lands_on_a_drained_node() {
    add_nodes(2);
    let (_, stays) = node_of(Log::spawn().on_node("a")).await;
    cluster::drain("a").await.unwrap();
    let spawns = (0..2).map(|_| Log::spawn().resource("slot", 1.0).into_future());
    for log in try_join_all(spawns).await.unwrap() {
        assert_eq!(stats(&log).await.node.unwrap(), "b");
    }
    assert!(promptly(Log::spawn().on_node("a")).await.is_err());
    assert_eq!(stays.push(1).await, Ok(1));
    assert!(cluster::nodes().await.unwrap()[1].is_draining);
    assert!(cluster::drain("z").await.unwrap_err().to_string().contains("no node \"z\""));
}

#[stayput::test]
async fn two_nodes_with_one_name_are_told_apart() {
    let names = [(); 2].map(|()| LocalNode::new("twin").start().unwrap());
    assert_eq!(names, ["twin", "twin-2"]);
    assert_eq!(node_of(Log::spawn().on_node("twin-2")).await.0, "twin-2");
}
