//! What the generators end up with.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use safetensors::SafeTensors;
use stayput::DType;

use stayput_programs::{has_models, has_nixl};

use crate::example::{Example, PATIENCE, small_model};

#[tokio::test]
async fn with_no_steps_each_generator_saves_the_model_over_either_transport() {
    for (option, used) in
        [("", "shm"), (" --transport shm", "shm"), (" --transport stream", "stream")]
    {
        let example = Example::new();
        let arguments = format!("--model model.safetensors --steps 0 --save out{option}");
        let report = example.succeeds(&arguments).await;
        assert!(report.contains(&format!("\ntransport: {used}\n")), "{report}");
        example.assert_saved(2, &example.path("model.safetensors"));
    }
}

#[tokio::test]
async fn consumers_sets_the_number_of_generators() {
    for consumers in [1, 5] {
        let example = Example::new();
        let arguments =
            format!("--model model.safetensors --steps 0 --save out --consumers {consumers}");
        example.succeeds(&arguments).await;
        example.assert_saved(consumers, &example.path("model.safetensors"));
    }
}

#[tokio::test]
async fn after_some_steps_every_generator_has_the_same_changed_weights() {
    for transport in ["shm", "stream"].into_iter().chain(has_nixl().then_some("nixl")) {
        let example = Example::new();
        let arguments =
            format!("--model model.safetensors --steps 3 --save out --transport {transport}");
        let report = example.succeeds(&arguments).await;
        assert_eq!(report.lines().filter(|line| line.starts_with("step ")).count(), 4, "{report}");

        let first = example.path("out/generator-0.safetensors");
        example.assert_saved(2, &first);
        let (before, after) = (small_model(), fs::read(first).unwrap());
        let [before, after] = [&before, &after].map(|file| SafeTensors::deserialize(file).unwrap());
        for (name, tensor) in before.iter().filter(|(_, tensor)| !tensor.data().is_empty()) {
            assert!(after.tensor(name).unwrap() != tensor, "{name} has not changed");
        }
    }
}

#[tokio::test]
async fn check_compares_every_version_and_leaves_the_last_one_whole() {
    let example = Example::new();
    let report = example.succeeds("--model model.safetensors --steps 2 --check --save out").await;
    assert!(report.contains("\nchecked: every byte of 3 versions"), "{report}");
    example.assert_saved(2, &example.path("model.safetensors"));
}

#[test]
fn check_finds_one_byte_that_differs() {
    let example = Example::new();
    let (model, changed) = (example.path("model.safetensors"), example.path("changed"));
    let mut command = Command::new(env!("CARGO_BIN_EXE_weight-sync-example"));
    command.args(["--check", "--steps", "5000", "--model"]).arg(&model);
    let mut run = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(run.stdout.take().unwrap()).lines();
    // From the first line on, the trainer has its weights and only the checks read the file.
    lines.next().unwrap().unwrap();
    let mut bytes = small_model();
    bytes[600_000] ^= 1;
    fs::write(&changed, bytes).unwrap();
    fs::rename(changed, model).unwrap();
    lines.for_each(drop);
    let output = run.wait_with_output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("embedding differs"), "{output:?}");
}

#[tokio::test]
async fn a_folder_stands_for_the_model_in_it() {
    let example = Example::new();
    example.succeeds("--model . --steps 0 --save out").await;
    example.assert_saved(2, &example.path("model.safetensors"));
}

#[tokio::test]
async fn the_generators_save_gpt2_as_it_was_downloaded() {
    const ID: &str = "openai-community/gpt2";
    if !has_models() {
        return;
    }
    for (option, used) in [("", "shm"), (" --transport nixl", "nixl")] {
        if used == "nixl" && !has_nixl() {
            continue;
        }
        let example = Example::new();
        let report = example.succeeds(&format!("--model {ID} --steps 0 --save out{option}")).await;
        assert!(report.starts_with("model: 160 tensors, 548.1 MB\n"), "{report}");
        assert!(report.contains(&format!("\ntransport: {used}\n")), "{report}");
        let cached = hf_hub::Cache::from_env().model(ID.to_owned()).get("model.safetensors");
        example.assert_saved(2, &cached.expect("the example keeps its download"));
    }
}

#[tokio::test]
async fn with_nodes_the_generators_share_no_memory_with_the_trainer() {
    let example = Example::new();
    let report = example.succeeds("--model model.safetensors --steps 0 --save out --nodes 3").await;
    assert!(
        ["stream", "nixl"].iter().any(|used| report.contains(&format!("\ntransport: {used}\n"))),
        "{report}"
    );
    example.assert_saved(2, &example.path("model.safetensors"));
    let report = example.succeeds("--model model.safetensors --steps 0 --nodes 1").await;
    assert!(report.contains("\ntransport: shm\n"), "{report}");
}

