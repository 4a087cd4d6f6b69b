//! A model on disk, whose tensors are read on demand.

use std::collections::BTreeMap;
use std::ops::RangeBounds;
use std::path::{Path, PathBuf};

use super::file::{Entry, Reader};
use super::index::Index;
use super::{file_error, folder, slice};
use crate::{DType, Tensor, TensorError};

/// How often opening starts again because a save has replaced the index.
const ATTEMPTS_LIMIT: usize = 16;

/// A model on disk, of which only the headers have been read.
///
/// It keeps its files open, so it goes on reading the same model after a save has replaced it.
/// Several threads may load from it at once.
#[derive(Debug)]
pub struct Checkpoint {
    path: PathBuf,
    files: Vec<Reader>,
    /// Each with the position of its file.
    entries: BTreeMap<String, (usize, Entry)>,
    metadata: BTreeMap<String, String>,
}

impl Checkpoint {
    /// Opens a file, an index with its shards, or a folder.
    ///
    /// A folder stands for its `*.safetensors.index.json`, or else its `model.safetensors`, or else
    /// its one `*.safetensors`. A variant such as `model.fp16.safetensors` gives way to the plain
    /// model. One shard of several is refused; see [`open_shard`](Self::open_shard).
    pub fn open(path: impl AsRef<Path>) -> Result<Self, TensorError> {
        let path = path.as_ref();
        let path = if path.is_dir() { &folder::model_in(path)? } else { path };
        if path.extension().is_some_and(|extension| extension == "json") {
            return Self::open_index(path);
        }
        let checkpoint = Self::open_shard(path)?;
        folder::check_whole(path)?;
        Ok(checkpoint)
    }

    /// Opens just this file, even if it holds only a part of a model.
    pub fn open_shard(path: impl AsRef<Path>) -> Result<Self, TensorError> {
        let mut checkpoint = Self::empty(path.as_ref());
        checkpoint.add(path.as_ref())?;
        Ok(checkpoint)
    }

    fn open_index(path: &Path) -> Result<Self, TensorError> {
        for _ in 0..ATTEMPTS_LIMIT {
            let index = Index::read(path)?;
            let opened = Self::open_shards(path, &index);
            // A save replaces the index before it touches a shard that the index names.
            if !index.is_replaced() {
                return opened;
            }
        }
        Err(file_error(path, "it is replaced faster than it can be opened; save it less often"))
    }

    fn open_shards(path: &Path, index: &Index) -> Result<Self, TensorError> {
        let (folder, shards) = (folder::parent(path), Vec::from_iter(index.shards()));
        let is_missing = |shard: &&&str| matches!(folder.join(shard).try_exists(), Ok(false));
        if let missing @ [first, ..] = &Vec::from_iter(shards.iter().filter(is_missing))[..] {
            let (missing, count) = (missing.len(), shards.len());
            let cause = format!(
                "the folder lacks {missing} of its {count} shards, first {first}; download or copy \
                 them, or delete the index if it is left from an older model"
            );
            return Err(file_error(path, cause));
        }
        let mut checkpoint = Self::empty(path);
        for shard in &shards {
            checkpoint.add(&folder.join(shard))?;
        }
        for name in index.weight_map.keys().chain(checkpoint.entries.keys()) {
            let listed = index.weight_map.get(name).map(String::as_str);
            let found = checkpoint.entries.get(name).map(|&(file, _)| shards[file]);
            if listed != found {
                let [listed, found] = [listed, found].map(|shard| shard.unwrap_or("no shard"));
                let cause = format!(
                    "it puts tensor {name:?} in {listed}, but that is in {found}; download or save \
                     the index and its shards again, together"
                );
                return Err(file_error(path, cause));
            }
        }
        Ok(checkpoint)
    }

    fn empty(path: &Path) -> Self {
        let (entries, metadata) = Default::default();
        Self { path: path.to_owned(), files: Vec::new(), entries, metadata }
    }

    fn add(&mut self, path: &Path) -> Result<(), TensorError> {
        let (reader, header) = Reader::open(path)?;
        for (name, entry) in header.entries {
            if let Some(&(other, _)) = self.entries.get(&name) {
                let other = self.files[other].path.display();
                let cause = format!(
                    "tensor {name:?} is also in {other}; download or save the shards again, together"
                );
                return Err(file_error(path, cause));
            }
            self.entries.insert(name, (self.files.len(), entry));
        }
        for (key, value) in header.metadata {
            self.metadata.entry(key).or_insert(value);
        }
        self.files.push(reader);
        Ok(())
    }

    /// The file or the index that was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Each tensor's name, type and shape, in the order of the names.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, DType, &[usize])> {
        self.entries.iter().map(|(name, (_, entry))| (&**name, entry.dtype, entry.layout.shape()))
    }

    /// The `__metadata__` of all its files. Where shards disagree on a key, the first one counts.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// Reads one tensor into host memory.
    pub fn load(&self, name: &str) -> Result<Tensor, TensorError> {
        let (file, entry) = self.find(name)?;
        let read = |bytes: &mut [u8]| file.read(entry.offset_bytes, bytes);
        Tensor::on_host(entry.dtype, entry.layout.shape(), read)
    }

    /// Reads the positions in `range` along dimension `dim` of one tensor into host memory.
    ///
    /// The rest of the tensor is not read, except for gaps of under 4 KiB between the slice's rows.
    pub fn load_slice(
        &self,
        name: &str,
        dim: usize,
        range: impl RangeBounds<usize>,
    ) -> Result<Tensor, TensorError> {
        let (file, entry) = self.find(name)?;
        slice::load(file, entry, dim, range).map_err(|error| match error {
            TensorError::Shape { shape, reason } => {
                TensorError::shape(&shape, format!("tensor {name:?}: {reason}"))
            }
            other => other,
        })
    }

    /// Reads every tensor into host memory.
    pub fn load_all(&self) -> Result<BTreeMap<String, Tensor>, TensorError> {
        let mut entries = Vec::from_iter(&self.entries);
        // In the files' own order, the kernel reads ahead.
        entries.sort_by_key(|(_, (file, entry))| (*file, entry.offset_bytes));
        entries.into_iter().map(|(name, _)| Ok((name.clone(), self.load(name)?))).collect()
    }

    fn find(&self, name: &str) -> Result<(&Reader, &Entry), TensorError> {
        let (file, entry) = self.entries.get(name).ok_or_else(|| {
            let cause = format!("it has no tensor {name:?}; Checkpoint::iter lists its names");
            file_error(&self.path, cause)
        })?;
        Ok((&self.files[*file], entry))
    }
}
