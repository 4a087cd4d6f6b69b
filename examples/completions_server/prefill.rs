//! The actor that runs prompts, many at once.

use std::collections::VecDeque;

use anyhow::Result;
use stayput::candle::{Candle, candle_core};
use stayput::prelude::*;

use crate::gpt2::{self, Gpt2, ModelFile};
use crate::openai::Refusal;

/// Prompts that start with this many equal tokens go to one prefiller, which runs those once.
pub const PREFIX_TOKENS: usize = 16;
const PREFIXES_KEPT: usize = 64;

#[derive(Serialize, Deserialize)]
pub struct Prefilled {
    /// That of all the prompt's tokens but the last.
    pub cache: Candle,
    pub last_token: u32,
}

pub struct Prefiller {
    model: Gpt2,
    /// Each with its cache, the newest first.
    prefixes: VecDeque<(Vec<u32>, candle_core::Tensor)>,
}

#[stayput::actor]
impl Prefiller {
    pub fn new(file: ModelFile) -> Result<Self> {
        let layers = 0..file.config.n_layer;
        Ok(Self { model: Gpt2::load(file, layers)?, prefixes: VecDeque::new() })
    }

    /// A bad prompt fails its own call, and no other of its batch.
    #[stayput(batch = 16, retries = 1)]
    pub fn prefill(&mut self, prompt: Vec<Vec<u32>>) -> Result<Vec<Result<Prefilled, Refusal>>> {
        let mut results = Vec::from_iter(prompt.iter().map(|prompt| self.begin(prompt)));
        let (mut caches, mut inputs) = (Vec::new(), Vec::new());
        for (prompt, result) in prompt.iter().zip(&mut results) {
            if let Ok(cache) = result
                && let rest @ [_, ..] = &prompt[cache.dim(0)?..prompt.len() - 1]
            {
                inputs.push((self.model.embed(rest, cache)?, cache.clone()));
                caches.push(cache);
            }
        }
        if !inputs.is_empty() {
            for (cache, added) in caches.into_iter().zip(self.model.forward_many(&inputs)?.1) {
                *cache = gpt2::append(cache, &added)?;
            }
        }
        let finish = |(prompt, cache): (Vec<u32>, Result<_, Refusal>)| {
            self.finish(&prompt, cache?).map_err(Refusal::internal)
        };
        Ok(prompt.into_iter().zip(results).map(finish).collect())
    }
}

impl Prefiller {
    fn kept(&self, prompt: &[u32]) -> Option<&candle_core::Tensor> {
        self.prefixes.iter().find(|it| prompt.starts_with(&it.0)).map(|it| &it.1)
    }

    /// The cache that a prompt starts from.
    fn begin(&self, prompt: &[u32]) -> Result<candle_core::Tensor, Refusal> {
        let (tokens, limit) = (prompt.len() + 1, self.model.config.n_positions);
        let (_, before_last) = prompt.split_last().ok_or(Refusal::EmptyPrompt)?;
        let words = self.model.words().map_err(Refusal::internal)?;
        match prompt.iter().find(|&&id| id as usize >= words) {
            Some(&id) => Err(Refusal::UnknownToken { id }),
            None if tokens > limit => Err(Refusal::ContextLengthExceeded { tokens, limit }),
            None => match self.kept(before_last) {
                Some(cache) => Ok(cache.clone()),
                None => self.model.empty_cache().map_err(Refusal::internal),
            },
        }
    }

    fn finish(&mut self, prompt: &[u32], cache: candle_core::Tensor) -> Result<Prefilled> {
        if prompt.len() > PREFIX_TOKENS && self.kept(prompt).is_none() {
            let own = cache.narrow(0, 0, PREFIX_TOKENS)?.force_contiguous()?;
            self.prefixes.push_front((prompt[..PREFIX_TOKENS].to_vec(), own));
            self.prefixes.truncate(PREFIXES_KEPT);
        }
        Ok(Prefilled {
            cache: gpt2::to_device(&cache)?.into(),
            last_token: prompt[prompt.len() - 1],
        })
    }
}
