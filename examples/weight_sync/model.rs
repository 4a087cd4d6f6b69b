//! Finds the files of the model that `--model` names.
//!
//! That is a path, or a Hugging Face id. `ID:PART` names a subfolder or a file of a repository with
//! several models, such as a diffusers pipeline's `unet`.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use hf_hub::Cache;
use hf_hub::api::tokio::{Api, ApiBuilder, ApiError};
use stayput::safetensors::{Checkpoint, choose_file};

/// hf-hub would wait for ever for a hub that does not answer.
const LISTING_TIMEOUT: Duration = Duration::from_secs(60);

/// The model's file, or the index of its shards. A model on the hub is downloaded once.
pub async fn locate(model: &str) -> Result<PathBuf> {
    let path = Path::new(model);
    if path.is_dir() {
        return Ok(Checkpoint::open(path)?.path().to_owned());
    }
    if path.exists() {
        return Ok(path.to_owned());
    }
    let weights = Repository::named(model)?.weights().await;
    weights.map_err(|cause| anyhow!("{model:?}: no such file, and from Hugging Face: {cause}"))
}

/// Likewise for any of a model's other files, which lie beside its weights.
#[allow(dead_code, reason = "only the GPT-2 examples need more than the weights")]
pub async fn locate_file(model: &str, name: &str) -> Result<PathBuf> {
    let path = Path::new(model);
    if path.is_dir() {
        return Ok(path.join(name));
    }
    if path.exists() {
        return Ok(path.with_file_name(name));
    }
    let file = Repository::named(model)?.get(name).await;
    file.map_err(|cause| {
        anyhow!("{model:?}: no such file, and no {name} from Hugging Face: {cause}")
    })
}

/// A model on the hub, and the cache that Python's `huggingface_hub` uses too.
struct Repository {
    id: String,
    /// The model's subfolder with a slash after it, or nothing.
    folder: String,
    /// The file in it, if one was named.
    file: Option<String>,
    /// Where the user's token is.
    home: PathBuf,
    cache: Cache,
}

