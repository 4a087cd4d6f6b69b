//! What waits on a process that is killed, and what it held.

use rustix::process::Signal;
use stayput::{DeathCause, Error};

use crate::cast::{Log, MIB, Relay};
use crate::support::{Gate, is_running, promptly, signal, until_empty, until_gone, until_stats};

#[track_caller]
fn assert_died<T: std::fmt::Debug>(result: stayput::Result<T>, expected: &DeathCause, ran: bool) {
    match result {
        Err(Error::Died { actor, cause, may_have_run, .. }) => {
            assert_eq!((&*actor, &cause, may_have_run), ("Log#0", expected, ran));
        }
        other => panic!("expected a death, got {other:?}"),
    }
}

#[stayput::test]
async fn kill_9_fails_running_queued_and_dependent_calls() {
    let (victim, gate) = (Log::spawn().await.unwrap(), Gate::new());
    let (second, third) = (Log::spawn().await.unwrap(), Log::spawn().await.unwrap());
    let pid = victim.pid().await.unwrap();
    let (running, queued) = (victim.push_after(gate.path(), 1), victim.push(2));
    let dependents =
        [second.push(&running), second.push(&queued), third.push(second.push(&queued))];
    let behind = second.push(3);
    gate.until_reached().await;
    signal(pid, Signal::KILL);

    for call in [running, queued].into_iter().chain(dependents) {
        assert_died(promptly(call).await, &DeathCause::Signal(9), true);
    }
    assert_died(promptly(victim.push(4)).await, &DeathCause::Signal(9), false);
    assert_died(promptly(stayput::store_stats(&victim)).await, &DeathCause::Signal(9), true);
    assert_eq!(promptly(behind).await, Ok(3));
    assert_eq!(promptly(second.entries()).await.unwrap(), [3]);
}

#[stayput::test]
async fn kill_ends_a_busy_actor_at_once_and_may_be_repeated() {
    let (log, gate) = (Log::spawn().await.unwrap(), Gate::new());
    let pid = log.pid().await.unwrap();
    let running = log.push_after(gate.path(), 1);
    gate.until_reached().await;

    promptly(stayput::kill(&log)).await;
    assert!(!is_running(pid));
    assert_died(promptly(running).await, &DeathCause::Killed, true);
    promptly(stayput::kill(&log)).await;
    assert_died(promptly(log.push(2)).await, &DeathCause::Killed, false);
}

#[stayput::test]
async fn a_killed_actors_objects_are_lost_but_tensors_already_fetched_stay_valid() {
    let log = Log::spawn().await.unwrap();
    let unfetched = log.ones(MIB);
    let fetched = promptly(log.ones(MIB)).await.unwrap();
    promptly(stayput::kill(&log)).await;
    assert_died(promptly(unfetched).await, &DeathCause::Killed, true);
    assert!(fetched.as_bytes().unwrap() == vec![1; MIB]);
}

#[stayput::test]
async fn a_killed_actors_holds_are_released() {
    let (source, victim, gate) =
        (Log::spawn().await.unwrap(), Log::spawn().await.unwrap(), Gate::new());
    let pid = victim.pid().await.unwrap();
    victim.push_after(gate.path(), 0);
    victim.push_len(source.ones(MIB));
    until_stats(&source, |stats| stats.holders.keys().eq(["Log#1"])).await;
    signal(pid, Signal::KILL);
    until_empty(&source).await;
}

#[stayput::test]
async fn an_actor_stops_when_the_only_holder_of_its_handle_is_killed() {
    let parent = Relay::spawn().await.unwrap();
    let child = promptly(parent.start()).await.unwrap();
    assert!(is_running(child));
    signal(parent.pid().await.unwrap(), Signal::KILL);
    until_gone(child).await;
}

#[derive(Default)]
struct Quitter;

#[stayput::actor]
impl Quitter {
    fn exit(&self, code: i32) {
        std::process::exit(code);
    }

    async fn kill_self(&self) -> stayput::Result<()> {
        stayput::kill(&stayput::this::<QuitterHandle>()?).await;
        Ok(())
    }
}

#[stayput::test]
async fn an_actor_that_ends_its_own_process_is_reported_with_the_cause() {
    let cause = |result| match result {
        Err(Error::Died { cause, .. }) => cause,
        other => panic!("expected a death, got {other:?}"),
    };
    for code in [0, 3] {
        let actor = Quitter::spawn().await.unwrap();
        assert_eq!(cause(promptly(actor.exit(code)).await), DeathCause::Exited(code));
    }
    let actor = Quitter::spawn().await.unwrap();
    assert_eq!(cause(promptly(actor.kill_self()).await), DeathCause::Killed);
}
