//! GPT-2 cut into stages, an actor each. Every request is a micro-batch, and all are in flight at
//! once. With `--train` the stages train a small network instead; see `train.rs`.
//!
//! ```text
//! $ cargo run --release --features candle --example pipeline -- --stages 3 --tokens 7 --json
//! {"tokens": [284, 779, 262, 1366, 12, 15808, 3164], "text": " to use the data-driven approach"}
//! ```

#[path = "../gpt2/mod.rs"]
mod gpt2;
mod train;

use std::ops::Range;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;
use futures::future::try_join_all;
use gpt2::{Gpt2, ModelFile, Options};
use stayput::candle::to_candle;
use stayput::pipeline::{Backend, Message, Pipeline};

/// Runs GPT-2, or trains a small network, on a pipeline of actors.
#[derive(Parser)]
struct Command {
    #[command(flatten)]
    options: Options,
    /// How many actors share the layers
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..))]
    stages: u8,
    /// What carries the messages
    #[arg(long, default_value = "calls", value_parser = ["calls", "group"])]
    backend: String,
    /// Train a small network, and compare its loss with that of one process
    #[arg(long)]
    train: bool,
}

impl Command {
    fn backend(&self) -> Backend {
        if self.backend == "group" { Backend::Group } else { Backend::Calls }
    }

    /// Each stage's share of the layers.
    fn shares(&self, layers: usize) -> Result<Vec<Range<usize>>> {
        let stages = usize::from(self.stages);
        ensure!(stages <= layers, "the model has {layers} layers, too few for {stages} stages");
        Ok((0..stages).map(|k| k * layers / stages..(k + 1) * layers / stages).collect())
    }
}

struct Stage(Gpt2);

#[stayput::actor]
impl Stage {
    fn new(file: ModelFile, layers: Range<usize>) -> Result<Self> {
        Ok(Self(Gpt2::load(file, layers)?))
    }

    fn is_on_gpu(&self) -> bool {
        self.0.device.is_cuda()
    }

    /// Tokens go from the last stage to the first, and activations from each to the next. The last
    /// stage returns every request's new tokens.
    async fn generate(
        &self,
        pipeline: Pipeline,
        prompts: Vec<Vec<u32>>,
        count: usize,
    ) -> Result<Vec<Vec<u32>>> {
        let (model, rank) = (&self.0, pipeline.rank()?);
        let is_last = rank + 1 == pipeline.size();
        let mut caches = vec![model.empty_cache()?; prompts.len()];
        let mut answers = vec![Vec::new(); prompts.len()];
        for (tag, prompt) in (0..).zip(&prompts).filter(|_| is_last) {
            pipeline.send(0, Message::new("tokens", tag).args(prompt)).await?;
        }
        for _ in 0..prompts.len() * count {
            let received = pipeline.recv(if rank == 0 { "tokens" } else { "activations" }).await?;
            let tag = received.header.tag();
            let (cache, answer) = (&mut caches[tag as usize], &mut answers[tag as usize]);
            let input = match rank {
                0 => model.embed(&received.header.args::<Vec<u32>>()?, cache)?,
                _ => to_candle(&received.tensors[0], &model.device)?,
            };
            let output = model.forward(input, cache)?;
            if is_last {
                let token = model.next_token(&output)?;
                answer.push(token);
                if answer.len() < count {
                    pipeline.send(0, Message::new("tokens", tag).args(&vec![token])).await?;
                }
            } else {
                let message = Message::new("activations", tag).tensors([gpt2::to_device(&output)?]);
                pipeline.send(rank + 1, message).await?;
            }
        }
        Ok(answers)
    }
}

async fn generate(command: &Command) -> Result<()> {
    let (options, job) = (&command.options, command.options.job().await?);
    let spawn = |layers| options.place(Stage::spawn(&job.model, layers), command.stages.into());
    let shares = command.shares(job.model.config.n_layer)?;
    let stages = try_join_all(shares.into_iter().map(|layers| spawn(layers).into_future())).await?;
    let pipeline =
        Pipeline::of(&stages).backend(command.backend()).capacity(job.prompts.len()).await?;

    let count = usize::from(options.tokens);
    let running = stages.iter().map(|stage| stage.generate(&pipeline, &job.prompts, count));
    let mut answers = try_join_all(running.map(IntoFuture::into_future)).await?;
    for tokens in answers.pop().expect("there is a stage") {
        job.print(&tokens)?;
    }
    let last = &stages[stages.len() - 1];
    gpt2::report(last, last.is_on_gpu()).await
}

#[stayput::main]
async fn main() -> ExitCode {
    let command = Command::parse();
    gpt2::exit_code(if command.train {
        train::run(&command).await
    } else {
        generate(&command).await
    })
}
