//! The tokio tasks and the actix actors that an actor starts.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use actix::{Actor, Addr, Context, Handler, Message};
use stayput::{DeathCause, Error, watch};

use crate::support::promptly;

/// An ordinary actix actor.
struct Adder(u32);

impl Actor for Adder {
    type Context = Context<Self>;
}

struct Add(u32);

impl Message for Add {
    type Result = u32;
}

impl Handler<Add> for Adder {
    type Result = u32;

    fn handle(&mut self, Add(amount): Add, _: &mut Context<Self>) -> u32 {
        self.0 = self.0.checked_add(amount).expect("the sum is too large");
        self.0
    }
}

fn start_ticker() -> Arc<AtomicU32> {
    let ticks = Arc::<AtomicU32>::default();
    let (counted, mut interval) = (ticks.clone(), tokio::time::interval(Duration::from_millis(1)));
    tokio::spawn(async move {
        loop {
            interval.tick().await;
            counted.fetch_add(1, Ordering::Relaxed);
        }
    });
    ticks
}

/// Keeps its thread until there have been ten more.
fn compute_for_ten(ticks: &AtomicU32) {
    let before = ticks.load(Ordering::Relaxed);
    while ticks.load(Ordering::Relaxed) < before + 10 {
        std::thread::yield_now();
    }
}

struct Busy {
    ticks: Arc<AtomicU32>,
    adder: Addr<Adder>,
}

#[stayput::actor(lane(side))]
impl Busy {
    fn new() -> Self {
        Self { ticks: start_ticker(), adder: Adder(0).start() }
    }

    fn compute(&self) {
        compute_for_ten(&self.ticks);
    }

    #[stayput(lane = side)]
    fn compute_aside(&self) {
        compute_for_ten(&start_ticker());
    }

    async fn add(&self, amount: u32) -> Result<u32, actix::MailboxError> {
        self.adder.send(Add(amount)).await
    }

    fn panic_in_a_task(&self) {
        tokio::spawn(async { panic!("the ticker broke") });
    }

    async fn panic_in_a_blocking_task(&self) -> bool {
        tokio::task::spawn_blocking(|| panic!("it is handled")).await.is_err()
    }
}

#[stayput::test]
async fn a_task_runs_while_a_method_computes_on_the_lane_that_started_it() {
    let busy = Busy::spawn().await.unwrap();
    assert_eq!(promptly(busy.compute()).await, Ok(()));
    assert_eq!(promptly(busy.compute_aside()).await, Ok(()));
}

async fn assert_panicked(busy: &BusyHandle, text: &str) {
    let error = promptly(watch(busy)).await;
    let Error::Died { cause: DeathCause::Panicked(how), .. } = &error else { panic!("{error:?}") };
    assert!(how.contains("a task of Busy#0 panicked at tests/actors/background.rs:"), "{how}");
    assert!(how.ends_with(text), "{how}");
}

#[stayput::test]
async fn a_panic_in_an_async_task_ends_the_actor_and_one_in_a_blocking_task_does_not() {
    let busy = Busy::spawn().await.unwrap();
    assert_eq!(busy.panic_in_a_blocking_task().await, Ok(true));
    assert_eq!(busy.add(1).await, Ok(1));
    busy.panic_in_a_task();
    assert_panicked(&busy, "the ticker broke").await;
}

#[stayput::test]
async fn an_actix_actor_runs_inside_an_actor_and_its_panic_ends_that() {
    let busy = Busy::spawn().await.unwrap();
    assert_eq!((busy.add(2).await, busy.add(3).await), (Ok(2), Ok(5)));
    busy.add(u32::MAX);
    assert_panicked(&busy, "the sum is too large").await;
}
