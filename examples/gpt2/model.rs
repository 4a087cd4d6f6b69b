//! GPT-2, or a run of its layers, in candle.
//!
//! A KV cache is one tensor with a row for each token: each layer's keys, then its values.

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use stayput::candle::candle_core::safetensors::MmapedSafetensors;
use stayput::candle::candle_core::{D, DType, Device, Tensor};

use super::{compute_device, seeded};

/// The part of `config.json` that matters here.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Config {
    pub n_layer: usize,
    pub n_positions: usize,
    n_head: usize,
    n_embd: usize,
    layer_norm_epsilon: f64,
}

impl Config {
    pub const GPT2: Self =
        Self { n_layer: 12, n_positions: 1024, n_head: 12, n_embd: 768, layer_norm_epsilon: 1e-5 };
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ModelFile {
    pub config: Config,
    /// With none, they are [made up](seeded).
    pub weights: Option<PathBuf>,
}

pub struct Gpt2 {
    pub config: Config,
    layers: Range<usize>,
    weights: HashMap<String, Tensor>,
    pub device: Device,
}

impl Gpt2 {
    /// Loads some layers, with the embeddings if they include the first or the last.
    #[allow(unsafe_code, reason = "mapping a file is unsafe")]
    pub fn load(
        ModelFile { config, weights: path }: ModelFile,
        layers: Range<usize>,
    ) -> Result<Self> {
        let is_needed = |name: &str| match name
            .strip_prefix("h.")
            .and_then(|rest| rest.split('.').next()?.parse().ok())
        {
            Some(layer) => layers.contains(&layer) && !name.ends_with(".attn.bias"),
            None => layers.start == 0 || layers.end == config.n_layer,
        };
        let (device, mut weights) = (compute_device()?, HashMap::new());
        if let Some(path) = path {
            // SAFETY: nothing writes to a model's file while it is loaded.
            let file = unsafe { MmapedSafetensors::new(&path) };
            let file = file.with_context(|| format!("cannot load {path:?}"))?;
            for (stored, _) in file.tensors() {
                let name = stored.trim_start_matches("transformer.");
                if is_needed(name) {
                    weights.insert(name.into(), file.load(&stored, &device)?.to_dtype(DType::F32)?);
                }
            }
        } else {
            for (name, shape) in seeded::shapes().into_iter().filter(|(name, _)| is_needed(name)) {
                let weight = seeded::weight(&name, &shape, &device)?;
                weights.insert(name, weight);
            }
        }
        Ok(Self { config, layers, weights, device })
    }

    /// How many numbers a token has in the cache.
    pub fn cache_width(&self) -> usize {
        self.layers.len() * 2 * self.config.n_embd
    }

    pub fn empty_cache(&self) -> Result<Tensor> {
        Ok(Tensor::zeros((0, self.cache_width()), DType::F32, &self.device)?)
    }

    /// The first layer's input for tokens that follow those in the cache.
    pub fn embed(&self, tokens: &[u32], cache: &Tensor) -> Result<Tensor> {
        let words =
            self.weight("wte.weight")?.index_select(&Tensor::new(tokens, &self.device)?, 0)?;
        Ok((words + self.weight("wpe.weight")?.narrow(0, cache.dim(0)?, tokens.len())?)?)
    }

    /// Runs its layers on a row for each new token, and adds those tokens to the cache.
    pub fn forward(&self, x: Tensor, cache: &mut Tensor) -> Result<Tensor> {
        let (x, added) = self.forward_many(&[(x, cache.clone())])?;
        *cache = append(cache, &added[0])?;
        Ok(x)
    }

