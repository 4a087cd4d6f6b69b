//! Hooks, `stop`, `kill` and `watch`.

use std::path::PathBuf;

use stayput::{DeathCause, Error};

use crate::cast::{Record, cause, crash};
use crate::support::{Gate, promptly};

struct Hooked(PathBuf);

#[stayput::actor]
impl Hooked {
    fn new(record: PathBuf) -> Self {
        Self(record)
    }

    #[stayput(on_start)]
    fn open(&mut self) {
        Record::write(&self.0, "start");
    }

    #[stayput(on_stop)]
    async fn close(&mut self) {
        tokio::task::yield_now().await;
        Record::write(&self.0, "stop");
    }

    fn work(&self, gate: PathBuf) {
        Gate::pass(&gate);
        Record::write(&self.0, "work");
    }
}

fn ended(error: Error) -> DeathCause {
    cause::<()>(Err(error))
}

#[stayput::test]
async fn stop_runs_the_calls_made_before_and_then_the_hook() {
    for restarts in [0, 3] {
        let (record, gate) = (Record::new(), Gate::new());
        let actor = Hooked::spawn(record.path()).max_restarts(restarts).await.unwrap();
        let (calls, watch) = ([(); 2].map(|()| actor.work(gate.path())), stayput::watch(&actor));
        let open = async {
            gate.until_reached().await;
            gate.open();
        };
        promptly(async { tokio::join!(stayput::stop(&actor), open) }).await;

        assert_eq!(record.lines(), ["start", "work", "work", "stop"]);
        for call in calls {
            assert_eq!(promptly(call).await, Ok(()));
        }
        assert_eq!(ended(promptly(watch).await), DeathCause::Stopped);
        assert_eq!(cause(promptly(actor.work(gate.path())).await), DeathCause::Stopped);
        promptly(stayput::stop(&actor)).await;
    }
}

#[stayput::test]
async fn the_start_hook_runs_at_every_start_and_kill_allows_no_restart_and_no_hook() {
    let (record, gate) = (Record::new(), Gate::new());
    let actor = Hooked::spawn(record.path()).max_restarts(3).await.unwrap();
    let watch = stayput::watch(&actor);
    crash(&actor).await;
    let running = actor.work(gate.path());
    gate.until_reached().await;
    promptly(stayput::kill(&actor)).await;

    assert_eq!(ended(promptly(watch).await), DeathCause::Killed);
    assert_eq!(cause(promptly(running).await), DeathCause::Killed);
    assert_eq!(cause(promptly(actor.work(gate.path())).await), DeathCause::Killed);
    assert_eq!(record.lines(), ["start", "start"]);
}

#[stayput::test]
async fn dropping_the_last_handle_runs_the_stop_hook_of_a_packed_actor_too() {
    let record = Record::new();
    let first = record.worker().await;
    let packed = Hooked::spawn(record.path()).beside(&first).await.unwrap();
    let watch = stayput::watch(&packed);
    drop(packed);
    assert_eq!(ended(promptly(watch).await), DeathCause::Stopped);
    assert_eq!(record.lines(), ["start", "stop"]);
    assert_eq!(first.incarnation().await, Ok(0));
}

#[stayput::test]
async fn a_stopped_actors_objects_stay_readable() {
    let record = Record::new();
    for worker in [record.worker().await, record.restartable().await] {
        let object = worker.make(1);
        promptly(stayput::stop(&worker)).await;
        assert_eq!(promptly(object).await, Ok(crate::cast::sample(1)));
    }
}
