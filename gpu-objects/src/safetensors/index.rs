//! The index of a sharded model, which says what file has each tensor.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use super::file::open_regular;
use super::file_error;
use crate::{BoxError, TensorError};

const LIMIT_BYTES: u64 = 100_000_000;

pub struct Index {
    /// For each tensor, its shard's path from the index's folder.
    pub weight_map: BTreeMap<String, String>,
    path: PathBuf,
    /// Kept open so that no later file gets its inode.
    file: File,
}

#[derive(Deserialize)]
struct Stored {
    weight_map: BTreeMap<String, String>,
}

impl Index {
    pub fn read(path: &Path) -> Result<Self, TensorError> {
        Self::parse(path).map_err(|cause| file_error(path, cause))
    }

    fn parse(path: &Path) -> Result<Self, BoxError> {
        let (file, mut bytes) = (open_regular(path)?, Vec::new());
        if (&file).take(LIMIT_BYTES + 1).read_to_end(&mut bytes)? as u64 > LIMIT_BYTES {
            return Err(format!("an index has at most {LIMIT_BYTES} bytes; save it again").into());
        }
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        let Stored { mut weight_map } = serde_json::from_str(&text).map_err(|cause| {
            format!(
                "not a safetensors index: {cause}; name the model's folder, or download it again"
            )
        })?;
        if weight_map.is_empty() {
            return Err("its weight_map names no tensor; download or save it again".into());
        }
        for shard in weight_map.values_mut() {
            *shard = within_folder(shard).ok_or_else(|| {
                format!(
                    "the shard {shard:?} is not inside the index's folder; put it there, and name \
                     it by a relative path with no `..`"
                )
            })?;
        }
        Ok(Self { weight_map, path: path.to_owned(), file })
    }

    pub fn shards(&self) -> BTreeSet<&str> {
        self.weight_map.values().map(String::as_str).collect()
    }

    /// Whether its path now leads to another file.
    pub fn is_replaced(&self) -> bool {
        let identity = |stat: fs::Metadata| (stat.dev(), stat.ino());
        fs::metadata(&self.path).map(identity).ok() != self.file.metadata().map(identity).ok()
    }
}

/// One spelling for each path. Only the text is judged, since the hub's cache links every file to
/// another folder.
fn within_folder(shard: &str) -> Option<String> {
    let parts = Path::new(shard).components().filter(|part| *part != Component::CurDir);
    let parts = parts.map(|part| match part {
        Component::Normal(name) => name.to_str(),
        _ => None,
    });
    Some(parts.collect::<Option<Vec<_>>>()?.join("/")).filter(|path| !path.is_empty())
}

/// The text of the index at `path`, as `transformers` writes it.
pub fn text(
    path: &Path,
    weight_map: BTreeMap<&str, &str>,
    total_bytes: u64,
) -> Result<String, TensorError> {
    let index =
        serde_json::json!({ "metadata": { "total_size": total_bytes }, "weight_map": weight_map });
    let text = format!("{index:#}\n");
    if text.len() as u64 > LIMIT_BYTES {
        let cause = format!("an index has at most {LIMIT_BYTES} bytes; save fewer tensors");
        return Err(file_error(path, cause));
    }
    Ok(text)
}
