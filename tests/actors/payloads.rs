//! Arguments and results that are large, or that use serde in ways that the wire cannot carry.

use std::collections::BTreeMap;
use std::fmt::Debug;

use rustix::process::Signal;
use stayput::Error;
use stayput::prelude::*;

use crate::support::{promptly, signal, stats, until_stats};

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

    fn flattened(&self, value: Flattened) -> Flattened {
        value
    }

    fn untagged(&self, value: Untagged) -> Untagged {
        value
    }

    fn sparse(&self, value: Sparse) -> Sparse {
        value
    }

    fn make_sparse(&self) -> Sparse {
        Sparse { first: None, second: 1, third: 0 }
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Flattened {
    id: u32,
    #[serde(flatten)]
    rest: BTreeMap<String, u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Untagged {
    Number(u32),
    Text(String),
}

/// With `first` left out, plain postcard would read `second` and `third` as `Some(third)`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Sparse {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    first: Option<u8>,
    second: u8,
    third: u8,
}

async fn assert_refused<T>(call: ObjectRef<T>, feature: &str)
where
    T: Debug + serde::de::DeserializeOwned + 'static,
{
    match promptly(call).await {
        Err(Error::Codec(error)) => {
            assert_eq!(error.type_name(), std::any::type_name::<T>());
            assert!(error.reason().contains(feature), "{error}");
        }
        other => panic!("{feature}: {other:?}"),
    }
}

#[stayput::test]
async fn serde_features_that_the_wire_cannot_carry_give_an_error_that_names_the_type() {
    let echo = Echo::spawn().await.unwrap();
    let flattened = Flattened { id: 1, rest: [("a".to_owned(), 2)].into() };
    assert_refused(echo.flattened(flattened), "flatten").await;
    for untagged in [Untagged::Number(1), Untagged::Text("a".into())] {
        assert_refused(echo.untagged(untagged), "untagged").await;
    }
    let sparse = Sparse { first: None, second: 1, third: 0 };
    assert_refused(echo.sparse(&sparse), "skip_serializing_if").await;
    assert_refused(echo.make_sparse(), "skip_serializing_if").await;

    let dense = Sparse { first: Some(3), second: 1, third: 0 };
    assert_eq!(promptly(echo.sparse(&dense)).await, Ok(dense));
}
