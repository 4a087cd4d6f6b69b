//! The actor that makes tokens. Each request is a call that holds its pages, and asks its own actor for
//! one step after another. The steps of all requests run as batches.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use stayput::Yield;
use stayput::candle::{candle_core, from_candle, to_candle};
use stayput::pages::{Page, PagePool};
use stayput::prelude::*;

use crate::gpt2::{Gpt2, ModelFile};
use crate::openai::{Options, Refusal};
use crate::prefill::Prefilled;

const PAGE_TOKENS: usize = 16;
const END_OF_TEXT: u32 = 50256;

/// All that the server knows of a decoder, so any build that has this can take its place.
#[stayput::interface(lane(requests, limit = 1024, unordered))]
pub trait Decode {
    /// It ends early at the end of a text.
    #[stayput(lane = requests)]
    async fn generate(
        &self,
        prefilled: Prefilled,
        options: Options,
        out: Yield<u32>,
    ) -> Result<(), Refusal>;

    /// It answers while a batch runs.
    #[stayput(lane = requests)]
    async fn status(&self) -> Status;
}

#[derive(Serialize, Deserialize)]
pub struct Status {
    pid: u32,
    pages: usize,
    free_pages: usize,
    /// By this build and all before it.
    tokens: u64,
    batches: u64,
}

pub struct Decoder {
    model: Gpt2,
    pool: PagePool,
    /// By number. Only its call keeps one, so its pages go when that ends.
    sequences: Mutex<HashMap<u64, Weak<Mutex<Sequence>>>>,
    made: AtomicU64,
    tokens: AtomicU64,
    batches: AtomicU64,
}

struct Sequence {
    pages: Vec<Page>,
    /// How many tokens those have.
    len: usize,
    next_token: u32,
    temperature: f64,
    random: fastrand::Rng,
}

#[stayput::actor(implements(Decode))]
impl Decoder {
    pub fn new(file: ModelFile, pages: usize) -> Result<Self> {
        let layers = 0..file.config.n_layer;
        let model = Gpt2::load(file, layers)?;
        let page_shape = [PAGE_TOKENS, model.cache_width()];
        let pool = PagePool::new(Device::current(), DType::F32, &page_shape, pages)?;
        let (tokens, batches): (u64, u64) = stayput::restored()?.unwrap_or_default();
        Ok(Self {
            model,
            pool,
            sequences: Mutex::default(),
            made: 0.into(),
            tokens: tokens.into(),
            batches: batches.into(),
        })
    }

    /// The next token of each sequence, unless that has ended since it asked.
    #[stayput(batch = 64)]
    fn step(&self, sequence: Vec<u64>) -> Result<Vec<Option<u32>>> {
        let find = |id| self.sequences.lock().unwrap().get(id)?.upgrade();
        let found = Vec::from_iter(sequence.iter().map(find));
        let mut live = Vec::from_iter(found.iter().flatten().map(|it| it.lock().unwrap()));
        if live.is_empty() {
            return Ok(vec![None; found.len()]);
        }
        let input = |sequence: &Sequence| {
            let cache = sequence.cache(&self.model)?;
            Ok((self.model.embed(&[sequence.next_token], &cache)?, cache))
        };
        let inputs = live.iter().map(|it| input(it)).collect::<Result<Vec<_>>>()?;
        let (outputs, added) = self.model.forward_many(&inputs)?;
        let (logits, mut tokens) = (self.model.logits(&outputs)?.to_vec2()?, Vec::new());
        for ((sequence, added), logits) in live.iter_mut().zip(added).zip(logits) {
            sequence.append(&added)?;
            tokens.push(sequence.sample(&logits));
        }
        self.tokens.fetch_add(tokens.len() as u64, Relaxed);
        self.batches.fetch_add(1, Relaxed);
        let mut tokens = tokens.into_iter();
        Ok(found.iter().map(|it| it.as_ref().and_then(|_| tokens.next())).collect())
    }

