//! Named and detached actors.

use futures::future::try_join_all;
use stayput::{Error, Result, named, named_in};

use crate::cast::{Log, LogHandle, RelayHandle};
use crate::support::{eventually, promptly, until_gone};

#[derive(Default)]
struct Seeker;

#[stayput::actor]
impl Seeker {
    async fn shared_log(&self) -> Result<LogHandle> {
        Log::spawn().get_or_create("shared").await
    }
}

struct Picky;

#[stayput::actor]
impl Picky {
    fn new(will_start: bool) -> Result<Self, String> {
        will_start.then_some(Self).ok_or_else(|| "not today".to_owned())
    }
}

#[stayput::test]
async fn a_name_finds_its_actor_for_as_long_as_that_runs() {
    assert_eq!(named::<LogHandle>("log").await, Ok(None));
    let log = Log::spawn().name("log").await.unwrap();
    let found: LogHandle = named("log").await.unwrap().unwrap();
    assert_eq!(found, log);
    drop(log);
    assert_eq!(found.push(1).await, Ok(1));
    let taken = Log::spawn().name("log").await.unwrap_err();
    assert!(taken.to_string().contains("has an actor named \"log\""), "{taken}");

    drop(found);
    eventually("the name is free", async || named::<LogHandle>("log").await == Ok(None)).await;
    assert_eq!(Log::spawn().name("log").await.unwrap().entries().await, Ok(vec![]));
}

#[stayput::test]
async fn callers_that_get_or_create_one_name_at_once_get_one_actor() {
    let seekers = try_join_all((0..3).map(|_| Seeker::spawn().into_future())).await.unwrap();
    let theirs = seekers.iter().map(|seeker| seeker.shared_log().into_future());
    let ours = (0..3).map(|_| Log::spawn().get_or_create("shared").into_future());
    let logs = promptly(try_join_all(theirs.chain(ours))).await.unwrap();
    assert!(logs.iter().all(|log| *log == logs[0]), "{logs:?}");
    assert_eq!(format!("{:?}", logs[0]), "LogHandle(Log#0)");
}

#[stayput::test]
async fn a_failed_constructor_passes_the_name_to_the_next_in_line() {
    let [failed, started] = [false, true]
        .map(|will_start| Picky::spawn(will_start).get_or_create("picky").into_future());
    let (failed, started) = promptly(futures::future::join(failed, started)).await;
    assert!(matches!(failed, Err(Error::Method { .. })), "{failed:?}");
    assert_eq!(named("picky").await, Ok(Some(started.unwrap())));
}

#[stayput::test]
async fn a_detached_actor_runs_with_no_handle_until_it_is_killed() {
    let pid = Log::spawn().name("kept").detached().await.unwrap().pid().await.unwrap();
    // By now the handle's release has reached it.
    let later = Log::spawn().await.unwrap().pid().await.unwrap();
    until_gone(later).await;
    let kept: LogHandle = named("kept").await.unwrap().unwrap();
    assert_eq!(kept.pid().await, Ok(pid));
    stayput::kill(&kept).await;
    assert_eq!(named::<LogHandle>("kept").await, Ok(None));
}

#[stayput::test]
async fn namespaces_keep_names_apart() {
    let ours = Log::spawn().name("log").await.unwrap();
    let theirs = Log::spawn().name("log").namespace("other").await.unwrap();
    assert_eq!(named_in("default", "log").await, Ok(Some(ours)));
    assert_eq!(named_in("other", "log").await, Ok(Some(theirs)));
    assert_eq!(named_in::<LogHandle>("third", "log").await, Ok(None));
}

#[stayput::test]
async fn a_name_of_another_type_or_a_bad_name_is_an_error() {
    let _log = Log::spawn().name("log").await.unwrap();
    let error = named::<RelayHandle>("log").await.unwrap_err();
    assert!(
        error.to_string().contains("Log#0 is a `Log`, and the caller asks for a `Relay`"),
        "{error}"
    );
    for (spawn, text) in [
        (Log::spawn().name(""), "1 to 256 bytes"),
        (Log::spawn().name("x".repeat(257)), "1 to 256 bytes"),
        (Log::spawn().detached(), "need a name()"),
    ] {
        let error = spawn.await.unwrap_err();
        assert!(error.to_string().contains(text), "{error}");
    }
}
