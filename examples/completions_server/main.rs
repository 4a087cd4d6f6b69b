//! GPT-2 over HTTP as OpenAI's `/v1/completions`, on prefill and decode actors.
//!
//! ```text
//! $ cargo run --release --features candle --example completions_server
//! $ curl 127.0.0.1:8000/v1/completions --json '{"prompt": "1, 2, 3,", "temperature": 0}'
//! ```
//!
//! Under `stayput run`, another build of it with `--replace-decoder` upgrades the server as it serves.

mod decode;
#[allow(dead_code, unused_imports, reason = "the other examples' flags are not this one's")]
#[path = "../gpt2/mod.rs"]
mod gpt2;
mod http;
mod openai;
mod prefill;

use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use decode::Decoder;
use prefill::Prefiller;
use stayput::Pool;

/// The decoder's name in the cluster.
const DECODER: &str = "decoder";

/// Serves GPT-2 as OpenAI's /v1/completions.
#[derive(Parser)]
struct Command {
    /// A Hugging Face id, or a folder with model.safetensors, config.json and tokenizer.json
    #[arg(long, default_value = "openai-community/gpt2")]
    model: String,
    /// Where to listen. Anyone who can reach it may use it
    #[arg(long, default_value = "127.0.0.1:8000")]
    listen: SocketAddr,
    /// How many actors run prompts
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..))]
    prefillers: u8,
    /// How many pages of 16 tokens the decoder has
    #[arg(long, default_value_t = 256)]
    pages: usize,
    /// A request is given up after this long, with all the calls that it has led to
    #[arg(long, default_value_t = 300_000)]
    timeout_ms: u64,
    /// Serve nothing, and put this build's decoder in the place of the cluster's
    #[arg(long)]
    replace_decoder: bool,
}

async fn run(command: Command) -> Result<()> {
    let (model, tokenizer) = gpt2::load(&command.model).await?;
    let tokenizer = tokenizer.context("this needs a model that has a tokenizer")?;
    let decoder = Decoder::spawn(&model, command.pages).max_restarts(u32::MAX).upcast();
    if command.replace_decoder {
        decoder.replace(DECODER).detached().await?;
        return Ok(());
    }
    let prefillers = Pool::new(command.prefillers.into(), move || {
        Prefiller::spawn(&model).max_restarts(u32::MAX)
    });
    let (prefillers, decoder) = tokio::try_join!(prefillers, decoder.get_or_create(DECODER))?;

    let listener = tokio::net::TcpListener::bind(command.listen).await;
    let listener = listener.with_context(|| format!("cannot listen on {}", command.listen))?;
    println!("serving at http://{}/v1", listener.local_addr()?);
    let (model, timeout) = (command.model, Duration::from_millis(command.timeout_ms));
    let server = http::Server { model, tokenizer, prefillers, decoder, timeout };
    Ok(axum::serve(listener, server.routes()).await?)
}

#[stayput::main]
async fn main() -> ExitCode {
    gpt2::exit_code(run(Command::parse()).await)
}
