//! A fault at each named step of the object protocol.

use stayput::chaos::{Effect, Point, Process};
use stayput::{DeathCause, Error};

use crate::Sample;
use crate::actors::Verdict;
use crate::rig::{Rig, hand_over, stats, until_all_is_freed, until_empty};

const PRODUCER: usize = 0;
/// It passes the ref on, and reads nothing.
const BROKER: usize = 1;
const CONSUMER: usize = 2;

/// Who takes a step.
fn roles(point: Point) -> &'static [usize] {
    match point {
        Point::Call | Point::Publish => &[PRODUCER, CONSUMER],
        Point::Lend => &[BROKER],
        Point::Adopt => &[BROKER, CONSUMER],
        Point::Receive | Point::Land => &[CONSUMER],
        _ => &[PRODUCER],
    }
}

pub async fn a_crash_at_any_step_gives_the_bytes_or_an_error_and_leaks_nothing(rig: Rig) {
    let mut ends = [rig.end().await, rig.end().await, rig.end().await];
    for (seed, &point) in (0..).zip(Point::ALL) {
        for &victim in roles(point) {
            let samples = vec![Sample::bytes(100_000, seed)];
            let death = stayput::watch(&ends[victim]);
            Process::of(&ends[victim]).fail_at(point, Effect::Crash).await.unwrap();

            let object = ends[PRODUCER].make(&samples);
            let verdict = ends[BROKER].pass_on(object, &ends[CONSUMER], &samples).await;
            match verdict.unwrap_or_else(Verdict::Failed) {
                Verdict::Exact | Verdict::Failed(Error::Died { .. }) => {}
                other => panic!("after a crash at {point:?}: {other:?}"),
            }
            let death = death.await;
            assert!(matches!(death, Error::Died { cause: DeathCause::Signal(9), .. }), "{death}");

            ends[victim] = rig.end().await;
            for end in &ends {
                until_empty(end).await;
                until_all_is_freed(end).await;
            }
        }
    }
    hand_over(&ends[PRODUCER], &ends[CONSUMER], &[Sample::bytes(4096, 1)]).await;
}

pub async fn a_failure_at_any_step_of_a_transfer_is_an_error_and_the_next_one_works(rig: Rig) {
    let (producer, consumer) = rig.pair().await;
    let samples = vec![Sample::bytes(100_000, 1)];
    for (end, point) in
        [(&producer, Point::Describe), (&consumer, Point::Receive), (&consumer, Point::Land)]
    {
        Process::of(end).fail_at(point, Effect::Error).await.unwrap();
        let object = producer.make(&samples);
        match consumer.read(&object, &samples).await.unwrap() {
            Verdict::Failed(Error::Transfer { cause, .. }) if cause.contains("injected") => {}
            other => panic!("after a failure at {point:?}: {other:?}"),
        }
        assert_eq!(stats(end).await.faults_pending, 0);
        assert_eq!(consumer.read(&object, &samples).await, Ok(Verdict::Exact));
    }
    until_empty(&producer).await;
}
