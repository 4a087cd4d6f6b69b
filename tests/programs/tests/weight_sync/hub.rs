//! Models that an id names: in a cache as Python writes it, and on a hub of the test's own.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Output;
use std::time::Duration;

use axum::http::{StatusCode, Uri};
use axum::response::IntoResponse;
use serde_json::json;
use stayput::Tensor;
use stayput::safetensors::Save;
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::process::Command;

const COMMIT: &str = "0123abcd";

type Files = BTreeMap<String, Vec<u8>>;

/// A model of `tensors` tensors, with one in each shard.
fn sharded(prefix: &str, tensors: usize) -> Files {
    let (folder, tensor) = (TempDir::new().unwrap(), Tensor::full(&[4], 1f32).unwrap());
    let tensors = (0..tensors).map(|k| (format!("w{k}"), &tensor));
    Save::new().shard_bytes(1).write(&folder, tensors).unwrap();
    let entries = fs::read_dir(&folder).unwrap().map(Result::unwrap);
    entries
        .map(|it| (format!("{prefix}{}", it.file_name().display()), fs::read(it.path()).unwrap()))
        .collect()
}

fn one_file(name: &str) -> Files {
    Files::from([(name.to_owned(), sharded("", 1).into_values().next().unwrap())])
}

/// Puts `org/model` into a cache.
fn cache(hub: &Path, files: Files) {
    let model = hub.join("models--org--model");
    let snapshot = model.join("snapshots").join(COMMIT);
    for folder in [&model.join("blobs"), &model.join("refs"), &snapshot] {
        fs::create_dir_all(folder).unwrap();
    }
    fs::write(model.join("refs/main"), COMMIT).unwrap();
    for (blob, (name, bytes)) in files.into_iter().enumerate() {
        fs::write(model.join(format!("blobs/{blob}")), bytes).unwrap();
        symlink(format!("../../blobs/{blob}"), snapshot.join(name)).unwrap();
    }
}

/// A user with a home folder, and a hub that has `org/model`.
struct User {
    home: TempDir,
    endpoint: String,
}

impl User {
    async fn with_hub(files: Files) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let answer = async move |uri: Uri| {
            if uri.path() == "/api/models/org/model/revision/main" {
                let names = Vec::from_iter(files.keys().map(|name| json!({ "rfilename": name })));
                return axum::Json(json!({ "sha": COMMIT, "siblings": names })).into_response();
            }
            let name = uri.path().trim_start_matches("/org/model/resolve/main/");
            let Some(bytes) = files.get(name) else { return StatusCode::NOT_FOUND.into_response() };
            // Each file is smaller than the first range that hf-hub asks for.
            let headers = [
                ("x-repo-commit", COMMIT.to_owned()),
                ("etag", name.replace(['/', '.'], "-")),
                ("content-range", format!("bytes 0-0/{}", bytes.len())),
            ];
            (headers, bytes.clone()).into_response()
        };
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
        Self { home: TempDir::new().unwrap(), endpoint }
    }

    async fn run(&self, model: &str, variables: &[(&str, &str)]) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_weight-sync-example"));
        command.args(["--model", model, "--steps", "0"]).current_dir(&self.home);
        for name in ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"] {
            command.env_remove(name);
        }
        command.env_remove("HF_HUB_OFFLINE").env_remove("HF_TOKEN").env("HOME", self.home.path());
        command.env("HF_ENDPOINT", &self.endpoint).env("NO_PROXY", "127.0.0.1");
        let output = command.envs(variables.iter().copied()).kill_on_drop(true).output();
        tokio::time::timeout(Duration::from_secs(120), output).await.expect("it hangs").unwrap()
    }

    async fn finds(&self, model: &str, variables: &[(&str, &str)], tensors: usize) {
        let output = self.run(model, variables).await;
        let report = String::from_utf8_lossy(&output.stdout);
        let is_right = report.contains(&format!("model: {tensors} tensor"));
        assert!(output.status.success() && is_right, "{variables:?}: {output:?}");
    }

    async fn fails(&self, model: &str, variables: &[(&str, &str)], cause: &str) {
        let output = self.run(model, variables).await;
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && error.contains(cause), "{output:?}");
    }
}

const OFFLINE: &[(&str, &str)] = &[("HF_HUB_OFFLINE", "1")];

#[tokio::test]
async fn the_cache_is_found_in_the_order_of_the_python_library() {
    let user = User::with_hub(Files::new()).await;
    let variables = [("HF_HUB_CACHE", "~/a"), ("HF_HOME", "~/b"), ("XDG_CACHE_HOME", "~/c")];
    let caches = ["a", "b/hub", "c/huggingface/hub", ".cache/huggingface/hub"];
    for (k, hub) in caches.iter().enumerate() {
        cache(&user.home.path().join(hub), sharded("", k + 1));
    }
    for k in 0..caches.len() {
        user.finds("org/model", &variables[k..], k + 1).await;
    }
}

#[tokio::test]
async fn a_half_downloaded_model_is_refused_offline_and_completed_online() {
    let user = User::with_hub(sharded("", 3)).await;
    user.fails("org/model", OFFLINE, "HF_HUB_OFFLINE is set").await;
    let mut half = sharded("", 3);
    half.pop_first();
    cache(&user.home.path().join(".cache/huggingface/hub"), half);
    user.fails("org/model", OFFLINE, "lacks 1 of its 3 shards").await;
    user.finds("org/model", &[], 3).await;
    user.finds("org/model", OFFLINE, 3).await;
}

#[tokio::test]
async fn an_adapter_is_downloaded_into_the_named_cache() {
    let user = User::with_hub(one_file("adapter_model.safetensors")).await;
    user.finds("org/model", &[("HF_HUB_CACHE", "~/a")], 1).await;
    user.finds("org/model", &[("HF_HUB_CACHE", "~/a"), OFFLINE[0]], 1).await;
    user.fails("org/model", OFFLINE, "HF_HUB_OFFLINE is set").await;
}

#[tokio::test]
async fn a_part_of_a_pipeline_is_named_after_a_colon() {
    let mut files = sharded("unet/", 2);
    files.extend(one_file("vae/diffusion_pytorch_model.safetensors"));
    let user = User::with_hub(files).await;
    user.fails("org/model", &[], "one of unet, vae").await;
    user.finds("org/model:unet", &[], 2).await;
    user.fails("org/model:vae", OFFLINE, "HF_HUB_OFFLINE is set").await;
    user.finds("org/model:vae/diffusion_pytorch_model.safetensors", &[], 1).await;
}

#[tokio::test]
async fn a_model_with_only_a_bin_says_so() {
    let user = User::with_hub(Files::from([("pytorch_model.bin".into(), vec![0])])).await;
    user.fails("org/model", &[], "only pytorch_model.bin").await;
}
