//! What becomes of an object when a process other than its producer dies.

use stayput::{Error, kill};

use crate::node::{Frozen, Parcel, block, nodes, sample};
use crate::support::{finished, promptly, stats, until_empty, until_stats};

over_each_transport! {
    an_object_outlives_the_process_that_made_the_call,
    a_ref_whose_sender_dies_while_it_is_in_flight_gives_the_value_or_an_error,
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
async fn a_ref_whose_caller_dies_before_the_call_reaches_the_producer_gives_an_error() {
    let [producer, caller, consumer] = nodes("auto").await;
    // The two have never met, so nothing can get through the handshake.
    let frozen = Frozen::new(&producer).await;
    let object = promptly(caller.order(&producer, 1)).await.unwrap();
    let verdict = consumer.is_sample(object, 1);
    kill(&caller).await;
    frozen.thaw();
    let error = promptly(verdict).await.unwrap_err();
    assert!(matches!(error, Error::Lost { .. }), "{error}");
    until_empty(&producer).await;
}

async fn a_ref_whose_sender_dies_while_it_is_in_flight_gives_the_value_or_an_error(path: &str) {
    for waits_for_the_free in [false, true] {
        let [producer, sender, receiver] = nodes(path).await;
        sender.order(&receiver, 0).await.unwrap().await.unwrap();
        let object = producer.make(1);
        finished(&object).await;
        sender.hold(Parcel::of(object)).await.unwrap();
        let sender_name = stats(&sender).await.name;
        until_stats(&producer, |s| s.holders.keys().eq([&sender_name])).await;

        let frozen = Frozen::new(&receiver).await;
        let delivery = sender.pass_on(&receiver).await.unwrap();
        kill(&sender).await;
        if waits_for_the_free {
            until_empty(&producer).await;
            producer.scribble().await.unwrap();
        }
        frozen.thaw();
        match delivery.await {
            Err(error) => assert!(matches!(error, Error::Lost { .. }), "{error}"),
            Ok(()) => match receiver.unpack().await {
                Ok(tensors) => assert!(!waits_for_the_free && tensors == [sample(1)]),
                Err(error) => assert!(error.to_string().contains("is lost"), "{error}"),
            },
        }
        receiver.let_go().await.unwrap();
        until_empty(&producer).await;
    }
}

async fn a_killed_holder_loses_its_holds_and_nobody_elses(path: &str) {
    let [producer, doomed, survivor] = nodes(path).await;
    let shared = producer.make(1);
    let contents = vec![shared.clone(), producer.make(2)];
    doomed.hold(Parcel { label: String::new(), contents }).await.unwrap();
    doomed.keep(producer.make(3)).await.unwrap();
    survivor.hold(Parcel::of(shared)).await.unwrap();
    let name = stats(&survivor).await.name;
    until_stats(&producer, |s| s.objects == 2 && !s.holders.contains_key("driver")).await;

    kill(&doomed).await;
    until_stats(&producer, |s| (s.objects, s.views) == (1, 0)).await;
    assert_eq!(stats(&producer).await.holders, [(name, 1)].into());
    producer.scribble().await.unwrap();
    assert_eq!(survivor.unpack().await, Ok(vec![sample(1)]));
}
