//! Writes a model under temporary names, for `commit` to put in place.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Permissions, TryLockError};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::TempPath;

use super::commit::{self, STAGED, Staged, Step};
use super::index::{self, Index};
use super::{Checkpoint, file, file_error, folder, names};
use crate::{Tensor, TensorError};

/// A shard's name has five digits for its number.
const SHARDS_LIMIT: usize = 99_999;

type Named<'a> = (String, &'a Tensor);

/// How to save a model: with what metadata, and whether in shards.
#[derive(Clone, Debug, Default)]
#[must_use = "nothing is saved until `write`"]
pub struct Save {
    metadata: Option<BTreeMap<String, String>>,
    shard_bytes: Option<u64>,
}

impl Save {
    /// One file, with the metadata of the model that it replaces.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives each file exactly this `__metadata__`.
    pub fn metadata(
        mut self,
        metadata: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        self.metadata = Some(metadata.into_iter().map(|(k, v)| (k.into(), v.into())).collect());
        self
    }

    /// Saves a folder of shards with an index, as `transformers` does. A shard has at most this many
    /// bytes of tensors, or else one tensor.
    pub fn shard_bytes(mut self, shard_bytes: u64) -> Self {
        self.shard_bytes = Some(shard_bytes);
        self
    }

    /// Saves named tensors of any layout and device, copying one at a time to the host.
    ///
    /// `path` is the file, or with [`shard_bytes`](Self::shard_bytes) the folder, which is made if
    /// need be. After a crash or an error it holds the whole old model or the whole new one.
    ///
    /// Shards replace the folder's `model.safetensors`, and its `model.safetensors.index.json` with
    /// the old shards. A file `NAME` replaces `NAME.index.json` and its shards. Other files stay.
    pub fn write<'a, N: AsRef<str>>(
        &self,
        path: impl AsRef<Path>,
        tensors: impl IntoIterator<Item = (N, &'a Tensor)>,
    ) -> Result<(), TensorError> {
        let path = path.as_ref();
        let tensors = checked(path, tensors)?;
        let Some(shard_bytes) = self.shard_bytes else { return self.write_file(path, &tensors) };
        let shards = split(&tensors, shard_bytes).map_err(|cause| file_error(path, cause))?;
        if path.is_file() {
            return Err(file_error(path, "it is a file; name a folder for the shards"));
        }
        fs::create_dir_all(path).map_err(|cause| file_error(path, cause))?;
        let _lock = FolderLock::take(path)?;
        let steps = self.stage_shards(path, &shards)?;
        commit::run(path, &steps).map_err(|cause| file_error(path, cause))
    }

    fn write_file(&self, path: &Path, tensors: &[Named]) -> Result<(), TensorError> {
        let Some(name) = path.file_name().filter(|_| !path.is_dir()) else {
            return Err(file_error(path, "not a file's name; name one, or set Save::shard_bytes"));
        };
        let (folder, name) = (folder::parent(path), name.to_string_lossy());
        let index = format!("{name}.index.json");
        let old_shards = shards_of(&folder.join(&index)).unwrap_or_default();
        let is_sharded = !old_shards.is_empty() && !old_shards.contains(&*name);
        let old = if is_sharded { &folder.join(&index) } else { path };
        let metadata = self.metadata_over(old, is_sharded);
        let write = |file: &File| file::write(file, path, tensors, &metadata);
        let staged = stage(path, ".saving-", old, write)?;

        let [before, after] = commit::around_file(&name, index, old_shards);
        commit::run(folder, &before).map_err(|cause| file_error(path, cause))?;
        staged.persist(path).map_err(|cause| file_error(path, cause.error))?;
        commit::run(folder, &after).map_err(|cause| file_error(path, cause))
    }

