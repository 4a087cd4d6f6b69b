//! Starting an actor, and the ways in which that fails.

use std::path::{Path, PathBuf};

use futures::future::try_join_all;
use rustix::process::Signal;
use stayput::{DeathCause, Error, Spawn};

use crate::cast::{Log, LogHandle, MIB};
use crate::support::{Gate, is_running, promptly, signal, until_gone};

struct Starter;

#[stayput::actor]
impl Starter {
    /// Leaves its process id in the gate's folder, passes the gate, and then does as it is told.
    fn new(gate: PathBuf, then: &str) -> Result<Self, String> {
        std::fs::write(gate.join("pid"), std::process::id().to_string()).unwrap();
        Gate::pass(&gate);
        match then {
            "fail" => Err("no such model".into()),
            "panic" => panic!("no such layer"),
            _ => Ok(Self),
        }
    }
}

fn pid_at(gate: &Gate) -> u32 {
    std::fs::read_to_string(gate.path().join("pid")).unwrap().parse().unwrap()
}

#[stayput::test]
async fn a_constructor_that_fails_gives_its_cause_and_leaves_no_process() {
    let gate = Gate::new();
    gate.open();
    let error = promptly(Starter::spawn(gate.path(), "fail")).await.unwrap_err();
    assert!(matches!(error, Error::Method { .. }), "{error:?}");
    assert_eq!(error.to_string(), "Starter#0.new failed: no such model");
    assert!(!is_running(pid_at(&gate)));
}

#[stayput::test]
async fn a_constructor_that_panics_gives_its_message_and_place_and_leaves_no_process() {
    let gate = Gate::new();
    gate.open();
    let error = promptly(Starter::spawn(gate.path(), "panic")).await.unwrap_err();
    let Error::Panic { method, message, location, .. } = &error else { panic!("{error:?}") };
    assert_eq!([method, message], ["new", "no such layer"]);
    assert!(location.starts_with(file!()), "{location}");
    assert!(!is_running(pid_at(&gate)));
}

#[stayput::test]
async fn a_process_killed_in_its_constructor_fails_the_spawn() {
    let gate = Gate::new();
    let spawn = tokio::spawn(Starter::spawn(gate.path(), "work").into_future());
    gate.until_reached().await;
    signal(pid_at(&gate), Signal::KILL);
    let error = promptly(spawn).await.unwrap().unwrap_err();
    assert!(matches!(error, Error::Died { cause: DeathCause::Signal(9), .. }), "{error:?}");
}

#[stayput::test]
async fn a_spawn_that_is_dropped_leaves_no_process() {
    let gate = Gate::new();
    tokio::select! {
        ended = Starter::spawn(gate.path(), "work").into_future() => panic!("{ended:?}"),
        () = gate.until_reached() => {}
    }
    until_gone(pid_at(&gate)).await;
}

#[derive(Default)]
struct Parent;

#[stayput::actor]
impl Parent {
    async fn start(&self, gate: &Path) -> stayput::Result<StarterHandle> {
        Starter::spawn(gate, "work").await
    }
}

#[stayput::test]
async fn an_actor_whose_spawner_is_killed_stops_after_its_constructor() {
    let (parent, gate) = (Parent::spawn().await.unwrap(), Gate::new());
    parent.start(gate.path());
    gate.until_reached().await;
    promptly(stayput::kill(&parent)).await;
    gate.open();
    until_gone(pid_at(&gate)).await;
}

struct Seeded(u32);

#[stayput::actor]
impl Seeded {
    async fn new(seed: u32) -> Self {
        tokio::task::yield_now().await;
        Self(seed)
    }

    fn seed(&self) -> u32 {
        self.0
    }

    fn variable(&self, name: String) -> Option<String> {
        std::env::var(name).ok()
    }
}

