//! The process's spill file. It has no name, so it goes when the process does, however that ends.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};

use crate::TensorError;
use crate::free_list::FreeList;

const BLOCK_BYTES: usize = 4096;
/// What ext4 allows. The file is sparse.
const FILE_BYTES: usize = (1 << 44) - BLOCK_BYTES;

static FILE: Mutex<Option<Arc<SpillFile>>> = Mutex::new(None);

struct SpillFile {
    file: File,
    free: Mutex<FreeList>,
}

/// Bytes in the file. Their disk space goes back on drop.
pub(super) struct Extent {
    file: Arc<SpillFile>,
    offset_bytes: usize,
    pub len_bytes: usize,
    checksum: u32,
}

fn error(cause: impl std::fmt::Display) -> TensorError {
    let dir = super::spill_dir().map(|dir| dir.display().to_string()).unwrap_or_default();
    TensorError::File { path: format!("the spill file in {dir}"), cause: cause.to_string() }
}

fn open() -> io::Result<Arc<SpillFile>> {
    let mut known = FILE.lock();
    if let Some(file) = &*known {
        return Ok(file.clone());
    }
    let dir = super::spill_dir().ok_or_else(|| io::Error::other("no spill_dir is set"))?;
    std::fs::create_dir_all(dir)?;
    let mut free = FreeList::default();
    free.give((0, 0), FILE_BYTES);
    let file = SpillFile { file: tempfile::tempfile_in(dir)?, free: Mutex::new(free) };
    Ok(known.insert(Arc::new(file)).clone())
}

impl Extent {
    pub fn write(bytes: &[u8]) -> Result<Self, TensorError> {
        let advise = |cause| error(format!("{cause}; make room there, or change spill_dir"));
        let (file, len_bytes) = (open().map_err(advise)?, bytes.len());
        let place = file.free.lock().take(len_bytes.next_multiple_of(BLOCK_BYTES));
        let (_, offset_bytes) = place.ok_or_else(|| error("it has reached 16 TiB"))?;
        let extent = Self { file, offset_bytes, len_bytes, checksum: crc32fast::hash(bytes) };
        extent.file.file.write_all_at(bytes, offset_bytes as u64).map_err(advise)?;
        Ok(extent)
    }

    pub fn read(&self, target: &mut [u8]) -> Result<(), TensorError> {
        let damaged = |how: String| error(format!("it is damaged, so the object is lost: {how}"));
        let read = self.file.file.read_exact_at(target, self.offset_bytes as u64);
        read.map_err(|cause| damaged(cause.to_string()))?;
        match crc32fast::hash(target) == self.checksum {
            true => Ok(()),
            false => Err(damaged("its checksum does not match".into())),
        }
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        let len_bytes = self.len_bytes.next_multiple_of(BLOCK_BYTES);
        // Where holes cannot be punched, the space is still reused.
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = fallocate(&self.file.file, punch, self.offset_bytes as u64, len_bytes as u64);
        self.file.free.lock().give((0, self.offset_bytes), len_bytes);
    }
}
