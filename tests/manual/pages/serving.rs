use std::time::Duration;

use stayput::Pool;
use stayput::prelude::*;

#[derive(Debug, Serialize, Deserialize)]
enum Refusal {
    Empty,
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the text is empty")
    }
}

impl std::error::Error for Refusal {}

#[derive(Default)]
struct Embedder;

example!(1);

#[derive(Default)]
struct Front;

#[stayput::actor]
impl Front {
    async fn ask(&self, question: String) {
        std::future::pending().await
    }
}

#[stayput::test]
async fn a_batch_answers_each_call_and_a_deadline_ends_one() -> stayput::Result<()> {
    let (embedder, front) = (Embedder::spawn().await?, Front::spawn().await?);
    assert_eq!(embedder.embed("hello").await?, 5);
    example!(2);
    example!(3);
    assert!(matches!(answer, Err(stayput::Error::Deadline { .. })));
    Ok(())
}

#[derive(Default)]
struct Parrot;

example!(4);

#[derive(Default)]
struct Oracle;

#[stayput::actor(implements(Model))]
impl Oracle {}

impl Model for Oracle {
    fn answer(&mut self, prompt: String) -> String {
        prompt + "?"
    }
}

#[stayput::test]
async fn two_types_share_a_handle() -> stayput::Result<()> {
    example!(5);
    assert!(same == Some(model) && answer.starts_with("a prefix, and more"));
    Ok(())
}
