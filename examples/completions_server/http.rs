//! The routes: `/v1/completions`, and `/status` for the decoder's counts.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use axum::extract::State;
use axum::extract::rejection::JsonRejection;
use axum::http::StatusCode;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use stayput::{Error, Pool, RefStream};
use tokenizers::Tokenizer;

use crate::decode::{DecodeHandle, Status};
use crate::openai::{Options, Prompt, Refusal, Request};
use crate::prefill::{PREFIX_TOKENS, PrefillerHandle};

pub struct Server {
    pub model: String,
    pub tokenizer: Tokenizer,
    pub prefillers: Pool<PrefillerHandle>,
    pub decoder: DecodeHandle,
    pub timeout: Duration,
}

/// An error in OpenAI's form.
struct Failure(StatusCode, Value);

impl Failure {
    fn new(status: StatusCode, code: &Value, message: impl ToString) -> Self {
        let kind = if status.is_client_error() { "invalid_request_error" } else { "server_error" };
        Self(status, json!({"error": {"message": message.to_string(), "type": kind, "code": code}}))
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.0, Json(self.1)).into_response()
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        let status = match refusal {
            Refusal::Internal { .. } => StatusCode::INTERNAL_SERVER_ERROR,
            _ => StatusCode::BAD_REQUEST,
        };
        Self::new(status, &json!(refusal)["code"], refusal)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match (error.returned::<Refusal>(), &error) {
            (Some(refusal), _) => refusal.into(),
            (None, Error::Deadline { .. }) => {
                Self::new(StatusCode::GATEWAY_TIMEOUT, &json!("timeout"), error)
            }
            (None, _) => Self::new(StatusCode::SERVICE_UNAVAILABLE, &Value::Null, error),
        }
    }
}

/// One answer as it is made. Dropping it cancels the decoder's call, which frees its pages.
struct Completion {
    server: Arc<Server>,
    id: u64,
    options: Options,
    source: RefStream<u32>,
    tokens: Vec<u32>,
    /// How much of their text has been streamed.
    sent_bytes: usize,
}

impl Completion {
    /// Takes the next token. False if there is none.
    async fn advance(&mut self) -> Result<bool, Failure> {
        let Some(token) = self.source.next().await else { return Ok(false) };
        self.tokens.push(token?.await?);
        Ok(true)
    }

    /// With the text that is new since the last.
    fn chunk(&mut self, token_ids: Vec<u32>, is_last: bool) -> Result<Value, Failure> {
        let whole = self.server.tokenizer.decode(&self.tokens, false).map_err(internal)?;
        // A token may end in the middle of a character.
        let ready = if is_last { &whole } else { whole.trim_end_matches('\u{fffd}') };
        let text = ready.get(self.sent_bytes..).unwrap_or_default();
        self.sent_bytes += text.len();
        let reason = if self.tokens.len() < self.options.max_tokens() { "stop" } else { "length" };
        Ok(json!({
            "id": format!("cmpl-{:016x}", self.id),
            "object": "text_completion",
            "created": UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            "model": self.server.model,
            "choices": [{
                "index": 0, "text": text, "token_ids": token_ids, "logprobs": null,
                "finish_reason": is_last.then_some(reason),
            }],
        }))
    }

    /// The next chunk of a stream, and the rest unless that is its last.
    async fn next(mut self) -> (Result<Value, Failure>, Option<Self>) {
        let had = self.tokens.len();
        match self.advance().await {
            Ok(has_more) => {
                (self.chunk(self.tokens[had..].to_vec(), !has_more), has_more.then_some(self))
            }
            Err(failure) => (Err(failure), None),
        }
    }
}

fn internal(cause: tokenizers::Error) -> Refusal {
    Refusal::Internal { cause: cause.to_string() }
}

async fn complete(
    State(server): State<Arc<Server>>,
    request: Result<Json<Request>, JsonRejection>,
) -> Result<Response, Failure> {
    let Json(Request { prompt, options }) =
        request.map_err(|it| Failure::new(it.status(), &Value::Null, it.body_text()))?;
    options.check()?;
    let prompt = match prompt {
        Prompt::Text(text) => {
            server.tokenizer.encode(text, false).map_err(internal)?.get_ids().to_vec()
        }
        Prompt::Tokens(tokens) => tokens,
    };
    let calls = || async {
        let prefix = &prompt[..prompt.len().min(PREFIX_TOKENS)];
        let prefilled = server.prefillers.call_by_key(prefix, |it| it.prefill(&prompt));
        server.decoder.generate(prefilled, &options) // the cache does not pass through the server
    };
    let source = stayput::with_deadline(server.timeout, calls).await;
    let (id, is_streamed) = (fastrand::u64(..), options.stream == Some(true));
    let mut completion =
        Completion { server, id, options, source, tokens: Vec::new(), sent_bytes: 0 };

    if is_streamed {
        // The first token decides the status.
        let (first, rest) = completion.next().await;
        let rest = stream::unfold(rest, async |rest| Some(rest?.next().await));
        let chunks = stream::iter([Ok(first?)]).chain(rest);
        let lines = chunks.map(|chunk| chunk.unwrap_or_else(|failure| failure.1).to_string());
        let events =
            lines.chain(stream::iter(["[DONE]".into()])).map(|it| Event::default().data(it));
        return Ok(Sse::new(events.map(Ok::<_, Infallible>)).into_response());
    }
    while completion.advance().await? {}
    let (mut answer, made) =
        (completion.chunk(completion.tokens.clone(), true)?, completion.tokens.len());
    answer["usage"] = json!({
        "prompt_tokens": prompt.len(), "completion_tokens": made, "total_tokens": prompt.len() + made,
    });
    Ok(Json(answer).into_response())
}

async fn status(State(server): State<Arc<Server>>) -> Result<Json<Status>, Failure> {
    Ok(Json(server.decoder.status().await?))
}

impl Server {
    pub fn routes(self) -> Router {
        let routes = Router::new().route("/v1/completions", post(complete));
        routes.route("/status", get(status)).with_state(Arc::new(self))
    }
}
