//! Actors that share a process.

use futures::future::try_join_all;
use stayput::{DeathCause, Error, Result};

use crate::cast::{Log, LogHandle, pass_async};
use crate::support::{Gate, promptly, until_empty, until_gone};

struct Cell(u32);

#[stayput::actor(lane(side, limit = 1))]
impl Cell {
    fn new(value: u32) -> Result<Self, String> {
        if value == u32::MAX { Err("too large".into()) } else { Ok(Self(value)) }
    }

    #[stayput(lane = side)]
    fn get(&self) -> u32 {
        self.0
    }

    async fn add(&mut self, other: CellHandle) -> Result<u32> {
        self.0 += other.get().await?;
        Ok(self.0)
    }

    async fn hold(&mut self, gate: std::path::PathBuf) -> u32 {
        pass_async(gate).await;
        self.0
    }

    fn me(&self) -> Result<CellHandle> {
        stayput::this()
    }
}

#[stayput::test]
async fn a_thousand_actors_share_one_process_which_ends_with_the_last() {
    let first = Log::spawn().await.unwrap();
    let pid = first.pid().await.unwrap();
    let mut logs =
        try_join_all((0..1000).map(|_| Log::spawn().beside(&first).into_future())).await.unwrap();
    let pushes: Vec<_> = (0..).zip(&logs).map(|(number, log)| log.push(number)).collect();
    drop((pushes, first));
    for (number, log) in (0..).zip(&logs) {
        assert_eq!(log.entries().await, Ok(vec![number]));
    }
    let last = logs.pop().unwrap();
    drop(logs);
    until_empty(&last).await;
    assert_eq!(Log::spawn().beside(&last).await.unwrap().pid().await, Ok(pid));
    drop(last);
    until_gone(pid).await;
}

#[stayput::test]
async fn neighbours_call_each_other_and_know_themselves() {
    let first = Cell::spawn(1).await.unwrap();
    let second = Cell::spawn(2).beside(&first).name("second").await.unwrap();
    assert_eq!(promptly(first.add(&second)).await, Ok(3));
    assert_eq!(promptly(second.add(&first)).await, Ok(5));
    assert_eq!(second.me().await, Ok(second.clone()));
    assert_eq!(stayput::named("second").await, Ok(Some(second)));
}

#[stayput::test]
async fn a_panic_or_a_failed_constructor_ends_one_packed_actor_alone() {
    let (first, gate) = (Log::spawn().await.unwrap(), Gate::new());
    let packed: LogHandle = Log::spawn().beside(&first).await.unwrap();
    let (panicked, queued) = (packed.panic_after(gate.path()), packed.push(1));
    gate.open();
    assert!(matches!(panicked.await, Err(Error::Panic { actor, .. }) if actor == "Log#0@Log#0"));
    for call in [queued, packed.push(2)] {
        let error = promptly(call).await.unwrap_err();
        assert!(
            matches!(
                error,
                Error::Died { cause: DeathCause::Panicked(_), may_have_run: false, .. }
            ),
            "{error}"
        );
    }
    assert!(matches!(Cell::spawn(u32::MAX).beside(&first).await, Err(Error::Method { .. })));
    assert_eq!(first.push(3).await, Ok(3));
    let pid = first.pid().await.unwrap();
    drop(first);
    drop(packed);
    until_gone(pid).await;
}

#[stayput::test]
async fn killing_a_packed_actor_spares_its_neighbours_but_killing_the_first_does_not() {
    let (first, gate) = (Cell::spawn(1).await.unwrap(), Gate::new());
    let (killed, spared) = (
        Cell::spawn(2).beside(&first).await.unwrap(),
        Cell::spawn(3).beside(&first).await.unwrap(),
    );
    let (running, queued) = (killed.hold(gate.path()), killed.me());
    gate.until_reached().await;
    stayput::kill(&killed).await;
    assert!(matches!(promptly(queued).await, Err(Error::Died { cause: DeathCause::Killed, .. })));
    gate.open();
    assert_eq!((running.await, spared.get().await), (Ok(2), Ok(3)));
    stayput::kill(&first).await;
    assert!(matches!(spared.get().await, Err(Error::Died { .. })));
}

#[stayput::test]
async fn options_of_a_process_are_refused_beside_another_actor() {
    let first = Log::spawn().await.unwrap();
    for spawn in
        [Log::spawn().cpus(1.0), Log::spawn().env("A", "b"), Log::spawn().name("x").detached()]
    {
        let error = spawn.beside(&first).await.unwrap_err();
        assert!(error.to_string().contains("beside() shares a process"), "{error}");
    }
}
