//! Keeps a folder of logs or binaries within bounds.
//!
//! Processes on several machines may share the folder, so each [touches](touch) the files that it
//! needs once a [`PERIOD`], and none deletes a file that was touched lately.

use std::fs::{self, DirEntry, File};
use std::path::Path;
use std::time::{Duration, SystemTime};

/// How often a folder is pruned.
pub const PERIOD: Duration = Duration::from_secs(60);
const IN_USE_FOR: Duration = Duration::from_secs(10 * 60);

/// How much stays of what nobody uses. The newest stays first.
pub struct Retention {
    /// The most files.
    pub files: usize,
    /// The most bytes in all.
    pub len_bytes: u64,
    /// The longest time since a file's last use.
    pub age: Duration,
}

/// Marks a file as in use.
pub fn touch(path: &Path) {
    let _ = File::open(path).and_then(|file| file.set_modified(SystemTime::now()));
}

impl Retention {
    /// Deletes what is past a bound, among the files whose names are `ours`.
    pub fn prune(&self, folder: &Path, ours: impl Fn(&str) -> bool) {
        let unused = |entry: DirEntry| {
            let metadata = entry.metadata().ok()?;
            let age = metadata.modified().ok()?.elapsed().ok()?;
            let is_unused = age > IN_USE_FOR && ours(entry.file_name().to_str()?);
            is_unused.then(|| (age, metadata.len(), entry.path()))
        };
        let mut files: Vec<_> =
            folder.read_dir().into_iter().flatten().flatten().filter_map(unused).collect();
        files.sort();
        let mut total_bytes = 0;
        for (rank, (age, len_bytes, path)) in files.into_iter().enumerate() {
            total_bytes += len_bytes;
            if rank >= self.files || total_bytes > self.len_bytes || age > self.age {
                let _ = fs::remove_file(path);
            }
        }
    }
}
