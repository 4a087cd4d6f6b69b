//! Modules: PTX that the driver would accept, and the same source compiled for the host (rule 9).

use std::path::PathBuf;
use std::sync::Arc;

use crate::context::Context;
use crate::error::{Error, INVALID_PTX, NOT_FOUND, NOT_SUPPORTED, Result, ensure};
use crate::on_host::Kernel;
use crate::settings::SETTINGS;

pub struct Module {
    pub context: Arc<Context>,
    entries: Vec<String>,
    on_host: Option<PathBuf>,
}

impl Module {
    pub fn load(context: Arc<Context>, ptx: &str) -> Result<Self> {
        let code = ptx.lines().filter_map(|line| line.split("//").next());
        let words = code.flat_map(|line| line.split([' ', '\t', '(']));
        let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
        let [".version", version, ".target", target, ..] = words[..] else {
            return Err(Error::new(crate::error::INVALID_IMAGE, "the image is not PTX text"));
        };
        let malformed = || Error::new(INVALID_PTX, "the version or the target is malformed");
        let parsed = version.split_once('.').and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()));
        let driver = SETTINGS.driver_version;
        let known = parsed.ok_or_else(malformed)? <= newest_ptx(driver);
        ensure!(known, UNSUPPORTED_PTX_VERSION, "PTX {version} is too new for driver {driver}");
        let needed = target.trim_matches(|c: char| !c.is_ascii_digit()).parse::<i32>();
        let runs = needed.map_err(|_| malformed())? <= SETTINGS.compute_capability;
        ensure!(runs, INVALID_PTX, "the target {target} is later than the device");
        let entries = words.windows(2).filter(|pair| pair[0] == ".entry");
        let entries = entries.map(|pair| pair[1].to_owned()).collect();
        Ok(Self { context, entries, on_host: library_beside(ptx) })
    }

    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        if !self.entries.iter().any(|entry| entry == name) {
            return Err(Error::new(NOT_FOUND, format!("the module has no entry {name}")));
        }
        let unknown = || Error::new(NOT_SUPPORTED, "STAYPUT_DOUBLE_KERNELS does not have this PTX");
        Kernel::find(self.on_host.as_ref().ok_or_else(unknown)?, name)
    }
}

/// The library that has the name of the file with this PTX.
fn library_beside(ptx: &str) -> Option<PathBuf> {
    let folders = std::env::var_os("STAYPUT_DOUBLE_KERNELS")?;
    let files = std::env::split_paths(&folders).flat_map(|folder| folder.read_dir()).flatten();
    let is_it = |path: &PathBuf| {
        path.metadata().is_ok_and(|file| file.len() == ptx.len() as u64)
            && std::fs::read(path).is_ok_and(|text| text == ptx.as_bytes())
    };
    Some(files.flatten().map(|file| file.path()).find(is_it)?.with_extension("so"))
}

/// The newest PTX version that a driver compiles.
fn newest_ptx(driver_version: i32) -> (i32, i32) {
    match (driver_version / 1000, driver_version % 1000 / 10) {
        // CUDA 12.6 kept the PTX version of 12.5.
        (12, minor @ 6..) => (8, minor - 1),
        (major, minor) => (major - 4, minor),
    }
}
