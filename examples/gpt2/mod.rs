//! What the GPT-2 examples share: their flags, the tokenizer and the model.

mod device;
#[path = "../weight_sync/model.rs"]
mod files;
mod model;
mod seeded;

use std::collections::BTreeSet;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
pub use device::compute_device;
use model::Config;
#[allow(unused_imports, reason = "one example uses `append`")]
pub use model::{Gpt2, ModelFile, append};
use stayput::candle::{candle_core, from_candle};
use stayput::{ActorHandle, Device, ObjectRef, Spawn, Tensor};
use tokenizers::Tokenizer;

#[derive(clap::Args)]
pub struct Options {
    /// A Hugging Face id, a folder with model.safetensors, config.json and tokenizer.json, or
    /// `random` for GPT-2's shape with weights from a seed
    #[arg(long, default_value = "openai-community/gpt2")]
    model: String,
    /// The text to continue; give it again for more prompts
    #[arg(long, default_value = "The quickest way to move data is", allow_hyphen_values = true)]
    prompt: Vec<String>,
    /// How many tokens to add to each, always the likeliest
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u16).range(1..))]
    pub tokens: u16,
    /// Serve this many requests at once, taking the prompts in turn
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=10_000))]
    pub requests: Option<u16>,
    /// Print a line of JSON for each request
    #[arg(long)]
    json: bool,
    /// cpu, or cuda to put every actor on a share of one GPU, where it computes too if this was
    /// built with the feature `cuda`
    #[arg(long, default_value = "cpu")]
    device: String,
    /// Fetch with this transport alone: shm, cuda-ipc, nixl or stream [default: the best that works]
    #[arg(long)]
    transport: Option<String>,
}

/// The model and the requests that the options name.
pub struct Job {
    pub model: ModelFile,
    pub prompts: Vec<Vec<u32>>,
    /// With none, a token is a byte of the prompt, and is printed as its number.
    tokenizer: Option<Tokenizer>,
    json: bool,
}

impl Options {
    /// Gives one of `actors` actors its device and its transport.
    pub fn place<H: ActorHandle>(&self, spawn: Spawn<H>, actors: usize) -> Spawn<H> {
        let spawn = spawn.accelerator(&self.device, 1.0 / actors as f64);
        self.transport.iter().fold(spawn, |spawn, name| spawn.transport(name))
    }

    pub async fn job(&self) -> Result<Job> {
        let (model, tokenizer) = load(&self.model).await?;
        let encode = |text: &String| {
            let ids = match &tokenizer {
                Some(it) => it.encode(&**text, false).map_err(|e| anyhow!(e))?.get_ids().to_vec(),
                None => text.bytes().map(u32::from).collect(),
            };
            let (len, limit) = (ids.len() + usize::from(self.tokens), model.config.n_positions);
            ensure!(!ids.is_empty(), "a prompt is empty; give it at least one token");
            ensure!(
                len <= limit,
                "a prompt and --tokens make {len} tokens; the model takes {limit}"
            );
            Ok(ids)
        };
        let prompts = self.prompt.iter().map(encode).collect::<Result<Vec<_>>>()?;
        let requests = self.requests.map_or(prompts.len(), usize::from);
        let prompts = prompts.into_iter().cycle().take(requests).collect();
        Ok(Job { model, prompts, tokenizer, json: self.json })
    }
}

/// The model that `--model` names, and its tokenizer.
pub async fn load(name: &str) -> Result<(ModelFile, Option<Tokenizer>)> {
    if name == "random" {
        return Ok((ModelFile { config: Config::GPT2, weights: None }, None));
    }
    let read = async |file| {
        let path = files::locate_file(name, file).await?;
        std::fs::read(&path).with_context(|| format!("cannot read {path:?}"))
    };
    let config = serde_json::from_slice(&read("config.json").await?)
        .with_context(|| format!("the config.json of {name:?} is no GPT-2's"))?;
    let model = ModelFile { config, weights: Some(files::locate(name).await?) };
    let tokenizer = Tokenizer::from_bytes(read("tokenizer.json").await?)
        .map_err(|cause| anyhow!("the tokenizer.json of {name:?}: {cause}"))?;
    Ok((model, Some(tokenizer)))
}

impl Job {
    /// Prints one request's new tokens.
    pub fn print(&self, tokens: &[u32]) -> Result<()> {
        let text = match &self.tokenizer {
            Some(tokenizer) => tokenizer.decode(tokens, false).map_err(|cause| anyhow!(cause))?,
            None => format!("{tokens:?}"),
        };
        match self.json {
            true => println!(r#"{{"tokens": {tokens:?}, "text": {}}}"#, serde_json::json!(text)),
            false => println!("{text}"),
        }
        Ok(())
    }
}

/// A copy on this actor's device, from where it travels to the next actor's.
pub fn to_device(tensor: &candle_core::Tensor) -> Result<Tensor> {
    Ok(from_candle(tensor)?.to_device(Device::current())?)
}

/// Says on standard error where an actor computes, and which transports have brought it tensors.
pub async fn report(actor: &impl ActorHandle, is_on_gpu: ObjectRef<bool>) -> Result<()> {
    eprintln!("arithmetic: {}", if is_on_gpu.await? { "cuda" } else { "cpu" });
    let moved = stayput::store_stats(actor).await?.moved;
    let used: BTreeSet<_> =
        moved.iter().filter(|(_, m)| m.received_bytes > 0).map(|m| &**m.0).collect();
    let names = if used.is_empty() { "none".into() } else { Vec::from_iter(used).join(", ") };
    eprintln!("transport: {names}");
    Ok(())
}

pub fn exit_code(result: Result<()>) -> ExitCode {
    result.inspect_err(|error| eprintln!("error: {error:#}")).map_or(1, |()| 0).into()
}
