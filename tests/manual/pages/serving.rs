use std::time::Duration;

use stayput::Pool;
use stayput::prelude::*;

mod program {
    example!(1);
}

mod streams {
    use stayput::Yield;

    type Token = String;

    #[derive(Default)]
    struct Model {
        position: usize,
    }

    impl Model {
        fn next_token(&mut self, prompt: &str) -> Option<Token> {
            self.position += 1;
            prompt.split(' ').nth(self.position - 1).map(Token::from)
        }
    }

    example!(2);

    #[stayput::test]
    async fn the_stream_runs_to_its_end() -> stayput::Result<()> {
        let model = Model::spawn().await?;
        example!(3);
        let model = Model::spawn().await?;
        let (mut stream, mut words) = (model.generate("Once upon"), Vec::new());
        while let Some(word) = stream.next().await {
            words.push(word?.await?);
        }
        assert_eq!(words, ["Once", "upon"]);
        Ok(())
    }
}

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
struct Checker;

#[stayput::actor]
impl Checker {
    #[stayput(batch = 32, batch_wait_ms = 5)]
    fn check(&mut self, texts: Vec<String>) -> Vec<Result<usize, Refusal>> {
        texts
            .iter()
            .map(|text| if text.is_empty() { Err(Refusal::Empty) } else { Ok(text.len()) })
            .collect()
    }
}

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
    let (checker, front) = (Checker::spawn().await?, Front::spawn().await?);
    assert_eq!(checker.check("hello").await?, 5);
    example!(4);
    example!(5);
    assert!(matches!(answer, Err(stayput::Error::Deadline { .. })));
    Ok(())
}

#[derive(Default)]
struct Parrot;

example!(6);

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
    example!(7);
    assert!(same == Some(model) && answer.starts_with("a prefix, and more"));
    Ok(())
}

struct Decoder(String);

#[stayput::actor]
impl Decoder {
    fn new(weights: String) -> Self {
        Self(weights)
    }

    fn weights(&self) -> String {
        self.0.clone()
    }
}

#[stayput::test]
async fn the_old_handle_leads_to_the_new_actor() -> stayput::Result<()> {
    let old = Decoder::spawn("weights-1").replace("decoder").await?;
    example!(8);
    assert_eq!(old.weights().await?, "weights-2");
    Ok(())
}
