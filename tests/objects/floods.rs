//! A loop that makes and drops objects cannot run away from the system lane.

use std::time::{Duration, Instant};

use stayput::chaos::{Effect, Point, Process};

use crate::node::{Node, NodeHandle, block};
use crate::support::{promptly, until_empty};

const FLOOD: Duration = Duration::from_millis(600);
/// The lane's batch and the queue hold 4,096 commands each. Then a round takes a millisecond.
const ROUNDS_LIMIT: usize = 2 * 4096 + 600;

fn rounds(mut round: impl FnMut()) -> usize {
    let start = Instant::now();
    std::iter::from_fn(|| (start.elapsed() < FLOOD).then(&mut round)).count()
}

#[derive(Default)]
struct Flooder;

#[stayput::actor]
impl Flooder {
    fn puts(&self) -> usize {
        rounds(|| drop(stayput::put(1u8)))
    }

    fn splits(&self) -> usize {
        let pair = stayput::put((1u8, 2u8)).unwrap();
        drop(stayput::put(1u8));
        rounds(|| drop(pair.clone().split()))
    }

    fn calls(&self, full: NodeHandle) -> usize {
        rounds(|| drop(full.make(1)))
    }
}

/// Its system lane will stand still for longer than a flood, from the first object that it frees.
async fn stalling() -> FlooderHandle {
    let flooder = Flooder::spawn().await.unwrap();
    Process::of(&flooder).fail_at(Point::Free, Effect::Stall(FLOOD * 2)).await.unwrap();
    flooder
}

#[stayput::test]
async fn puts_splits_and_refused_calls_slow_down_while_the_lane_is_behind() {
    let full = Node::spawn().mailbox_limit(1).await.unwrap();
    let _gate = block(&full).await;
    let flooders = [stalling().await, stalling().await, stalling().await];
    let floods = [flooders[0].puts(), flooders[1].splits(), flooders[2].calls(&full)];
    for (what, flood) in ["puts", "splits", "calls"].into_iter().zip(floods) {
        let rounds = promptly(flood).await.unwrap();
        assert!((1..=ROUNDS_LIMIT).contains(&rounds), "{rounds} {what} were not held back");
    }
    for flooder in &flooders {
        until_empty(flooder).await;
    }
}
