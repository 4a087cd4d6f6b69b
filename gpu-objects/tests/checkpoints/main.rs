//! Models on disk: folders, shards, slices and saving.

mod folders;
mod saving;
mod slices;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::path::Path;

use stayput_gpu_objects::safetensors::Save;
use stayput_gpu_objects::{Tensor, TensorError};
use tempfile::TempDir;

const INDEX: &str = "model.safetensors.index.json";
const SHARDS: [&str; 3] = [
    "model-00001-of-00003.safetensors",
    "model-00002-of-00003.safetensors",
    "model-00003-of-00003.safetensors",
];

/// Three tensors of eight bytes.
fn model(value: u8) -> BTreeMap<String, Tensor> {
    ["a", "b", "c"].map(|name| (name.into(), Tensor::full(&[2, 4], value).unwrap())).into()
}

/// A folder with `model(1)` in [`SHARDS`].
fn sharded() -> TempDir {
    let folder = TempDir::new().unwrap();
    Save::new().shard_bytes(8).write(&folder, &model(1)).unwrap();
    folder
}

fn listing(folder: impl AsRef<Path>) -> Vec<String> {
    let names = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names = Vec::from_iter(names.map(|name| name.into_string().unwrap()));
    names.sort();
    names
}

#[track_caller]
fn assert_refused(result: Result<impl Debug, TensorError>, mentions: &[&str]) {
    let error = result.unwrap_err().to_string();
    assert!(mentions.iter().all(|text| error.contains(text)), "{error:?} lacks {mentions:?}");
}
