//! The format of one file: a length, a JSON header, and the tensors' bytes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use safetensors::tensor::{Metadata, TensorInfo};

use super::file_error;
use crate::layout::Layout;
use crate::{BoxError, DType, Device, Tensor, TensorError};

/// The format's own limit.
const HEADER_LIMIT_BYTES: u64 = 100_000_000;
const LENGTH_BYTES: u64 = 8;

/// Where a tensor lies in its file.
#[derive(Debug)]
pub struct Entry {
    pub dtype: DType,
    pub layout: Layout,
    pub offset_bytes: u64,
}

/// What a file says of itself.
pub struct Header {
    pub entries: BTreeMap<String, Entry>,
    pub metadata: BTreeMap<String, String>,
}

/// An open file, which stays the same if a save replaces it.
#[derive(Debug)]
pub struct Reader {
    pub path: PathBuf,
    file: File,
}

impl Reader {
    pub fn open(path: &Path) -> Result<(Self, Header), TensorError> {
        let (file, header, start) = read_header(path).map_err(|cause| file_error(path, cause))?;
        let mut entries = BTreeMap::new();
        for (name, info) in header.tensors() {
            let dtype = DType::from_stored(info.dtype).ok_or_else(|| {
                file_error(path, format!("tensor {name:?} has the unknown type {}", info.dtype))
            })?;
            let layout = Layout::contiguous(&info.shape)
                .map_err(|error| file_error(path, format!("tensor {name:?} has a {error}")))?;
            let offset_bytes = start + info.data_offsets.0 as u64;
            entries.insert(name, Entry { dtype, layout, offset_bytes });
        }
        let metadata = header.metadata().clone().into_iter().flatten().collect();
        Ok((Self { path: path.to_owned(), file }, Header { entries, metadata }))
    }

    pub fn read(&self, offset_bytes: u64, target: &mut [u8]) -> Result<(), TensorError> {
        self.file.read_exact_at(target, offset_bytes).map_err(|cause| {
            file_error(&self.path, format!("{cause}; if it has changed, open it again"))
        })
    }
}

pub fn open_regular(path: &Path) -> Result<File, BoxError> {
    // Asked before opening, because opening a pipe would wait for a writer.
    if !fs::metadata(path)?.is_file() {
        return Err("not a file; name the .safetensors file itself".into());
    }
    File::open(path).map_err(|cause| match cause.raw_os_error() {
        Some(libc::EMFILE) => {
            format!("{cause}; each shard stays open, so raise `ulimit -n`").into()
        }
        _ => cause.into(),
    })
}

/// The file, its checked header, and where its tensors start.
fn read_header(path: &Path) -> Result<(File, Metadata, u64), BoxError> {
    let mut file = open_regular(path)?;
    let file_bytes = file.metadata()?.len();
    let cut_short = |needed: u64| {
        format!(
            "cut short: it has {file_bytes} bytes and needs {needed}; download or save it again"
        )
    };
    if file_bytes < LENGTH_BYTES {
        return Err(cut_short(LENGTH_BYTES).into());
    }
    let mut start = [0; LENGTH_BYTES as usize];
    file.read_exact(&mut start)?;
    let header_bytes = u64::from_le_bytes(start);
    if header_bytes > HEADER_LIMIT_BYTES {
        let hint = match &start {
            b"version " => "it looks like a Git LFS pointer; run `git lfs pull`",
            [b'P', b'K', 3, 4, ..] => "it looks like a zip or PyTorch archive; convert it first",
            [b'G', b'G', b'U', b'F', ..] => "it looks like a GGUF file; convert it first",
            _ => "it does not start with the length of a header",
        };
        return Err(format!("not a safetensors file: {hint}").into());
    }
    if LENGTH_BYTES + header_bytes > file_bytes {
        return Err(cut_short(LENGTH_BYTES + header_bytes).into());
    }
    let mut text = vec![0; header_bytes as usize];
    file.read_exact(&mut text)?;
    let header: Metadata = serde_json::from_slice(&text)
        .map_err(|cause| format!("malformed safetensors header: {cause}"))?;
    let needed = (LENGTH_BYTES + header_bytes).saturating_add(header.data_len() as u64);
    if needed > file_bytes {
        return Err(cut_short(needed).into());
    }
    if needed < file_bytes {
        let extra = file_bytes - needed;
        return Err(
            format!("malformed: {extra} bytes follow the last tensor; save it again").into()
        );
    }
    Ok((file, header, LENGTH_BYTES + header_bytes))
}

/// Writes a file that errors call `path`. At most one tensor at a time is copied to the host.
pub fn write(
    file: &File,
    path: &Path,
    tensors: &[(String, &Tensor)],
    metadata: &BTreeMap<String, String>,
) -> Result<(), TensorError> {
    let mut tensors = Vec::from_iter(tensors);
    // With the widest types first, each tensor is aligned for readers that map the file.
    tensors.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().to_stored()));
    let header = header_of(&tensors, metadata).map_err(|cause| file_error(path, cause))?;
    let failed = |cause| file_error(path, cause);
    let mut file = BufWriter::new(file);
    file.write_all(&(header.len() as u64).to_le_bytes()).map_err(failed)?;
    file.write_all(&header).map_err(failed)?;
    for (_, tensor) in tensors {
        let on_host = tensor.to_device(Device::CPU)?.contiguous()?;
        file.write_all(on_host.as_bytes()?).map_err(failed)?;
    }
    file.flush().map_err(failed)
}

fn header_of(
    tensors: &[&(String, &Tensor)],
    metadata: &BTreeMap<String, String>,
) -> Result<Vec<u8>, BoxError> {
    let (mut infos, mut start) = (Vec::new(), 0usize);
    for (name, tensor) in tensors {
        let end = start.checked_add(tensor.len_bytes()).ok_or("the tensors' size overflows")?;
        let (dtype, shape) = (tensor.dtype().to_stored(), tensor.shape().to_vec());
        infos.push((name.clone(), TensorInfo { dtype, shape, data_offsets: (start, end) }));
        start = end;
    }
    let metadata = (!metadata.is_empty()).then(|| metadata.clone().into_iter().collect());
    let mut header = serde_json::to_vec(&Metadata::new(metadata, infos)?)?;
    header.resize(header.len().next_multiple_of(LENGTH_BYTES as usize), b' ');
    if header.len() as u64 > HEADER_LIMIT_BYTES {
        let len = header.len();
        return Err(format!(
            "its names and metadata take {len} bytes, and the format allows {HEADER_LIMIT_BYTES}; \
             save less metadata, or smaller shards"
        )
        .into());
    }
    Ok(header)
}
