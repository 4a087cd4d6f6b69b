//! The examples that run GPT-2: `prefill_decode`, `pipeline` and `completions_server`.

mod real;
mod server;
mod small;
mod small_model;

use serde_json::Value;

use crate::example::succeeds;

const PREFILL_DECODE: &str = env!("CARGO_BIN_EXE_prefill-decode-example");
const PIPELINE: &str = env!("CARGO_BIN_EXE_pipeline-example");

/// Each request's answer, and the standard error.
async fn generate(
    program: &str,
    model: &str,
    prompts: &[&str],
    options: &str,
) -> (Vec<Value>, String) {
    let mut arguments = vec!["--model", model, "--json"];
    arguments.extend(prompts.iter().flat_map(|prompt| ["--prompt", prompt]));
    arguments.extend(options.split_whitespace());
    let (answers, said) = succeeds(program, &arguments).await;
    (answers.lines().map(|line| serde_json::from_str(line).unwrap()).collect(), said)
}
