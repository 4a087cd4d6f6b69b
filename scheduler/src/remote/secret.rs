//! The file that holds a cluster's secret: any text of 16 characters or more.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use stayput_gpu_objects::{ProcessId, random_bytes};
use stayput_transports::link::Secret;

use crate::ConfigError;

const TEXT_BYTES: std::ops::RangeInclusive<usize> = 16..=4096;

/// Reads the secret. White space around it, and a byte order mark, do not count.
pub fn load(path: &Path) -> Result<Secret, ConfigError> {
    let mut bytes = Vec::new();
    let read = File::open(path)
        .and_then(|file| file.take(2 * *TEXT_BYTES.end() as u64).read_to_end(&mut bytes));
    read.map_err(|cause| {
        format!("cannot read the cluster's secret at {path:?}: {cause}; copy the head's file there, or set secret_file")
    })?;
    let (text, _, false) = encoding_rs::UTF_8.decode(&bytes) else {
        return Err(format!(
            "the secret at {path:?} is not text; use base64 or hex for random bytes"
        )
        .into());
    };
    let text = text.trim_ascii().as_bytes();
    if !TEXT_BYTES.contains(&text.len()) {
        let (least, most) = TEXT_BYTES.into_inner();
        return Err(format!("the secret at {path:?} must have {least} to {most} characters").into());
    }
    Ok(Secret::from_text(text))
}

/// Like [`load`], but first makes a random secret that only this user can read, if there is none.
pub fn load_or_create(path: &Path) -> Result<Secret, ConfigError> {
    if !path.exists() {
        create(path).map_err(|cause| {
            format!("cannot make a secret at {path:?}: {cause}; set secret_file")
        })?;
    }
    load(path)
}

/// The file appears whole, and one that another process has just made is kept.
fn create(path: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
    let draft = path.with_extension(ProcessId::random().to_string());
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let text: String = random_bytes::<32>().iter().map(|byte| format!("{byte:02x}")).collect();
    let linked = writeln!(file, "{text}")
        .and_then(|()| file.sync_all())
        .and_then(|()| fs::hard_link(&draft, path));
    fs::remove_file(draft)?;
    linked.or_else(|cause| if path.exists() { Ok(()) } else { Err(cause) })
}
