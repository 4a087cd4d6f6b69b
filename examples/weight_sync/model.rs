//! Finds the files of the model that `--model` names.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hf_hub::api::tokio::{Api, ApiBuilder, ApiError};

const WEIGHTS: &str = "model.safetensors";

/// A file, a folder with a model in it, or a Hugging Face id, which is downloaded once.
pub async fn locate(model: &str) -> Result<PathBuf> {
    locate_file(model, WEIGHTS).await
}

/// Likewise for any of a model's files, which lie beside its weights.
pub async fn locate_file(model: &str, name: &str) -> Result<PathBuf> {
    let path = Path::new(model);
    if path.is_dir() {
        return Ok(path.join(name));
    }
    if path.exists() {
        return Ok(if name == WEIGHTS { path.to_owned() } else { path.with_file_name(name) });
    }
    if !is_hub_id(model) {
        bail!(
            "{model:?}: no such file; give a safetensors file, or an id like openai-community/gpt2"
        );
    }
    let token = std::env::var("HF_TOKEN").ok().filter(|token| !token.is_empty());
    let mut hub = ApiBuilder::from_env().with_progress(true);
    if token.is_some() {
        hub = hub.with_token(token);
    }
    let hub = hub.build()?;
    let download = match hub.model(model.to_owned()).get(name).await {
        Err(ApiError::MissingHeader(_)) => download_whole(&hub, model, name).await,
        download => download.map_err(Into::into),
    };
    download.map_err(|cause| {
        anyhow!("{model:?}: no such file, and no {name} from Hugging Face: {cause}")
    })
}

/// Downloads into hf-hub's cache from a mirror that names a file's version in its answer to `HEAD`,
/// but not to the ranged `GET` that hf-hub asks with.
async fn download_whole(hub: &Api, model: &str, name: &str) -> Result<PathBuf> {
    let url = hub.model(model.to_owned()).url(name);
    let head = hub.client().head(&url).send().await?.error_for_status()?;
    let commit = head.headers().get("x-repo-commit").context("it names no version")?.to_str()?;
    ensure!(commit.bytes().all(|byte| byte.is_ascii_hexdigit()), "its version is {commit:?}");
    let cache = hf_hub::Cache::from_env().model(model.to_owned());
    let folder = cache.pointer_path(commit);
    std::fs::create_dir_all(&folder)?;

    eprintln!("downloading {url}");
    let mut file = tempfile::NamedTempFile::new_in(&folder)?;
    let mut response = hub.client().get(&url).send().await?.error_for_status()?;
    while let Some(chunk) = response.chunk().await? {
        file.write_all(&chunk)?;
    }
    file.persist(folder.join(name))?;
    cache.create_ref(commit)?;
    Ok(folder.join(name))
}

fn is_hub_id(model: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    model.split('/').count() <= 2
        && model.split('/').all(is_name)
        && !model.to_ascii_lowercase().ends_with(".safetensors")
}
