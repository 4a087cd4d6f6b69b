//! A method's `Err` or panic, at the caller and at the calls that depend on it.

use stayput::{DeathCause, Error, TensorError};

use crate::cast::{Log, MIB, Relay, pass_async};
use crate::support::{Gate, promptly, until_gone, until_stats};

#[stayput::test]
async fn an_err_reaches_the_caller_and_every_dependent_call_and_the_actor_lives() {
    let (source, gate) = (Log::spawn().await.unwrap(), Gate::new());
    let (second, third) = (Log::spawn().await.unwrap(), Log::spawn().await.unwrap());
    let failed = source.fail_after(gate.path());
    let dependents = [source.push(&failed), second.push(&failed), third.push(second.push(&failed))];
    gate.open();

    let error = promptly(&failed).await.unwrap_err();
    let Error::Method { actor, method, cause, .. } = &error else { panic!("{error:?}") };
    assert_eq!([actor, method, cause], ["Log#0", "fail_after", "cannot save: the disk is full"]);
    for dependent in dependents.into_iter().chain([third.push(&failed)]) {
        assert_eq!(promptly(dependent).await.unwrap_err(), error);
    }
    for log in [source, second, third] {
        assert_eq!(promptly(log.entries()).await, Ok(vec![]), "no dependent call ran");
    }
}

#[stayput::test]
async fn a_panic_reaches_the_caller_with_its_message_and_place_and_ends_the_actor() {
    let (log, gate) = (Log::spawn().await.unwrap(), Gate::new());
    let pid = log.pid().await.unwrap();
    let (panicked, queued) = (log.panic_after(gate.path()), log.push(1));
    gate.open();

    let error = promptly(panicked).await.unwrap_err();
    let Error::Panic { actor, method, message, location, .. } = &error else { panic!("{error:?}") };
    assert_eq!([actor, method, message], ["Log#0", "panic_after", "0 entries are too few"]);
    assert!(location.starts_with("tests/actors/cast.rs:"), "{location}");

    for call in [queued, log.push(2)] {
        match promptly(call).await {
            Err(Error::Died { cause, .. }) => {
                assert_eq!(cause, DeathCause::Panicked(error.to_string()))
            }
            other => panic!("the actor outlived its panic: {other:?}"),
        }
    }
    until_gone(pid).await;
}

#[stayput::test]
async fn a_panic_flows_on_to_the_calls_that_wait_for_its_result() {
    let (source, consumer, gate) =
        (Log::spawn().await.unwrap(), Log::spawn().await.unwrap(), Gate::new());
    let panicked = source.panic_after(gate.path());
    let dependent = consumer.push(&panicked);
    until_stats(&source, |stats| stats.fetches == 1).await;
    gate.open();

    let error = promptly(dependent).await.unwrap_err();
    assert!(matches!(error, Error::Panic { .. }), "{error:?}");
    assert_eq!(promptly(&panicked).await.unwrap_err(), error);
    assert_eq!(promptly(consumer.push(&panicked)).await.unwrap_err(), error);
    assert_eq!(promptly(consumer.push(1)).await, Ok(1));
}

#[stayput::test]
async fn an_error_that_a_method_passes_up_keeps_its_first_cause_in_the_text() {
    let (log, relay) = (Log::spawn().await.unwrap(), Relay::spawn().await.unwrap());
    stayput::kill(&log).await;
    // This one may be sent before the relay has heard, and its error then names its result too.
    promptly(relay.push(&log, 1)).await.unwrap_err();
    let error = promptly(relay.push(&log, 1)).await.unwrap_err();
    assert_eq!(error.to_string(), "Relay#0.push failed: Log#0 is gone: it was killed on request");
}

#[derive(Default)]
struct Faulty;

#[stayput::actor(lane(side, limit = 2))]
impl Faulty {
    fn fail_with(&self, len: usize) -> Result<(), String> {
        Err("é".repeat(len))
    }

    fn allocate(&self, len: usize) -> Option<TensorError> {
        stayput::Tensor::full(&[len], 1u8).err()
    }

    #[stayput(lane = side)]
    async fn wait(&self, gate: std::path::PathBuf) {
        pass_async(gate).await;
    }

    #[stayput(lane = side)]
    async fn panic_with_a_number(&self) {
        tokio::task::yield_now().await;
        std::panic::panic_any(7);
    }
}

#[stayput::test]
async fn a_huge_error_text_is_cut_short() {
    let actor = Faulty::spawn().await.unwrap();
    let error = promptly(actor.fail_with(20 * MIB)).await.unwrap_err();
    let Error::Method { cause, .. } = error else { panic!("{error:?}") };
    assert!(cause.starts_with("ééé") && cause.ends_with('…') && cause.len() < MIB);
}

