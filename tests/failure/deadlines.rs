//! Deadlines that reach the calls made under them.

use std::future::pending;
use std::time::Duration;

use stayput::{Error, Result, time_left, with_deadline, without_deadline};

use crate::support::promptly;

const SHORT: Duration = Duration::from_millis(200);
const HOUR: Duration = Duration::from_secs(3600);

#[derive(Default)]
struct Link(Vec<u32>);

#[stayput::actor]
impl Link {
    /// The last of the chain never ends by itself.
    async fn pass(&self, mut rest: Vec<LinkHandle>) -> Result<()> {
        match rest.pop() {
            Some(next) => next.pass(rest).await,
            None => pending().await,
        }
    }

    fn leave_running(&self, next: LinkHandle) {
        next.pass(vec![]);
    }

    async fn time_left_in_a_task(&self) -> Result<Option<Duration>> {
        time_left_there::call().await
    }

    fn push(&mut self, entry: u32) -> Vec<u32> {
        self.0.push(entry);
        self.0.clone()
    }
}

#[stayput::task]
fn time_left_there() -> Option<Duration> {
    time_left()
}

#[stayput::test]
async fn a_deadline_ends_every_call_under_it_also_one_that_nobody_awaits() {
    let spawns = [Link::spawn(), Link::spawn().max_restarts(1), Link::spawn()];
    let [front, middle, back] = stayput::try_join_all(spawns).await.unwrap().try_into().unwrap();
    let ended = with_deadline(SHORT, || front.pass(vec![back.clone(), middle.clone()]));
    assert!(matches!(promptly(ended).await, Err(Error::Deadline { .. })));
    for link in [&front, &middle, &back] {
        assert_eq!(promptly(link.push(1)).await, Ok(vec![1]), "its lane is free");
    }

    let left = with_deadline(SHORT, || front.leave_running(&back)).await;
    assert!(matches!(left, Ok(()) | Err(Error::Deadline { .. })), "{left:?}");
    assert_eq!(promptly(back.push(2)).await, Ok(vec![1, 2]));
}

#[stayput::test]
async fn a_plain_deadline_outlasts_its_ref() {
    let link = Link::spawn().await.unwrap();
    drop(link.pass(vec![]).deadline(SHORT));
    assert_eq!(promptly(link.push(1)).await, Ok(vec![1]));
    link.push(2).deadline(HOUR).await.unwrap();
    crate::support::until_empty(&link).await;
}

#[stayput::test]
async fn a_call_past_its_deadline_never_runs_unless_it_is_made_without_one() {
    let link = Link::spawn().await.unwrap();
    let calls = || async {
        let late = with_deadline(HOUR, || link.push(1)).await;
        (late, without_deadline(|| link.push(2)).await)
    };
    let (late, free) = with_deadline(Duration::ZERO, calls).await;
    assert!(matches!(late, Err(Error::Deadline { .. })), "{late:?}");
    assert_eq!(free, Ok(vec![2]));
}

#[stayput::test]
async fn the_time_that_is_left_reaches_a_task_and_a_plain_deadline_does_not() {
    let link = Link::spawn().await.unwrap();
    let left = with_deadline(HOUR, || link.time_left_in_a_task()).await.unwrap().unwrap();
    assert!(HOUR / 2 < left && left < HOUR, "{left:?}");
    assert_eq!(link.time_left_in_a_task().deadline(HOUR).await, Ok(None));
    assert_eq!(with_deadline(Duration::MAX, || link.time_left_in_a_task()).await, Ok(None));
}