#[tokio::test]
async fn the_multi_node_example_reaches_every_node() {
    let example = Example::new();
    let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_multi-node-example"));
    let output =
        command.arg("--model").arg(example.path("model.safetensors")).kill_on_drop(true).output();
    let output = tokio::time::timeout(PATIENCE, output).await.expect("it hangs").unwrap();
    let report = str::from_utf8(&output.stdout).unwrap();
    assert!(
        output.status.success() && report.matches("the same weights").count() == 2,
        "{output:?}"
    );
    assert!(!report.contains("shm"), "{report}");
}

fn number_after(text: &str, words: &str) -> f64 {
    text.split_once(words).unwrap().1.split(' ').next().unwrap().parse().unwrap()
}

/// Of the tensors, for all generators.
fn moved_bytes(report: &str, step: u32) -> f64 {
    number_after(report.split_once(&format!("\nstep {step}: ")).unwrap().1, "; ")
}

#[tokio::test]
async fn between_nodes_only_the_share_that_is_changed_moves() {
    let example = Example::new();
    let arguments = "--model model.safetensors --nodes 3 --trainers 2 --steps 1 --check --save out";
    for (changed, moved) in [(0.0, 0.0..0.01), (0.01, 0.015..0.025), (1.0, 1.0..1.01)] {
        let report = example.succeeds(&format!("{arguments} --changed {changed}")).await;
        let share = moved_bytes(&report, 1) / number_after(&report, "the generators hold ");
        assert!(moved.contains(&share) && report.contains("; paused "), "{report}");
        example.assert_saved(2, &example.path("out/trainer.safetensors"));

        let [before, after] = ["model.safetensors", "out/trainer.safetensors"].map(|file| {
            stayput::safetensors::load(example.path(file)).unwrap()["embedding"]
                .to_vec::<f32>()
                .unwrap()
        });
        let differ = before.iter().zip(after).filter(|(a, b)| a.to_bits() != b.to_bits()).count();
        assert_eq!(differ as f64, changed * 300_000.0);
    }
}

#[tokio::test]
async fn the_generators_may_take_bf16_or_fp8() {
    let example = Example::new();
    let arguments = "--model model.safetensors --nodes 2 --trainers 3 --changed 0.01 --steps 2";
    for (cast, dtype) in [("bf16", DType::BF16), ("fp8", DType::F8E4M3)] {
        example.succeeds(&format!("{arguments} --check --reshard --save out --cast {cast}")).await;
        let saved =
            stayput::safetensors::load(example.path("out/generator-1.safetensors")).unwrap();
        assert_eq!((saved["embedding"].dtype(), saved["mask"].dtype()), (dtype, DType::Bool));
        let scales = saved.get("embedding_scale_inv").map(|scales| scales.shape());
        assert_eq!(scales, (cast == "fp8").then_some(&[3, 5][..]));
    }
}

/// Checks that the generators' tensors, joined along the last dimension, are the model's.
fn assert_resharded(example: &Example, report: &str, model: &Path) {
    let needed = number_after(report, "the generators hold ");
    assert!((1.0..1.02).contains(&(moved_bytes(report, 0) / needed)), "{report}");

    let saved = [0, 1, 2].map(|k| example.path(&format!("out/generator-{k}.safetensors")));
    let saved = saved.map(|path| stayput::safetensors::load(path).unwrap());
    for (name, whole) in stayput::safetensors::load(model).unwrap() {
        let parts = saved.iter().map(|tensors| &tensors[&name]);
        let Some(last) = whole.shape().len().checked_sub(1).filter(|_| whole.dtype().bits() >= 8)
        else {
            assert!(parts.into_iter().all(|part| *part == whole), "{name}");
            continue;
        };
        let joined = parts.fold(0, |start, part| {
            let end = start + part.shape()[last];
            assert!(*part == whole.slice(last, start..end).unwrap(), "{name}");
            end
        });
        assert_eq!(joined, whole.shape()[last], "{name}");
    }
}

const RESHARD: &str = "--trainers 4 --consumers 3 --reshard --save out";

#[tokio::test]
async fn row_shards_become_column_shards() {
    for option in ["", " --nodes 3"] {
        let example = Example::new();
        let report =
            example.succeeds(&format!("--model model.safetensors {RESHARD}{option}")).await;
        assert_resharded(&example, &report, &example.path("model.safetensors"));
    }
}

#[tokio::test]
async fn gpt2_goes_from_row_shards_to_column_shards() {
    const ID: &str = "openai-community/gpt2";
    if has_models() {
        let example = Example::new();
        let report = example.succeeds(&format!("--model {ID} --steps 0 {RESHARD}")).await;
        let cached = hf_hub::Cache::from_env().model(ID.to_owned()).get("model.safetensors");
        assert_resharded(&example, &report, &cached.unwrap());
    }
}
