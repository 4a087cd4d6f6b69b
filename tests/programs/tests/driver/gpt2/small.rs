//! On a model that is small enough to run hundreds of requests in a moment.

use std::collections::HashSet;

use super::small_model::small_model;
use super::{PIPELINE, PREFILL_DECODE, generate};
use crate::example::{computed_on, devices, fails, succeeds};

/// Of many lengths. Runs of five share their first page.
pub fn prompts(count: usize) -> Vec<String> {
    let word = |k: usize, i: usize| if i < 9 { k / 5 + i } else { k * 7 + i * i } % 50;
    let prompt = |k| Vec::from_iter((0..1 + k * 11 % 20).map(|i| word(k, i).to_string())).join(" ");
    (0..count).map(prompt).collect()
}

#[tokio::test]
async fn each_of_100_requests_gets_the_tokens_that_it_gets_alone_and_every_page_comes_back() {
    let (folder, prompts) = (small_model(), prompts(100));
    let (model, prompts) =
        (folder.path().to_str().unwrap(), Vec::from_iter(prompts.iter().map(|p| &**p)));
    let (alone, _) = generate(PREFILL_DECODE, model, &prompts, "--tokens 4").await;
    assert!(alone.iter().collect::<HashSet<_>>().len() > 50, "too alike to tell apart: {alone:?}");
    let (together, said) =
        generate(PREFILL_DECODE, model, &prompts, "--tokens 4 --requests 100").await;
    assert_eq!(together, alone);
    assert!(said.contains("every page came back"), "{said}");
}

#[tokio::test]
async fn every_device_backend_and_number_of_stages_gives_the_same_tokens() {
    let (folder, prompts) = (small_model(), prompts(3));
    let (model, prompts) =
        (folder.path().to_str().unwrap(), Vec::from_iter(prompts.iter().map(|p| &**p)));
    let (expected, _) = generate(PIPELINE, model, &prompts, "--tokens 5 --stages 1").await;
    for device in devices() {
        for (program, options) in [
            (PREFILL_DECODE, ""),
            (PREFILL_DECODE, "--requests 3"),
            (PIPELINE, "--stages 4"),
            (PIPELINE, "--stages 3 --backend group"),
        ] {
            let options = format!("--tokens 5 --device {device} {options}");
            let (answers, said) = generate(program, model, &prompts, &options).await;
            assert_eq!(answers, expected, "{options}");
            assert_eq!(said.contains("cuda-ipc"), device == "cuda", "{options}: {said}");
            computed_on(device, &said);
        }
    }
}

#[tokio::test]
async fn training_on_a_pipeline_has_the_losses_of_one_process() {
    for (backend, device) in ["calls", "group"].into_iter().zip(devices().into_iter().cycle()) {
        let arguments = ["--train", "--stages", "3", "--backend", backend, "--device", device];
        let (report, said) = succeeds(PIPELINE, &arguments).await;
        computed_on(device, &said);
        let losses = |line: &str| {
            let (piped, alone) = line.split_once("loss ")?.1.split_once(", and in one process ")?;
            Some((piped.parse::<f32>().ok()?, alone.parse::<f32>().ok()?))
        };
        let losses = Vec::from_iter(report.lines().filter_map(losses));
        assert!(losses.iter().all(|(piped, alone)| (piped - alone).abs() < 1e-4), "{report}");
        assert!(losses.len() == 20 && losses[19].0 < losses[0].0 / 2.0, "{report}");
    }
}

#[tokio::test]
async fn bad_input_is_an_error_that_says_what_is_wrong() {
    let folder = small_model();
    let model = format!("--model={}", folder.path().display());
    for (program, option, text) in [
        (PREFILL_DECODE, "--prompt=", "a prompt is empty"),
        (PREFILL_DECODE, "--tokens=40", "the model takes 40"),
        (PREFILL_DECODE, "--transport=pigeon", "pigeon"),
        (PIPELINE, "--device=abacus", "abacus"),
        (PIPELINE, "--stages=5", "4 layers, too few for 5 stages"),
    ] {
        fails(program, &[&model, option], text).await;
    }
    for name in ["model.safetensors", "tokenizer.json", "config.json"] {
        let folder = small_model();
        std::fs::write(folder.path().join(name), "{}").unwrap();
        fails(PIPELINE, &[&format!("--model={}", folder.path().display())], name).await;
    }
}
