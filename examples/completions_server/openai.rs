//! A request as OpenAI's clients send it, and why one is refused.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use stayput::prelude::*;

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub prompt: Prompt,
    #[serde(flatten)]
    pub options: Options,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "a prompt is one string, or one list of token ids")]
pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

/// They go on to the decoder as they are.
#[derive(Clone, Serialize, Deserialize)]
pub struct Options {
    #[serde(skip_serializing_if = "Option::is_none")]
    max_tokens: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    temperature: Option<f64>,
    pub seed: Option<i64>,
    pub stream: Option<bool>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

impl Options {
    pub fn max_tokens(&self) -> usize {
        self.max_tokens.unwrap_or(16)
    }

    pub fn temperature(&self) -> f64 {
        self.temperature.unwrap_or(1.0)
    }

    /// No option is ignored unless that changes nothing.
    pub fn check(&self) -> Result<(), Refusal> {
        let is_idle = |(name, value): &(&String, &Value)| match name.as_str() {
            "model" | "user" => true,
            "n" | "best_of" | "top_p" if value.as_f64() == Some(1.0) => true,
            "frequency_penalty" | "presence_penalty" if value.as_f64() == Some(0.0) => true,
            _ => [json!(null), json!(false), json!([]), json!({})].contains(value),
        };
        match self.others.iter().find(|option| !is_idle(option)) {
            Some((name, _)) => Err(Refusal::Unsupported { option: name.clone() }),
            None if self.max_tokens() == 0 || !(0.0..=2.0).contains(&self.temperature()) => {
                Err(Refusal::OutOfRange)
            }
            None => Ok(()),
        }
    }
}

/// An actor returns it, and the server matches on it for the HTTP status.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[serde(tag = "code", rename_all = "snake_case")]
pub enum Refusal {
    #[error("the option {option:?} is not supported; leave it out")]
    Unsupported { option: String },
    #[error("max_tokens is 1 or more, and temperature is from 0 to 2")]
    OutOfRange,
    #[error("the prompt is empty; give it at least one token")]
    EmptyPrompt,
    #[error("the model has no token {id}")]
    UnknownToken { id: u32 },
    #[error("the prompt and max_tokens make {tokens} tokens, and the limit is {limit}")]
    ContextLengthExceeded { tokens: usize, limit: usize },
    #[error("{cause}")]
    Internal { cause: String },
}

impl Refusal {
    pub fn internal(cause: impl Into<anyhow::Error>) -> Self {
        Self::Internal { cause: format!("{:#}", cause.into()) }
    }
}