#[stayput::test]
async fn a_constructor_takes_a_ref_and_fails_with_its_error() {
    let (log, gate) = (Log::spawn().await.unwrap(), Gate::new());
    gate.open();
    let seeded = promptly(Seeded::spawn(log.push(7))).await.unwrap();
    assert_eq!(seeded.seed().await, Ok(7));

    let failed = log.fail_after(gate.path());
    let error = promptly(Seeded::spawn(&failed)).await.unwrap_err();
    assert_eq!(Err(error), failed.await);
}

#[stayput::test]
async fn actors_started_at_once_each_get_their_own_process_and_arguments() {
    let spawns = (0..16).map(|seed| Seeded::spawn(seed).into_future());
    let actors = promptly(try_join_all(spawns)).await.unwrap();
    let mut pids = std::collections::BTreeSet::from([std::process::id()]);
    for (seed, actor) in (0..).zip(&actors) {
        assert_eq!(actor.seed().await, Ok(seed));
        assert!(pids.insert(crate::support::stats(actor).await.pid));
    }
}

#[stayput::test]
async fn an_actor_has_the_drivers_variables_and_its_own() {
    let actor = Seeded::spawn(0).env("COLOUR", "teal").await.unwrap();
    assert_eq!(actor.variable("COLOUR").await, Ok(Some("teal".into())));
    assert_eq!(actor.variable("PATH").await, Ok(std::env::var("PATH").ok()));
}

async fn assert_refused(spawn: Spawn<LogHandle>, mentions: &[&str]) {
    let error = promptly(spawn).await.unwrap_err();
    let Error::Spawn { actor, cause, .. } = &error else { panic!("{error:?}") };
    assert_eq!(actor, "Log");
    assert!(mentions.iter().all(|text| cause.contains(text)), "{cause:?} lacks {mentions:?}");
}

#[stayput::test]
async fn a_bad_option_fails_the_spawn_and_says_which() {
    assert_refused(Log::spawn().mailbox_limit(0), &["mailbox_limit"]).await;
    assert_refused(Log::spawn().memory_limit_bytes(0), &["memory_limit_bytes"]).await;
    assert_refused(Log::spawn().transport("pigeon"), &["pigeon", "shm", "stream"]).await;
    assert_refused(Log::spawn().accelerator("abacus", 1.0), &["abacus", "cpu"]).await;
    assert_refused(Log::spawn().env("", "x"), &["cannot name a variable"]).await;
    assert_refused(Log::spawn().env("A=B", "x"), &["A=B"]).await;
    assert_refused(Log::spawn().env("NUL", "a\0b"), &["NUL"]).await;
    assert_refused(Log::spawn().env("HUGE", "x".repeat(16 * MIB)), &["pass arguments"]).await;
    assert_eq!(Log::spawn().await.unwrap().push(1).await, Ok(1));
}

#[stayput::test]
async fn a_bad_setting_in_an_actors_variables_fails_the_spawn_and_says_which() {
    for name in ["STAYPUT_MEMORY_LIMIT_BYTES", "STAYPUT_ARENA_IDLE_MS", "STAYPUT_STALL_TIMEOUT_MS"]
    {
        for value in ["0", "-1", "8G", "99999999999999999999"] {
            assert_refused(Log::spawn().env(name, value), &[name, value]).await;
        }
    }
}

#[stayput::test]
async fn the_largest_settings_and_options_work() {
    let most = u64::MAX.to_string();
    let spawn = || {
        Log::spawn()
            .env("STAYPUT_ARENA_IDLE_MS", &most)
            .env("STAYPUT_STALL_TIMEOUT_MS", &most)
            .memory_limit_bytes(u64::MAX)
            .fetch_budget_bytes(u64::MAX)
            .mailbox_limit(usize::MAX)
            .transport("stream")
    };
    let (source, log) = (spawn().await.unwrap(), spawn().await.unwrap());
    for _ in 0..3 {
        assert_eq!(promptly(log.push_len(source.ones(MIB))).await, Ok(MIB as u32));
    }
}

#[test]
fn a_spawn_with_no_runtime_says_how_to_get_one() {
    let error = futures::executor::block_on(Log::spawn().into_future()).unwrap_err();
    assert!(error.to_string().contains("#[stayput::test]"), "{error}");
}