#[stayput::test]
async fn a_panic_on_a_user_lane_ends_the_calls_that_run_beside_it() {
    let (actor, gate) = (Faulty::spawn().await.unwrap(), Gate::new());
    let beside = actor.wait(gate.path());
    gate.until_reached().await;
    let error = promptly(actor.panic_with_a_number()).await.unwrap_err();
    assert!(
        matches!(&error, Error::Panic { location, .. } if location.starts_with(file!())),
        "{error}"
    );
    let error = promptly(beside).await.unwrap_err();
    assert!(matches!(error, Error::Died { cause: DeathCause::Panicked(_), .. }), "{error:?}");
}

#[stayput::test]
async fn an_allocation_past_the_memory_limit_is_an_error_and_the_actor_lives() {
    let actor = Faulty::spawn().memory_limit_bytes(16 * MIB as u64).await.unwrap();
    let error = promptly(actor.allocate(17 * MIB)).await.unwrap();
    assert!(matches!(error, Some(TensorError::OutOfMemory { .. })), "{error:?}");
    assert_eq!(promptly(actor.allocate(8 * MIB)).await, Ok(None));
}

#[stayput::test]
async fn an_allocation_past_the_machines_memory_is_an_error() {
    let actor = Faulty::spawn().await.unwrap();
    let error = promptly(actor.allocate(1 << 45)).await.unwrap();
    assert!(matches!(error, Some(TensorError::OutOfMemory { .. })), "{error:?}");
}

#[stayput::test]
async fn an_argument_past_the_memory_limit_fails_its_call_alone() {
    let log = Log::spawn().transport("stream").memory_limit_bytes(4 * MIB as u64).await.unwrap();
    let source = Log::spawn().await.unwrap();
    let error = promptly(log.push_len(source.ones(8 * MIB))).await.unwrap_err();
    assert!(matches!(error, Error::Tensor(TensorError::OutOfMemory { .. })), "{error:?}");
    assert_eq!(promptly(log.push_len(source.ones(MIB))).await, Ok(MIB as u32));
}

#[derive(Default)]
struct Boxer;

#[stayput::actor]
impl Boxer {
    fn sendable(&self) -> std::result::Result<(), stayput::BoxError> {
        Err("sendable".into())
    }

    fn plain(&self) -> std::result::Result<(), Box<dyn std::error::Error>> {
        Err("plain".into())
    }
}

#[stayput::test]
async fn either_kind_of_boxed_error_reaches_the_caller() {
    let boxer = Boxer::spawn().await.unwrap();
    assert_eq!(
        boxer.sendable().await.unwrap_err().to_string(),
        "Boxer#0.sendable failed: sendable"
    );
    assert_eq!(boxer.plain().await.unwrap_err().to_string(), "Boxer#0.plain failed: plain");
}

#[derive(Debug, PartialEq, thiserror::Error, serde::Serialize, serde::Deserialize)]
enum Refusal {
    #[error("{tokens} tokens are too many")]
    TooLong { tokens: usize },
    #[error("it is odd")]
    Odd(String),
}

#[derive(Debug, PartialEq, serde::Deserialize)]
enum LookAlike {
    TooLong { tokens: usize },
}

struct Picky;

#[stayput::actor]
impl Picky {
    fn new(tokens: usize) -> Result<Self, Refusal> {
        if tokens > 0 { Err(Refusal::TooLong { tokens }) } else { Ok(Self) }
    }

    fn refuse(&self, text_len: usize) -> Result<usize, Refusal> {
        Err(Refusal::Odd("x".repeat(text_len)))
    }

    async fn ask(&self, other: PickyHandle) -> stayput::Result<usize> {
        other.refuse(1).await
    }
}

#[stayput::test]
async fn an_error_of_a_serde_type_comes_back_as_that_type() {
    let refused = Picky::spawn(9).await.unwrap_err();
    assert_eq!(refused.returned(), Some(Refusal::TooLong { tokens: 9 }));
    assert_eq!(refused.returned::<LookAlike>(), None);

    let (front, back) = (Picky::spawn(0).await.unwrap(), Picky::spawn(0).await.unwrap());
    for call in [back.refuse(1), front.ask(&back), front.refuse(back.refuse(1))] {
        assert_eq!(call.await.unwrap_err().returned(), Some(Refusal::Odd("x".into())));
    }
    let huge = back.refuse(MIB).await.unwrap_err();
    assert_eq!(
        (huge.returned::<Refusal>(), &*huge.to_string()),
        (None, "Picky#2.refuse failed: it is odd")
    );
}
