//! GPT-2 served by two actors: one runs the prompt and returns the KV cache, and the other decodes
//! from it. With `--requests N` the caches are in page pools; see `paged.rs`.
//!
//! ```text
//! $ cargo run --release --features candle --example prefill_decode -- --tokens 7 --json
//! {"tokens": [284, 779, 262, 1366, 12, 15808, 3164], "text": " to use the data-driven approach"}
//! ```

#[path = "../gpt2/mod.rs"]
mod gpt2;
mod paged;

use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use gpt2::{Gpt2, Job, ModelFile, Options};
use stayput::candle::{Candle, candle_core};
use stayput::prelude::*;

/// A prompt is run this many tokens at a time, which is also the size of a page. So the cache of a
/// prefix has the same bits whatever follows it.
const CHUNK_TOKENS: usize = 8;

/// Runs GPT-2's prompts in one actor and its decoding in another.
#[derive(Parser)]
struct Command {
    #[command(flatten)]
    options: Options,
    /// Fail unless one process gives the same tokens on the CPU
    #[arg(long, conflicts_with = "requests")]
    check: bool,
}

#[derive(Serialize, Deserialize)]
struct Prefilled {
    first_token: u32,
    cache: Candle,
}

/// Adds tokens to the cache, and gives the one that comes next.
fn advance(model: &Gpt2, tokens: &[u32], cache: &mut candle_core::Tensor) -> Result<u32> {
    let mut output = None;
    for chunk in tokens.chunks(CHUNK_TOKENS) {
        output = Some(model.forward(model.embed(chunk, cache)?, cache)?);
    }
    model.next_token(&output.expect("there is a token"))
}

struct Server(Gpt2);

#[stayput::actor]
impl Server {
    fn new(file: ModelFile) -> Result<Self> {
        let layers = 0..file.config.n_layer;
        Ok(Self(Gpt2::load(file, layers)?))
    }

    fn prefill(&self, prompt: Vec<u32>) -> Result<Prefilled> {
        let mut cache = self.0.empty_cache()?;
        let first_token = advance(&self.0, &prompt, &mut cache)?;
        Ok(Prefilled { first_token, cache: gpt2::to_device(&cache)?.into() })
    }

    fn decode(&self, prefilled: Prefilled, count: usize) -> Result<Vec<u32>> {
        let mut cache = prefilled.cache.into_candle(&self.0.device)?;
        let mut tokens = vec![prefilled.first_token];
        while tokens.len() < count {
            tokens.push(advance(&self.0, &tokens[tokens.len() - 1..], &mut cache)?);
        }
        Ok(tokens)
    }

    fn is_on_gpu(&self) -> bool {
        self.0.device.is_cuda()
    }
}

async fn serve(options: &Options, job: &Job, check: bool) -> Result<()> {
    let server = || options.place(Server::spawn(&job.model), 2).into_future();
    let (prefiller, decoder) = tokio::try_join!(server(), server())?;
    let (count, alone) =
        (usize::from(options.tokens), check.then(|| Server::new(job.model.clone())));
    let alone = alone.transpose()?;
    for prompt in &job.prompts {
        let started = Instant::now();
        let prefilled = prefiller.prefill(prompt); // the cache does not pass through the driver
        let tokens = decoder.decode(prefilled, count).await?;
        let time = started.elapsed();
        job.print(&tokens)?;
        if let Some(alone) = &alone {
            let expected = alone.decode(alone.prefill(prompt.clone())?, count)?;
            ensure!(tokens == expected, "one process gives {expected:?} on the CPU");
            eprintln!("checked: {count} tokens in {time:.1?}, the same as on the CPU");
        }
    }
    gpt2::report(&decoder, decoder.is_on_gpu()).await
}

async fn run(Command { options, check }: Command) -> Result<()> {
    let job = options.job().await?;
    match options.requests {
        Some(_) => paged::serve(&options, &job).await,
        None => serve(&options, &job, check).await,
    }
}

#[stayput::main]
async fn main() -> ExitCode {
    gpt2::exit_code(run(Command::parse()).await)
}
