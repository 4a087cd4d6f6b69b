//! Reads and writes models in [safetensors](https://huggingface.co/docs/safetensors): one file, or
//! shards with an index.
//!
//! [`load`] and [`save`] move a whole model. [`Checkpoint`] reads some names or slices, and
//! [`Save`] writes shards and metadata. All of them block the calling thread.

mod checkpoint;
mod commit;
mod file;
mod folder;
mod index;
mod names;
mod save;
mod slice;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

pub use checkpoint::Checkpoint;
pub use folder::choose_file;
pub use save::Save;

use crate::{Tensor, TensorError};

/// Loads every tensor of a file, an index or a folder into host memory, each aligned for its type.
///
/// [`Checkpoint::open`] says which paths are accepted.
pub fn load(path: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>, TensorError> {
    Checkpoint::open(path)?.load_all()
}

/// Saves named tensors of any layout and device as one file, which appears whole or not at all.
///
/// It keeps the metadata of the file that it replaces. [`Save::write`] has the rules.
pub fn save<'a, N: AsRef<str>>(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (N, &'a Tensor)>,
) -> Result<(), TensorError> {
    Save::new().write(path, tensors)
}

fn file_error(path: &Path, cause: impl Display) -> TensorError {
    // A cause may quote the file, and an error is one line.
    let plain = |text: String| text.replace(char::is_control, " ");
    TensorError::File { path: plain(path.display().to_string()), cause: plain(cause.to_string()) }
}
