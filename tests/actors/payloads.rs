//! Arguments and results that are large, that use all of serde, or that are made of many refs.

use std::collections::BTreeMap;

use rustix::process::Signal;
use serde_json::{Value, json};
use stayput::prelude::*;
use stayput::{put, try_join_all};

use crate::cast::Log;
use crate::support::{Gate, promptly, signal, stats, until_stats};

const LARGE_BYTES: usize = 100_000_000;

fn large_text() -> String {
    "0123456789".repeat(LARGE_BYTES / 10)
}

#[derive(Default)]
struct Echo;

#[stayput::actor(unordered)]
impl Echo {
    fn text(&self, text: String) -> String {
        text
    }

    fn large(&self) -> String {
        large_text()
    }

    fn len(&self, text: &str) -> usize {
        text.len()
    }

    fn request(&self, request: Request) -> Request {
        request
    }

    fn gathered(
        &self,
        all: &[u32],
        one: Option<()>,
        halves: Halves,
    ) -> (Vec<u32>, Option<()>, Halves) {
        (all.to_vec(), one, halves)
    }
}

#[stayput::test]
async fn an_argument_and_a_result_of_100_mb_work_and_stay_off_the_link_that_calls_share() {
    let echo = Echo::spawn().await.unwrap();
    let text = large_text();
    assert!(promptly(echo.text(&text)).await.unwrap() == text);
    let stats = stats(&echo).await;
    assert!(stats.link_sent_bytes + stats.link_received_bytes < 1_000_000, "{stats:#?}");
}

#[stayput::test]
async fn a_small_call_passes_one_whose_large_argument_has_not_come() {
    let (producer, echo) =
        (Echo::spawn().await.unwrap(), Echo::spawn().transport("stream").await.unwrap());
    let large = producer.large();
    promptly(stayput::wait([large.clone()], 1, None)).await;
    let pid = stats(&producer).await.pid;

    signal(pid, Signal::STOP);
    let len = echo.len(&large);
    until_stats(&echo, |stats| stats.objects == 1).await;
    assert_eq!(promptly(echo.len("small")).await, Ok(5));
    signal(pid, Signal::CONT);
    assert_eq!(promptly(len).await, Ok(LARGE_BYTES));
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Request {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    user: Option<String>,
    #[serde(flatten)]
    source: Source,
    parts: Vec<Part>,
    #[serde(flatten)]
    rest: BTreeMap<String, Value>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Source {
    Given { embedding: Tensor, address: std::net::IpAddr },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type")]
enum Part {
    Image(Tensor),
    Later(ObjectRef<u32>),
    Tool(EchoHandle),
    Any { content: Content },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Content {
    Json(Value),
    Ref(ObjectRef<u32>),
    Tensor(Tensor),
}

#[stayput::test]
async fn every_kind_of_serde_type_travels_with_tensors_refs_and_handles_inside() {
    let (echo, seven) = (Echo::spawn().await.unwrap(), put(7).unwrap());
    let tensor = |seed: u8| Tensor::full(&[3], seed).unwrap();
    let part = |at: u8| match at % 6 {
        0 => Part::Image(tensor(at)),
        1 => Part::Later(seven.clone()),
        2 => Part::Tool(echo.clone()),
        3 => Part::Any { content: Content::Tensor(tensor(at)) },
        4 => Part::Any { content: Content::Ref(seven.clone()) },
        _ => Part::Any { content: Content::Json(json!({"n": [at, -1, 0.5, null]})) },
    };
    for (user, parts) in [(None, 6), (Some("me".to_owned()), 200)] {
        let request = Request {
            user,
            source: Source::Given { embedding: tensor(9), address: [10, 0, 0, 1].into() },
            parts: (0..parts).map(part).collect(),
            rest: [("stop".to_owned(), json!(["\n"]))].into(),
        };
        assert_eq!(promptly(echo.request(&request)).await, Ok(request));
    }
}

/// The macro cannot see that it is a list.
type Halves = Vec<bf16>;

#[stayput::test]
#[allow(clippy::needless_borrows_for_generic_args)]
async fn lists_and_options_of_refs_stand_for_their_values_finished_or_not() {
    let (log, gate) = (Log::spawn().await.unwrap(), Gate::new());
    let echo = Echo::spawn().max_restarts(1).await.unwrap();
    let refs = vec![log.push_after(gate.path(), 1), put(2).unwrap(), log.push(3)];
    let gathered = echo.gathered(&refs, Some(put(()).unwrap()), vec![put(bf16::ONE).unwrap()]);
    gate.open();
    assert_eq!(promptly(gathered).await, Ok((vec![1, 2, 3], Some(()), vec![bf16::ONE])));
    assert_eq!(try_join_all(&refs).await, Ok(vec![1, 2, 3]));

    // With no type to go by, these are still values.
    let nothing = Ok((vec![], None, vec![]));
    assert_eq!(echo.gathered(vec![], None, &Vec::new()).await, nothing);
    assert_eq!(echo.gathered(&refs[..0], None::<ObjectRef<()>>, &[]).await, nothing);

    let (shut, other) = (Gate::new(), Log::spawn().await.unwrap());
    let mut refs = vec![other.push_after(shut.path(), 0); 100];
    refs.push(log.fail_after(gate.path()));
    for error in [
        promptly(try_join_all(&refs)).await.unwrap_err(),
        promptly(echo.gathered(refs.split_off(99), None, vec![])).await.unwrap_err(),
    ] {
        assert!(error.to_string().contains("the disk is full"), "{error}");
    }
}