    #[stayput(on_stop)]
    fn save(&self) -> stayput::Result<()> {
        stayput::checkpoint(&(self.tokens.load(Relaxed), self.batches.load(Relaxed)))
    }
}

impl Decode for Decoder {
    async fn generate(
        &self,
        prefilled: Prefilled,
        options: Options,
        out: Yield<u32>,
    ) -> Result<(), Refusal> {
        let cache = prefilled.cache.into_candle(&self.model.device).map_err(Refusal::internal)?;
        let tokens = (cache.dims()[0] + 1).saturating_add(options.max_tokens());
        let limit = self.model.config.n_positions.min(self.pool.pages() * PAGE_TOKENS);
        if tokens > limit {
            return Err(Refusal::ContextLengthExceeded { tokens, limit });
        }
        // All at once, so that no request waits for pages while it holds some.
        let pages = self.pool.allocate_within(tokens.div_ceil(PAGE_TOKENS), Duration::MAX).await;
        let mut sequence = Sequence {
            pages: pages.map_err(Refusal::internal)?,
            len: 0,
            next_token: prefilled.last_token,
            temperature: options.temperature(),
            random: options
                .seed
                .map_or_else(fastrand::Rng::new, |it| fastrand::Rng::with_seed(it as u64)),
        };
        sequence.append(&cache).map_err(Refusal::internal)?;
        self.run(sequence, options.max_tokens(), out).await.map_err(Refusal::internal)
    }

    async fn status(&self) -> Status {
        Status {
            pid: std::process::id(),
            pages: self.pool.pages(),
            free_pages: self.pool.free_pages(),
            tokens: self.tokens.load(Relaxed),
            batches: self.batches.load(Relaxed),
        }
    }
}

impl Decoder {
    async fn run(&self, sequence: Sequence, max_tokens: usize, mut out: Yield<u32>) -> Result<()> {
        let (id, me) = (self.made.fetch_add(1, Relaxed), stayput::this::<DecoderHandle>()?);
        let sequence = Arc::new(Mutex::new(sequence));
        {
            let mut sequences = self.sequences.lock().unwrap();
            sequences.retain(|_, other| other.strong_count() > 0);
            sequences.insert(id, Arc::downgrade(&sequence));
        }
        for _ in 0..max_tokens {
            match me.step(id).await?.context("the sequence is lost")? {
                END_OF_TEXT => break,
                token => out.send(token).await?,
            }
        }
        Ok(())
    }
}

impl Sequence {
    fn cache(&self, model: &Gpt2) -> Result<candle_core::Tensor> {
        let mut parts = vec![model.empty_cache()?];
        for (page, first) in self.pages.iter().zip((0..self.len).step_by(PAGE_TOKENS)) {
            let used = page.tensor().slice(0, ..PAGE_TOKENS.min(self.len - first))?;
            parts.push(to_candle(&used, &model.device)?);
        }
        Ok(candle_core::Tensor::cat(&parts, 0)?)
    }

    fn append(&mut self, rows: &candle_core::Tensor) -> Result<()> {
        for row in 0..rows.dim(0)? {
            let (row, at) = (from_candle(&rows.narrow(0, row, 1)?)?, [self.len % PAGE_TOKENS, 0]);
            self.pages[self.len / PAGE_TOKENS].write_block(&at, &row)?;
            self.len += 1;
        }
        Ok(())
    }

    /// By the Gumbel trick.
    fn sample(&mut self, logits: &[f32]) -> u32 {
        let score = |(id, &logit): (u32, &f32)| match self.temperature {
            0.0 => (f64::from(logit), id),
            heat => (f64::from(logit) - heat * (-self.random.f64().ln()).ln(), id),
        };
        let best = (0..).zip(logits).map(score).max_by(|a, b| a.0.total_cmp(&b.0));
        self.next_token = best.map_or(END_OF_TEXT, |(_, id)| id);
        self.next_token
    }
}