    /// Writes every file, and returns the steps that put them in place.
    fn stage_shards(&self, folder: &Path, shards: &[&[Named]]) -> Result<Vec<Step>, TensorError> {
        let index = folder.join(names::INDEX);
        let (is_sharded, old_shards) = (index.exists(), shards_of(&index));
        let listing = folder::list(folder).map_err(|cause| file_error(folder, cause))?;
        // What a crashed save has left may take the room that this one needs.
        let is_unused = |name| old_shards.as_ref().map_or(!is_sharded, |old| !old.contains(name));
        let left = listing.iter().filter(|name| name.starts_with(STAGED) && is_unused(*name));
        commit::run(folder, &Vec::from_iter(left.cloned().map(Step::Remove)))
            .map_err(|cause| file_error(folder, cause))?;

        let old = if is_sharded { &index } else { &folder.join(names::WEIGHTS) };
        let metadata = self.metadata_over(old, is_sharded);
        let proper = Vec::from_iter((1..=shards.len()).map(|k| names::shard(k, shards.len())));
        let mut files = Vec::new();
        for (shard, name) in shards.iter().zip(&proper) {
            let path = folder.join(name);
            files.push(stage(&path, STAGED, old, |f| file::write(f, &path, shard, &metadata))?);
        }
        let stage_index = |files: &[String]| {
            let (mut weight_map, mut total_bytes) = (BTreeMap::new(), 0);
            for (shard, file) in shards.iter().zip(files) {
                weight_map.extend(shard.iter().map(|(name, _)| (&**name, &**file)));
                total_bytes += shard.iter().map(|(_, it)| it.len_bytes() as u64).sum::<u64>();
            }
            let text = index::text(&index, weight_map, total_bytes)?;
            stage(&index, STAGED, old, |mut file| {
                file.write_all(text.as_bytes()).map_err(|cause| file_error(&index, cause))
            })
        };
        let shards = Vec::from_iter(files.iter().map(name_of));
        let (first, last) = (stage_index(&shards)?, stage_index(&proper)?);
        let staged = Staged { shards, first_index: name_of(&first), last_index: name_of(&last) };
        // From here on an index may name them, so a failure must leave them.
        files.into_iter().chain([first, last]).for_each(|mut file| file.disable_cleanup(true));
        Ok(commit::shards(staged, &listing, &old_shards.unwrap_or_default()))
    }

    /// An old model that cannot be read has no metadata to keep, and may still be replaced.
    fn metadata_over(&self, old: &Path, is_index: bool) -> BTreeMap<String, String> {
        self.metadata.clone().unwrap_or_else(|| {
            let old = if is_index { Checkpoint::open(old) } else { Checkpoint::open_shard(old) };
            old.map(|old| old.metadata().clone()).unwrap_or_default()
        })
    }
}

/// The tensors in the order of their names.
fn checked<'a, N: AsRef<str>>(
    path: &Path,
    tensors: impl IntoIterator<Item = (N, &'a Tensor)>,
) -> Result<Vec<Named<'a>>, TensorError> {
    let mut named = BTreeMap::new();
    for (name, tensor) in tensors {
        let name = name.as_ref();
        if name == "__metadata__" {
            return Err(file_error(path, "the format reserves the name __metadata__; rename it"));
        }
        tensor.check_valid()?;
        if named.insert(name.to_owned(), tensor).is_some() {
            return Err(file_error(path, format!("two tensors are named {name:?}; rename one")));
        }
    }
    Ok(named.into_iter().collect())
}

fn split<'t, 'a>(
    mut tensors: &'t [Named<'a>],
    shard_bytes: u64,
) -> Result<Vec<&'t [Named<'a>]>, String> {
    if shard_bytes == 0 {
        return Err("shard_bytes is 0; give a shard's size, or leave it out for one file".into());
    }
    let mut shards = Vec::new();
    while !tensors.is_empty() {
        let mut room = Some(shard_bytes);
        let fitting = tensors.iter().take_while(|(_, tensor)| {
            room = room.and_then(|room| room.checked_sub(tensor.len_bytes() as u64));
            room.is_some()
        });
        let (shard, rest) = tensors.split_at(fitting.count().max(1));
        shards.push(shard);
        tensors = rest;
    }
    match shards.len() {
        0 => Err("there are no tensors to shard; give at least one".into()),
        1..=SHARDS_LIMIT => Ok(shards),
        count => Err(format!("{count} shards are over {SHARDS_LIMIT}; raise shard_bytes")),
    }
}

