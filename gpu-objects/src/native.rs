//! Finding the vendors' libraries, which most users have only as Python wheels.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use crate::Unavailable;

static GIVEN: OnceLock<LibraryPaths> = OnceLock::new();

/// The file, or the folder, that the settings name for each library.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LibraryPaths {
    /// The setting `nixl_library`.
    pub nixl: Option<PathBuf>,
    /// The setting `nccl_library`.
    pub nccl: Option<PathBuf>,
}

impl LibraryPaths {
    /// Makes these the paths of this process. Only the first call counts.
    pub fn set_for_process(&self) {
        GIVEN.get_or_init(|| self.clone());
    }
}

/// Where one library may be.
pub struct NativeLibrary {
    /// What errors call the setting that names its file or its folder.
    pub variable: &'static str,
    /// That setting's value. If it has one, nothing else is tried.
    pub given: fn(&LibraryPaths) -> Option<&Path>,
    /// Its file's name.
    pub file: &'static str,
    /// The folders in which its wheels put it, below `site-packages`.
    pub wheel_folders: &'static [&'static str],
    /// How to get it.
    pub remedy: &'static str,
}

impl NativeLibrary {
    /// Tries the system's search path, then the wheels of the Python environments in reach.
    pub fn open<T>(
        &self,
        open: impl Fn(&Path) -> Result<T, Unavailable>,
    ) -> Result<T, Unavailable> {
        let Self { variable, file, remedy, .. } = self;
        if let Some(given) = GIVEN.get().and_then(self.given) {
            let path = if given.is_dir() { given.join(file) } else { given.to_owned() };
            return open(&path)
                .map_err(|cause| format!("{variable} does not load: {cause}").into());
        }
        let mut cause = match open(Path::new(file)) {
            Ok(opened) => return Ok(opened),
            Err(cause) => cause,
        };
        for site in site_packages() {
            let paths = self.wheel_folders.iter().map(|folder| site.join(folder).join(file));
            for path in paths.filter(|path| path.is_file()) {
                match open(&path) {
                    Ok(opened) => return Ok(opened),
                    Err(newer) => cause = newer,
                }
            }
        }
        Err(format!("{cause}; {remedy}, or set {variable} to its path").into())
    }
}

fn variable_path(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn variable_paths(name: &str) -> Vec<PathBuf> {
    let value: OsString = env::var_os(name).unwrap_or_default();
    env::split_paths(&value).filter(|path| path.is_absolute()).collect()
}

/// Found with no Python started, which would take longer than a spawn.
fn site_packages() -> Vec<PathBuf> {
    let mut prefixes: Vec<_> =
        ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable_path).collect();
    for folder in variable_paths("PATH").iter().filter(|folder| folder.join("python3").exists()) {
        let Some(prefix) = folder.parent() else { continue };
        prefixes.push(prefix.to_owned());
        // pyenv's shims stand for the interpreters beside them.
        prefixes.extend(children(&prefix.join("versions")));
    }
    prefixes.extend(variable_path("HOME").map(|home| home.join(".local")));
    prefixes.push("/usr/local".into());

    let is_python = |path: &PathBuf| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"python3"))
    };
    let pythons =
        prefixes.iter().flat_map(|prefix| children(&prefix.join("lib"))).filter(is_python);
    let sites =
        pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|s| python.join(s)));
    variable_paths("PYTHONPATH").into_iter().chain(sites).collect()
}

fn children(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
