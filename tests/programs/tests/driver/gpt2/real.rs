//! On GPT-2 itself. `greedy.json` has the tokens that transformers 5.17.0 gives, in `f32`.

use serde_json::{Value, json};
use stayput_programs::{has_models, has_nixl};

use super::{PIPELINE, PREFILL_DECODE, generate};

pub const MODEL: &str = "openai-community/gpt2";

/// Checks `requests` requests, which take the prompts in turn from the one at `first`.
async fn check(program: &str, options: &str, first: usize, requests: usize) -> String {
    let cases: Vec<Value> = serde_json::from_str(include_str!("greedy.json")).unwrap();
    let cases = || cases.iter().cycle().skip(first).take(requests);
    let prompts = Vec::from_iter(cases().map(|case| case["prompt"].as_str().unwrap()));
    let (answers, said) = generate(program, MODEL, &prompts, options).await;
    let expected = cases().map(|case| json!({"tokens": case["tokens"], "text": case["text"]}));
    assert_eq!(answers, Vec::from_iter(expected), "{options}");
    said
}

/// Each transport gets `prompts` of the three, starting from another.
async fn check_each_transport(program: &str, options: &str, prompts: usize) {
    for (first, transport) in ["shm", "stream", "nixl"].into_iter().enumerate() {
        if transport != "nixl" || has_nixl() {
            let options = format!("{options} --transport {transport}");
            let said = check(program, &options, first, prompts).await;
            assert!(said.contains(&format!("transport: {transport}\n")), "{said}");
        }
    }
}

/// One test, so that the model is downloaded once and few copies of it are in memory.
#[tokio::test]
async fn both_examples_give_gpt2s_own_tokens_by_each_transport() {
    if has_models() {
        check_each_transport(PREFILL_DECODE, "", 1).await;
        check_each_transport(PIPELINE, "--stages 3", 1).await;
    }
}

#[tokio::test]
#[ignore = "it takes minutes"]
async fn gpt2_answers_every_prompt_by_every_path_and_100_requests_at_once() {
    if has_models() {
        check_each_transport(PREFILL_DECODE, "", 3).await;
        check_each_transport(PIPELINE, "--stages 4", 3).await;
        check_each_transport(PIPELINE, "--stages 2 --backend group", 3).await;
        let said = check(PREFILL_DECODE, "--requests 100", 0, 100).await;
        assert!(said.contains("every page came back"), "{said}");
    }
}