fn shards_of(index: &Path) -> Option<BTreeSet<String>> {
    Some(Index::read(index).ok()?.weight_map.into_values().collect())
}

/// A synced, hidden file that is to become `path`, with the permissions of `old` if that exists.
fn stage(
    path: &Path,
    prefix: &str,
    old: &Path,
    write: impl FnOnce(&File) -> Result<(), TensorError>,
) -> Result<TempPath, TensorError> {
    // `transformers` tells a shard's format by its extension.
    let suffix = if prefix == STAGED { names::EXTENSION } else { "" };
    let mut builder = tempfile::Builder::new();
    // The umask then decides, as for any new file.
    builder.prefix(prefix).suffix(suffix).permissions(Permissions::from_mode(0o666));
    let file =
        builder.tempfile_in(folder::parent(path)).map_err(|cause| file_error(path, cause))?;
    // Some file systems have no permissions.
    let _ = fs::metadata(old).and_then(|old| file.as_file().set_permissions(old.permissions()));
    write(file.as_file())?;
    file.as_file().sync_all().map_err(|cause| file_error(path, cause))?;
    Ok(file.into_temp_path())
}

fn name_of(staged: &TempPath) -> String {
    staged.file_name().expect("a staged file has a name").to_string_lossy().into_owned()
}

/// Keeps two saves from removing each other's shards.
struct FolderLock(File);

impl FolderLock {
    fn take(folder: &Path) -> Result<Self, TensorError> {
        let file = File::open(folder).map_err(|cause| file_error(folder, cause))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => {
                Err(file_error(folder, "another save is writing here; wait, or use another folder"))
            }
            // Some file systems have no locks.
            Ok(()) | Err(TryLockError::Error(_)) => Ok(Self(file)),
        }
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        // Closing is not enough while a forked child has the descriptor.
        let _ = self.0.unlock();
    }
}

#[cfg(test)]
mod tests {
    use super::super::load;
    use super::*;

    fn model(value: u8) -> BTreeMap<String, Tensor> {
        ["a", "b", "c"].map(|name| (name.into(), Tensor::full(&[4], value).unwrap())).into()
    }

    /// Invariant 1 of `commit`, over one file, as many shards, and fewer.
    #[test]
    fn a_crash_after_any_step_leaves_a_whole_model_and_the_next_save_cleans_up() {
        let (old, new) = (model(1), model(2));
        let tensors = checked(Path::new(""), &new).unwrap();
        for old_shard_bytes in [None, Some(4), Some(8)] {
            for done in 0.. {
                let folder = tempfile::tempdir().unwrap();
                let folder = folder.path();
                match old_shard_bytes {
                    Some(bytes) => Save::new().shard_bytes(bytes).write(folder, &old).unwrap(),
                    None => Save::new().write(folder.join(names::WEIGHTS), &old).unwrap(),
                }
                let steps = Save::new().stage_shards(folder, &split(&tensors, 4).unwrap()).unwrap();
                let Some(steps) = steps.get(..done) else { break };
                commit::run(folder, steps).unwrap();
                let is_committed = steps.iter().any(|step| matches!(step, Step::Rename { .. }));
                let expected = if is_committed { &new } else { &old };
                assert_eq!(load(folder).as_ref(), Ok(expected), "after {done} steps");

                // A second crash, while staging, must not cost the model either.
                Save::new().stage_shards(folder, &[&tensors]).unwrap();
                assert_eq!(load(folder).as_ref(), Ok(expected), "after {done} steps");
                Save::new().shard_bytes(100).write(folder, &old).unwrap();
                assert_eq!(folder::list(folder).unwrap(), [&names::shard(1, 1), names::INDEX]);
            }
        }
    }
}