#[derive(serde::Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Repository {
    fn named(model: &str) -> Result<Self> {
        let (id, part) = model.split_once(':').unwrap_or((model, ""));
        ensure!(
            is_hub_id(id) && (part.is_empty() || stays_inside(part)),
            "{model:?}: no such file; give a safetensors file, a model's folder, or an id like \
             openai-community/gpt2"
        );
        let (folder, file) = match part.rsplit_once('/').unwrap_or(("", part)) {
            (folder, file) if is_file_name(file) => (folder, Some(file.to_owned())),
            _ => (part.trim_end_matches('/'), None),
        };
        let folder = if folder.is_empty() { String::new() } else { format!("{folder}/") };
        // Of these, hf-hub reads only `HF_HOME`.
        let home = path_variable("HF_HOME")
            .or_else(|| Some(path_variable("XDG_CACHE_HOME")?.join("huggingface")))
            .or_else(|| Some(std::env::home_dir()?.join(".cache/huggingface")))
            .context("there is no home folder for Hugging Face's cache; set HF_HOME")?;
        let cache = path_variable("HF_HUB_CACHE")
            .or_else(|| path_variable("HUGGINGFACE_HUB_CACHE"))
            .unwrap_or_else(|| home.join("hub"));
        Ok(Self { id: id.to_owned(), folder, file, home, cache: Cache::new(cache) })
    }

    async fn weights(&self) -> Result<PathBuf> {
        let cached = self.cached(self.file.as_deref().unwrap_or_default()).map(Checkpoint::open);
        let hub = match (cached, self.connect()) {
            (Some(Ok(checkpoint)), _) => return Ok(checkpoint.path().to_owned()),
            (Some(Err(fault)), Err(offline)) => return Err(anyhow!("{offline}: {fault}")),
            (_, hub) => hub?,
        };
        let listing = tokio::time::timeout(LISTING_TIMEOUT, hub.model(self.id.clone()).info())
            .await
            .context("it does not answer; check the network and HF_ENDPOINT")??;
        let files = listing.siblings.iter().map(|file| file.rfilename.strip_prefix(&self.folder));
        let files = Vec::from_iter(files.flatten().filter(|file| stays_inside(file)));
        let name = match &self.file {
            Some(file) => file,
            None => choose_file(&self.id, files.iter().copied())
                .map_err(|cause| anyhow!("{cause} (ID:NAME picks a file or a subfolder)"))?,
        };
        if !name.ends_with(".json") {
            return self.get(name).await;
        }
        // A cached index may be of an older version than the shards that come now.
        let path = self.download(&hub, name).await?;
        let Index { weight_map } = serde_json::from_slice(&std::fs::read(&path)?)
            .map_err(|cause| anyhow!("{name} is no safetensors index: {cause}"))?;
        for shard in files.iter().filter(|file| weight_map.values().any(|shard| shard == *file)) {
            self.get(shard).await?;
        }
        Ok(path)
    }

    async fn get(&self, name: &str) -> Result<PathBuf> {
        match self.cached(name) {
            Some(path) => Ok(path),
            None => self.download(&self.connect()?, name).await,
        }
    }

    /// With an empty name, the model's folder.
    fn cached(&self, name: &str) -> Option<PathBuf> {
        self.cache.model(self.id.clone()).get(&format!("{}{name}", self.folder))
    }

    fn connect(&self) -> Result<Api> {
        let offline = variable("HF_HUB_OFFLINE").unwrap_or_default().to_ascii_lowercase();
        ensure!(
            !["1", "on", "yes", "true"].contains(&&*offline),
            "HF_HUB_OFFLINE is set, and the cache {:?} lacks it; unset that, or set HF_HUB_CACHE",
            self.cache.path()
        );
        let mut hub = ApiBuilder::from_cache(Cache::new(self.home.join("hub")))
            .with_cache_dir(self.cache.path().clone());
        if let Some(endpoint) = variable("HF_ENDPOINT") {
            hub = hub.with_endpoint(endpoint);
        }
        if let Some(token) = variable("HF_TOKEN") {
            hub = hub.with_token(Some(token));
        }
        Ok(hub.build()?)
    }

    async fn download(&self, hub: &Api, name: &str) -> Result<PathBuf> {
        let name = format!("{}{name}", self.folder);
        match hub.model(self.id.clone()).download(&name).await {
            Err(ApiError::MissingHeader(_)) => self.download_whole(hub, &name).await,
            download => Ok(download?),
        }
    }

    /// Downloads into the cache from a mirror that names a file's version in its answer to `HEAD`,
    /// but not to the ranged `GET` that hf-hub asks with.
    async fn download_whole(&self, hub: &Api, name: &str) -> Result<PathBuf> {
        let url = hub.model(self.id.clone()).url(name);
        let head = hub.client().head(&url).send().await?.error_for_status()?;
        let commit =
            head.headers().get("x-repo-commit").context("it names no version")?.to_str()?;
        ensure!(commit.bytes().all(|byte| byte.is_ascii_hexdigit()), "its version is {commit:?}");
        let cache = self.cache.model(self.id.clone());
        let path = cache.pointer_path(commit).join(name);
        let folder = path.parent().expect("it is in a snapshot");
        std::fs::create_dir_all(folder)?;

        eprintln!("downloading {url}");
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        let mut response = hub.client().get(&url).send().await?.error_for_status()?;
        while let Some(chunk) = response.chunk().await? {
            file.write_all(&chunk)?;
        }
        file.persist(&path)?;
        cache.create_ref(commit)?;
        Ok(path)
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Python expands a `~` that no shell has.
fn path_variable(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    match path.strip_prefix("~") {
        Ok(rest) => Some(std::env::home_dir()?.join(rest)),
        Err(_) => Some(path),
    }
}

fn is_hub_id(model: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    model.split('/').count() <= 2 && model.split('/').all(is_name) && !is_file_name(model)
}

fn is_file_name(name: &str) -> bool {
    [".safetensors", ".json"].iter().any(|end| name.to_ascii_lowercase().ends_with(end))
}

fn stays_inside(path: &str) -> bool {
    !path.starts_with('/') && !path.split('/').any(|part| part == "..")
}
