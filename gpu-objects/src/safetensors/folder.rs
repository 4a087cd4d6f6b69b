//! Which of a folder's files is its model.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::index::Index;
use super::{file_error, names};
use crate::TensorError;

/// How many names an error lists.
const LISTED_LIMIT: usize = 8;

/// The file or index that [`Checkpoint::open`](super::Checkpoint::open) would read in a folder with
/// these files. It reads nothing, so it can pick what to download from a listing.
///
/// The names are relative to the folder. `folder`, and any names in subfolders, serve only to word
/// the error.
pub fn choose_file<'a>(
    folder: impl AsRef<Path>,
    files: impl IntoIterator<Item = &'a str>,
) -> Result<&'a str, TensorError> {
    let mut files = Vec::from_iter(files);
    files.retain(|file| !file.split('/').any(names::is_hidden));
    files.sort_unstable();
    let (nested, files): (Vec<_>, Vec<_>) = files.into_iter().partition(|file| file.contains('/'));
    let cause = match candidates(&files)[..] {
        [] => why_none(&files, &nested),
        [file] if !names::is_one_of_several(file) => return Ok(file),
        ref several if several.iter().all(|file| names::is_one_of_several(file)) => format!(
            "it has shards ({}) but no *.safetensors.index.json; download or copy the index too",
            listed(several)
        ),
        ref several => format!("it has several models; name one of {}", listed(several)),
    };
    Err(file_error(folder.as_ref(), cause))
}

/// The files that have the best claim.
fn candidates<'a>(files: &[&'a str]) -> Vec<&'a str> {
    let has_index = files.iter().any(|file| names::is_index(file));
    let is_whole = |file| names::is_weights(file) && !(has_index && names::is_one_of_several(file));
    let mut found = files.to_vec();
    found.retain(|file| names::is_index(file) || is_whole(file));
    let models = Vec::from_iter(found.iter().map(|file| names::model_of(file)));
    found.retain(|file| {
        let (model, is_variant) = names::model_of(file);
        !(is_variant && models.contains(&(model, false)))
    });
    let preferences: [fn(&str) -> bool; 3] =
        [|file| file == names::INDEX, names::is_index, |file| file == names::WEIGHTS];
    if let Some(is_best) = preferences.iter().find(|is| found.iter().any(|file| is(file))) {
        found.retain(|file| is_best(file));
    }
    found
}

fn why_none(files: &[&str], nested: &[&str]) -> String {
    let nested = nested.iter().filter(|file| names::is_weights(file));
    let mut parts = Vec::from_iter(nested.filter_map(|file| Some(file.rsplit_once('/')?.0)));
    parts.dedup();
    let others = Vec::from_iter(files.iter().copied().filter(|f| names::is_another_format(f)));
    if !parts.is_empty() {
        format!("its models are in subfolders; name one of {}", listed(&parts))
    } else if !others.is_empty() {
        format!(
            "it has no .safetensors file, only {} in another format; download the model's \
             safetensors, or convert it, as `save_pretrained` of transformers does",
            listed(&others)
        )
    } else {
        "it has no .safetensors file; name a model's folder, its index or its file".into()
    }
}

fn listed(names: &[&str]) -> String {
    match names.split_at_checked(LISTED_LIMIT) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

/// The file or index of the model in `folder`.
pub fn model_in(folder: &Path) -> Result<PathBuf, TensorError> {
    let listing = list(folder).map_err(|cause| file_error(folder, cause))?;
    let (parts, mut files): (Vec<_>, Vec<_>) =
        listing.into_iter().partition(|name| folder.join(name).is_dir());
    for part in parts {
        let inside = list(&folder.join(&part)).unwrap_or_default();
        files.extend(inside.iter().map(|name| format!("{part}/{name}")));
    }
    Ok(folder.join(choose_file(folder, files.iter().map(String::as_str))?))
}

/// Fails if `path` holds only a part of a model.
pub fn check_whole(path: &Path) -> Result<(), TensorError> {
    let (folder, name) = (parent(path), path.file_name().unwrap_or_default().to_string_lossy());
    let refuse = |what: String| {
        Err(file_error(path, format!("{what}, or read just this file with Checkpoint::open_shard")))
    };
    // Neighbours that cannot be read say nothing about this file.
    let beside = list(folder).unwrap_or_default();
    for index in beside.iter().filter(|file| names::is_index(file) && !names::is_hidden(file)) {
        let path = folder.join(index);
        let Ok(index) = Index::read(&path) else { continue };
        let shards = index.shards();
        if shards.len() > 1 && shards.contains(&*name) {
            let (count, path) = (shards.len(), path.display());
            return refuse(format!(
                "it is one of a model's {count} shards; name the index, {path}"
            ));
        }
    }
    match names::shard_numbers(&name) {
        Some((_, count)) if count > 1 => refuse(format!(
            "it is one of a model's {count} shards; name a folder with all of them and their index"
        )),
        _ => Ok(()),
    }
}

/// The names in a folder, in order.
pub fn list(folder: &Path) -> io::Result<Vec<String>> {
    let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into()));
    let mut names = names.collect::<io::Result<Vec<String>>>()?;
    names.sort_unstable();
    Ok(names)
}

/// Links are not followed: in the hub's cache a file's neighbours lie beside its link.
pub fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
