//! Hooks, `stop`, `kill` and `watch`.

use std::path::PathBuf;

use futures::FutureExt;
use stayput::chaos::Process;
use stayput::{DeathCause, Error};

use crate::cast::{FOR_GOOD, Record, cause, crash, detect_quickly};
use crate::support::{Gate, promptly, signal, stats, status_bytes};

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

#[stayput::test]
async fn stop_and_kill_of_an_unreachable_actor_return_only_once_it_has_ended() {
    detect_quickly();
    let record = Record::new();
    let first = Hooked::spawn(record.path()).await.unwrap();
    let packed = Hooked::spawn(record.path()).beside(&first).await.unwrap();
    let (pid, nowhere) = (stats(&first).await.pid, PathBuf::from("/nonexistent"));
    Process::of(&first).freeze(FOR_GOOD).await.unwrap();
    crate::support::until_all_threads(pid, 'T').await;
    let unreachable = async || {
        assert!(matches!(promptly(first.work(&nowhere)).await, Err(Error::Unreachable { .. })));
    };
    unreachable().await;
    let mut ends = [stayput::kill(&packed).boxed(), stayput::stop(&first).boxed()];
    for _ in 0..2 {
        assert!(ends.iter_mut().all(|end| end.now_or_never().is_none()));
        unreachable().await;
    }
    signal(pid, rustix::process::Signal::CONT);
    promptly(futures::future::join_all(ends)).await;
    assert_eq!(record.lines(), ["start", "start", "work", "stop"]);
    assert_eq!(cause(promptly(first.work(&nowhere)).await), DeathCause::Stopped);
}

/// It fails in the step that it is told.
struct Clumsy(String);

#[stayput::actor]
impl Clumsy {
    fn new(step: String) -> Self {
        Self(step)
    }

    #[stayput(on_stop)]
    fn close(&mut self) -> Result<(), String> {
        assert!(self.0 != "hook", "the hook is clumsy");
        if self.0 == "error" { Err("the disk is clumsy".into()) } else { Ok(()) }
    }

    fn text(&self) -> String {
        "x".repeat(100_000)
    }
}

impl Drop for Clumsy {
    fn drop(&mut self) {
        assert!(self.0 != "drop", "the drop is clumsy");
    }
}

#[stayput::test]
async fn a_hook_or_a_drop_that_fails_is_the_cause_of_the_end() {
    let neighbour = Record::new().worker().await;
    for step in ["hook", "error", "drop"] {
        let spawn = || Clumsy::spawn(step);
        for actor in [spawn(), spawn().max_restarts(3), spawn().beside(&neighbour)] {
            let actor = actor.await.unwrap();
            let (watch, object) = (stayput::watch(&actor), actor.text());
            promptly(stayput::stop(&actor)).await;
            for error in [promptly(watch).await, promptly(stayput::watch(&actor)).await] {
                match (step, ended(error)) {
                    ("error", DeathCause::Crashed(text)) => {
                        assert!(text.contains("disk is clumsy"))
                    }
                    ("hook" | "drop", DeathCause::Panicked(text)) => {
                        assert!(text.contains(&format!("the {step} is clumsy")), "{text}")
                    }
                    other => panic!("{other:?}"),
                }
            }
            assert_eq!(promptly(object).await.unwrap().len(), 100_000);
        }
    }
}

#[stayput::test]
async fn dropped_watches_leave_nothing_in_the_actor() {
    let worker = Record::new().worker().await;
    let status = format!("/proc/{}/status", stats(&worker).await.pid);
    let mut sizes = Vec::new();
    for _ in 0..2 {
        for _ in 0..300 {
            (0..200).for_each(|_| drop(stayput::watch(&worker)));
            worker.incarnation().await.unwrap();
        }
        sizes.push(status_bytes(&status, "RssAnon:"));
    }
    assert!(sizes[1].saturating_sub(sizes[0]) < 60_000 * 8, "{sizes:?}");
}