    /// Likewise for many sequences, each with its rows and its cache, reading the weights once. It
    /// gives the rows of all, and what each one's cache is to get.
    pub fn forward_many(&self, sequences: &[(Tensor, Tensor)]) -> Result<(Tensor, Vec<Tensor>)> {
        let (width, mut added, mut end) = (self.config.n_embd, Vec::new(), 0);
        let mut x = Tensor::cat(&Vec::from_iter(sequences.iter().map(|it| &it.0)), 0)?;
        let rows = Vec::from_iter(sequences.iter().map(|(rows, _)| {
            end += rows.dims()[0];
            (end - rows.dims()[0], rows.dims()[0])
        }));
        for (position, layer) in self.layers.clone().enumerate() {
            let name = |part: &str| format!("h.{layer}.{part}");
            let all = self.linear(&self.norm(&x, &name("ln_1"))?, &name("attn.c_attn"))?;
            let (queries, new) = (all.narrow(1, 0, width)?, all.narrow(1, width, 2 * width)?);
            let mut attended = Vec::new();
            for ((_, cache), &(first, len)) in sequences.iter().zip(&rows) {
                let past = cache.narrow(1, position * 2 * width, 2 * width)?;
                let known = append(&past, &new.narrow(0, first, len)?)?;
                attended.push(self.attend(&queries.narrow(0, first, len)?, &known)?);
            }
            x = (x + self.linear(&Tensor::cat(&attended, 0)?, &name("attn.c_proj"))?)?;
            let hidden = self.linear(&self.norm(&x, &name("ln_2"))?, &name("mlp.c_fc"))?.gelu()?;
            x = (x + self.linear(&hidden, &name("mlp.c_proj"))?)?;
            added.push(new.contiguous()?);
        }
        let added = Tensor::cat(&added, 1)?;
        Ok((
            x,
            rows.iter()
                .map(|&(first, len)| added.narrow(0, first, len))
                .collect::<Result<_, _>>()?,
        ))
    }

    /// How many tokens it knows.
    #[allow(dead_code, reason = "one example uses it")]
    pub fn words(&self) -> Result<usize> {
        Ok(self.weight("wte.weight")?.dim(0)?)
    }

    /// For each row of the last layer's output, the score of each token that may follow.
    pub fn logits(&self, x: &Tensor) -> Result<Tensor> {
        Ok(self.norm(x, "ln_f")?.matmul(&self.weight("wte.weight")?.t()?)?)
    }

    /// The likeliest token after the last row of the last layer's output.
    pub fn next_token(&self, x: &Tensor) -> Result<u32> {
        Ok(self.logits(&x.narrow(0, x.dim(0)? - 1, 1)?)?.squeeze(0)?.argmax(0)?.to_scalar()?)
    }

    fn attend(&self, queries: &Tensor, keys_and_values: &Tensor) -> Result<Tensor> {
        let Config { n_head: heads, n_embd: width, .. } = self.config;
        let by_head = |x: &Tensor| x.reshape((x.dim(0)?, heads, ()))?.transpose(0, 1)?.contiguous();
        let keys = by_head(&keys_and_values.narrow(1, 0, width)?)?;
        let values = by_head(&keys_and_values.narrow(1, width, width)?)?;
        let scores = (by_head(queries)?.matmul(&keys.t()?)? / (keys.dim(2)? as f64).sqrt())?;

        let (new, all) = (queries.dim(0)?, keys.dim(1)?);
        let is_later = |i: usize| i % all > all - new + i / all;
        let mask = (0..new * all).map(|i| if is_later(i) { f32::NEG_INFINITY } else { 0.0 });
        let scores =
            scores.broadcast_add(&Tensor::from_iter(mask, &self.device)?.reshape((new, all))?)?;
        let odds = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?)?.exp()?;
        let shares = odds.broadcast_div(&odds.sum_keepdim(D::Minus1)?)?;
        Ok(shares.matmul(&values)?.transpose(0, 1)?.reshape((new, width))?)
    }

    fn norm(&self, x: &Tensor, name: &str) -> Result<Tensor> {
        let centred = x.broadcast_sub(&x.mean_keepdim(1)?)?;
        let spread = (centred.sqr()?.mean_keepdim(1)? + self.config.layer_norm_epsilon)?.sqrt()?;
        let scaled = centred
            .broadcast_div(&spread)?
            .broadcast_mul(self.weight(&format!("{name}.weight"))?)?;
        Ok(scaled.broadcast_add(self.weight(&format!("{name}.bias"))?)?)
    }

    fn linear(&self, x: &Tensor, name: &str) -> Result<Tensor> {
        let product = x.matmul(self.weight(&format!("{name}.weight"))?)?;
        Ok(product.broadcast_add(self.weight(&format!("{name}.bias"))?)?)
    }

    fn weight(&self, name: &str) -> Result<&Tensor> {
        self.weights
            .get(name)
            .with_context(|| format!("the model has no {name}, so it is no GPT-2"))
    }
}

/// The rows of both. candle panics at joining a view of a tensor with no elements.
pub fn append(old: &Tensor, new: &Tensor) -> Result<Tensor> {
    Ok(if old.elem_count() == 0 { new.clone() } else { Tensor::cat(&[old, new], 0)? })
}
