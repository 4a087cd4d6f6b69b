//! The built-in transports, handed what is not theirs.

use stayput_gpu_objects::{Landing, Region};

use crate::pair::Pair;

/// The sources of a value with `count` tensors, and a place for them to land.
fn object(count: usize) -> (Vec<Region>, Landing) {
    crate::pair::object(&vec![vec![7; 64]; count])
}

#[tokio::test]
async fn shm_and_stream_refuse_each_others_descriptions_and_those_of_other_objects() {
    let pair = Pair::new();
    let paths = [pair.paths("shm").await, pair.paths("stream").await];
    let id = pair.consumer.transports.next_transfer();
    let (sources, mut landing) = object(2);
    let targets = landing.targets("cpu").unwrap();
    targets.iter_mut().for_each(|target| target.as_host_mut().unwrap().fill(0));

    for (this, other) in [(&paths[0], &paths[1]), (&paths[1], &paths[0])] {
        let descriptions = [
            other.0.describe(id, &sources).unwrap(),
            this.0.describe(id, &sources[..1]).unwrap(),
            Vec::new(),
            vec![0xff; 40],
        ];
        for description in descriptions {
            let reason = this.1.receive(id, &description, targets).await.unwrap_err();
            let name = this.1.name();
            assert_eq!(
                reason,
                format!("the description is not that of 2 sources by {name}").into()
            );
        }
    }
    assert!(targets.iter_mut().all(|target| target.as_host_mut().unwrap() == [0; 64]));
}

#[tokio::test]
async fn shm_refuses_to_send_and_stream_to_send_what_it_has_not_described() {
    let pair = Pair::new();
    let id = pair.consumer.transports.next_transfer();
    let (sources, _) = object(1);
    let (shm, _) = pair.paths("shm").await;
    shm.describe(id, &sources).unwrap();
    assert_eq!(
        shm.send(id, &sources).await.unwrap_err(),
        "a one-sided transport cannot send".into()
    );
    let (stream, _) = pair.paths("stream").await;
    assert_eq!(
        stream.send(id, &sources).await.unwrap_err(),
        "the transfer was not described".into()
    );
}
