//! What becomes of an object when a process other than its producer dies.

use std::time::Duration;

use stayput::chaos::Process;
use stayput::{Error, kill};

use crate::node::{Attachment, Frozen, Node, block, neighbours, nodes, sample};
use crate::support::{finished, promptly, stats, until_empty, until_stats};

const FOR_GOOD: Duration = Duration::from_secs(3600);

over_each_transport! {
    an_object_outlives_the_process_that_made_the_call,
    a_ref_outlives_a_sender_that_dies_while_it_is_in_flight,
    a_killed_holder_loses_its_holds_and_nobody_elses,
}

async fn an_object_outlives_the_process_that_made_the_call(path: &str) {
    let [producer, caller, consumer] = nodes(path).await;
    let gate = block(&producer).await;
    let order = caller.order(&producer, 1);
    let object = (&order).await.unwrap();
    let both = [stats(&caller).await.name, "driver".to_owned()];
    until_stats(&producer, |s| s.objects == 1 && s.holders.keys().eq(&both)).await;
    kill(&caller).await;
    drop(order);
    until_stats(&producer, |s| s.holders.keys().eq(["driver"])).await;
    gate.open();
    assert_eq!(consumer.is_sample(object, 1).await, Ok(true));
    until_empty(&producer).await;
}

#[stayput::test]
async fn a_ref_is_not_given_out_before_its_call_can_reach_the_producer() {
    for is_indirect in [false, true] {
        let [producer, caller, other] = nodes("auto").await;
        caller.order(&other, 0).await.unwrap().await.unwrap();
        Process::of(&producer).cut_from(&Process::of(&caller), FOR_GOOD).await.unwrap();
        let order = match is_indirect {
            false => caller.order(&producer, 1),
            true => caller.order_by_way_of(&producer, &other, 1),
        };
        promptly(caller.scribble()).await.unwrap();
        kill(&caller).await;
        let error = promptly(order).await.unwrap_err();
        assert!(matches!(error, Error::Died { .. }), "{error}");
        until_empty(&producer).await;
    }
}

#[stayput::test]
async fn a_call_that_takes_such_a_ref_waits_too_and_keeps_its_place() {
    let [producer, holder] = nodes("auto").await;
    let caller = Node::spawn().await.unwrap();
    caller.order(&holder, 0).await.unwrap().await.unwrap();
    let frozen = Frozen::new(&producer).await;
    let unpacked = caller.order_for(&producer, &holder, 1);
    promptly(caller.scribble()).await.unwrap();
    assert_eq!(holder.has_attachment().await, Ok(false));
    frozen.thaw();
    assert_eq!(promptly(unpacked).await.unwrap().await, Ok(vec![sample(1)]));
}

#[stayput::test]
async fn a_call_that_lies_in_the_producers_ring_holds_no_ref_back_and_outlives_its_caller() {
    let [producer, caller] = neighbours("auto").await;
    caller.order(&producer, 0).await.unwrap().await.unwrap();
    until_empty(&producer).await;
    let frozen = Frozen::new(&producer).await;
    let order = caller.order(&producer, 1).fetch().timeout(Duration::from_secs(4));
    let object = order.await.unwrap();
    kill(&caller).await;
    frozen.thaw();
    assert_eq!(promptly(object).await, Ok(sample(1)));
}

async fn a_ref_outlives_a_sender_that_dies_while_it_is_in_flight(path: &str) {
    let [producer, sender, receiver] = neighbours(path).await;
    sender.order(&receiver, 0).await.unwrap().await.unwrap();
    let object = producer.make(1);
    finished(&object).await;
    sender.hold(Attachment::of(object)).await.unwrap();
    let sender_name = stats(&sender).await.name;
    until_stats(&producer, |s| s.holders.keys().eq([&sender_name])).await;

    let frozen = Frozen::new(&receiver).await;
    let delivery = sender.pass_on(&receiver).await.unwrap();
    kill(&sender).await;
    until_stats(&producer, |s| !s.holders.contains_key(&sender_name)).await;
    producer.scribble().await.unwrap();
    frozen.thaw();
    promptly(delivery).await.unwrap();
    assert_eq!(receiver.unpack().await, Ok(vec![sample(1)]));
    receiver.let_go().await.unwrap();
    until_empty(&producer).await;
}

#[stayput::test]
async fn a_ref_that_has_arrived_outlives_its_sender_though_its_keeper_hears_of_the_death_first() {
    let [producer, sender, receiver] = nodes("auto").await;
    let [keeper, late] = [&producer, &receiver].map(Process::of);
    keeper.cut_from(&late, Duration::from_secs(1)).await.unwrap();
    sender.hold(Attachment::of(producer.make(1))).await.unwrap();
    sender.pass_on(&receiver).await.unwrap().await.unwrap();
    Process::of(&sender).crash().await.unwrap();
    assert_eq!(promptly(receiver.unpack()).await, Ok(vec![sample(1)]));
    receiver.let_go().await.unwrap();
    until_empty(&producer).await;
}

#[stayput::test]
async fn a_ref_outlives_a_sender_of_which_its_keeper_has_not_heard() {
    let [producer, sender, receiver] = neighbours("auto").await;
    // The sender has met both, and has passed one of the producer's refs on before.
    sender.order(&receiver, 0).await.unwrap().await.unwrap();
    sender.order_for(&producer, &receiver, 0).await.unwrap().await.unwrap();
    let object = producer.make(1);
    finished(&object).await;
    let [from, to] = [&sender, &producer].map(Process::of);
    to.cut_from(&from, FOR_GOOD).await.unwrap();

    let frozen = Frozen::new(&receiver).await;
    sender.hold(Attachment::of(object)).await.unwrap();
    let delivery = sender.pass_on(&receiver).await.unwrap();
    from.crash().await.unwrap();
    until_stats(&producer, |s| !s.holders.contains_key("driver")).await;
    producer.scribble().await.unwrap();
    frozen.thaw();
    promptly(delivery).await.unwrap();
    assert_eq!(receiver.unpack().await, Ok(vec![sample(1)]));
    receiver.let_go().await.unwrap();
    until_empty(&producer).await;
}

async fn a_killed_holder_loses_its_holds_and_nobody_elses(path: &str) {
    let [producer, doomed, survivor] = nodes(path).await;
    let shared = producer.make(1);
    let contents = vec![shared.clone(), producer.make(2)];
    doomed.hold(Attachment { label: String::new(), contents }).await.unwrap();
    doomed.keep(producer.make(3)).await.unwrap();
    survivor.hold(Attachment::of(shared)).await.unwrap();
    let name = stats(&survivor).await.name;
    until_stats(&producer, |s| s.objects == 2 && !s.holders.contains_key("driver")).await;

    kill(&doomed).await;
    until_stats(&producer, |s| (s.objects, s.views) == (1, 0)).await;
    assert_eq!(stats(&producer).await.holders, [(name, 1)].into());
    producer.scribble().await.unwrap();
    assert_eq!(survivor.unpack().await, Ok(vec![sample(1)]));
}
