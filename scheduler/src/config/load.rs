//! Gathers flags, variables and the file into one [`Config`].

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf, absolute};
use std::time::Duration;
use std::{env, io};

use stayput_transports::NetDevices;

use super::process::ProcessConfig;
use super::table::{self, Apply, CONFIG, SETTINGS, Setting};
use super::{file, values};
use crate::ConfigError;

/// Every setting, checked. [`Config::settings`] has the keys and the defaults.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// What every process has for itself.
    pub process: ProcessConfig,
    /// The network devices that NIXL and NCCL may use.
    pub net_devices: NetDevices,
    /// Whether tensor streams between hosts are encrypted.
    pub encrypt: bool,
    /// The address, name or interface to bind. See [`Config::resolve_host`].
    pub host: Option<String>,
    /// The address or name at which others reach this machine.
    pub advertise: Option<String>,
    /// The ports that processes listen on.
    pub ports: Option<RangeInclusive<u16>>,
    /// The head, as `HOST:PORT`. See [`Config::resolve_address`].
    pub address: Option<String>,
    /// The port that a head listens on, or 0 for any.
    pub port: u16,
    /// The file that holds the cluster's secret.
    pub secret_file: PathBuf,
    /// Where a node keeps its files.
    pub state_dir: PathBuf,
    /// The namespace of a job's named actors.
    pub namespace: String,
    /// The name of this node.
    pub node_name: Option<String>,
    /// The CPUs that this node offers.
    pub cpus: Option<f64>,
    /// The memory that this node offers.
    pub memory_bytes: Option<u64>,
    /// Custom resources that this node offers.
    pub resources: BTreeMap<String, f64>,
    /// Labels by which actors and tasks select this node.
    pub labels: BTreeMap<String, String>,
    /// For kinds of device that this node cannot discover, their ids.
    pub accelerators: BTreeMap<String, Vec<String>>,
    /// Where a head serves its dashboard, as `HOST:PORT`.
    pub dashboard: Option<String>,
    /// How long a node or a driver may be silent before it counts as gone.
    pub detection: Duration,
    /// How long nodes and drivers wait for a head that has gone.
    pub head_timeout: Duration,
    /// Whether a head keeps its state on disk.
    pub store: bool,
    /// The [launcher's job](super::Launcher::job) that this node is of. It joins no other's head.
    pub launch: Option<String>,
    /// One line for each `STAYPUT_*` variable that looks like a mistyped setting.
    pub warnings: Vec<String>,
    given: BTreeSet<&'static str>,
}

/// One value as it was given.
pub(super) struct Given {
    /// What an error calls it, such as `--port` or `a.toml:3: port`.
    pub origin: String,
    /// Its name within a map, if the source has told name and value apart.
    pub name: Option<String>,
    pub text: String,
}

/// What one source has, by key.
pub(super) type Layer = BTreeMap<&'static str, Vec<Given>>;

impl Config {
    /// Reads these flags, this process's variables and the file.
    ///
    /// A flag is a key of [`Config::settings`] with its text. One that is no map takes its last.
    pub fn load(flags: &[(String, String)]) -> Result<Self, ConfigError> {
        let home = env::home_dir().map(|home| ("HOME".into(), home.into()));
        let mut config = Self::from_sources(flags, env::vars_os().chain(home), file::read)?;
        // Workers may run in another folder. A library's bare name is for the loader to look up.
        let ProcessConfig { spill_dir, libraries, .. } = &mut config.process;
        let libraries = [&mut libraries.nixl, &mut libraries.nccl].into_iter().flatten();
        let located = libraries.filter(|path| path.components().count() > 1 || path.is_dir());
        for path in located.chain(spill_dir) {
            *path = absolute(&path).map_err(|cause| format!("cannot find {path:?}: {cause}"))?;
        }
        Ok(config)
    }

    /// What [`Config::load`] does, with the variables and the reading of a file passed in.
    pub fn from_sources(
        flags: &[(String, String)],
        variables: impl IntoIterator<Item = (OsString, OsString)>,
        read: impl FnOnce(&Path) -> io::Result<Vec<u8>>,
    ) -> Result<Self, ConfigError> {
        let variables: BTreeMap<_, _> = (variables.into_iter())
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value)))
            .filter(|(name, _)| ["STAYPUT_", "XDG_", "HOME"].iter().any(|p| name.starts_with(p)))
            .collect();
        let directory = |name: &str| variables.get(name).map(Path::new).filter(|p| p.is_absolute());
        let home = directory("HOME");
        let base = |variable, under_home, system| {
            let base = directory(variable).map(PathBuf::from).or(home.map(|h| h.join(under_home)));
            base.unwrap_or(PathBuf::from(system)).join("stayput")
        };
        let config_dir = base("XDG_CONFIG_HOME", ".config", "/etc");
        let state_dir = base("XDG_STATE_HOME", ".local/state", "/var/lib");
        let mut config = Self::with_defaults(config_dir.join("secret"), state_dir);

        let mut above = read_variables(&variables, &mut config.warnings)?;
        above.extend(read_flags(flags)?);
        let named = above.get(CONFIG).and_then(|given| given.last());
        let here = Path::new("");
        let path = named.map_or(config_dir.join("config.toml"), |g| locate(&g.text, home, here));
        let mut below = match (read(&path), named) {
            (Ok(bytes), _) => file::parse(&path, &bytes)?,
            (Err(error), None) if error.kind() == io::ErrorKind::NotFound => Layer::new(),
            (Err(error), None) => {
                return Err(format!("cannot read {}: {error}", path.display()).into());
            }
            (Err(error), Some(Given { origin, text, .. })) => {
                return Err(format!("{origin} is {text:?}, which cannot be read: {error}").into());
            }
        };
        below.retain(|key, _| !above.contains_key(key));
        for (layer, folder) in [(below, path.parent().unwrap_or(here)), (above, here)] {
            for setting in SETTINGS {
                for given in layer.get(setting.key).into_iter().flatten() {
                    let Given { origin, text, .. } = given;
                    let applied = config.apply(setting, given, |text| locate(text, home, folder));
                    applied.map_err(|fix| format!("{origin} is {text:?}; {fix}"))?;
                    config.given.insert(setting.key);
                }
            }
        }
        Ok(config)
    }

    /// Every setting, in the order in which to present them.
    pub fn settings() -> &'static [Setting] {
        SETTINGS
    }

    /// Whether a flag, a variable or the file has set this key.
    pub fn is_given(&self, key: &str) -> bool {
        self.given.contains(key)
    }

    pub(super) fn with_defaults(secret_file: PathBuf, state_dir: PathBuf) -> Self {
        Self {
            process: ProcessConfig::default(),
            net_devices: NetDevices::Unnamed,
            encrypt: true,
            host: None,
            advertise: None,
            ports: None,
            address: None,
            port: table::HEAD_PORT,
            secret_file,
            state_dir,
            namespace: "default".into(),
            node_name: None,
            cpus: None,
            memory_bytes: None,
            resources: BTreeMap::new(),
            labels: BTreeMap::new(),
            accelerators: BTreeMap::new(),
            dashboard: Some(format!("127.0.0.1:{}", table::DASHBOARD_PORT)),
            detection: Duration::from_secs(5),
            head_timeout: Duration::from_secs(300),
            store: true,
            launch: None,
            warnings: Vec::new(),
            given: BTreeSet::new(),
        }
    }

    fn apply(
        &mut self,
        setting: &Setting,
        given: &Given,
        locate: impl Fn(&str) -> PathBuf,
    ) -> Result<(), ConfigError> {
        let text = given.text.as_str();
        let (insert, is_list) = match setting.apply {
            _ if text.contains('\0') => return Err("remove the NUL character".into()),
            Apply::Text(set) => return set(self, text),
            Apply::Path(set) => {
                return set(self, locate(text).to_str().ok_or("give a path that is all text")?);
            }
            Apply::Map(insert) => (insert, false),
            Apply::Lists(insert) => (insert, true),
        };
        if let Some(name) = &given.name {
            return insert(self, values::name(name.trim())?, text);
        }
        let mut last_name = None;
        for piece in text.split(',').map(str::trim).filter(|piece| !piece.is_empty()) {
            let continued = last_name.filter(|_| is_list).map(|name| (name, piece));
            let (name, value) = piece.split_once('=').or(continued).ok_or_else(|| {
                format!("write it as {}, with commas between several", setting.value_name)
            })?;
            insert(self, values::name(name.trim())?, value.trim())?;
            last_name = Some(name);
        }
        Ok(())
    }
}

fn locate(text: &str, home: Option<&Path>, folder: &Path) -> PathBuf {
    match (Path::new(text).strip_prefix("~"), home) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => folder.join(text),
    }
}

pub(super) fn add(layer: &mut Layer, setting: &Setting, origin: String, text: &str) {
    if !text.trim().is_empty() {
        let given = Given { origin, name: None, text: text.trim().to_owned() };
        layer.entry(setting.key).or_default().push(given);
    }
}

fn read_flags(flags: &[(String, String)]) -> Result<Layer, ConfigError> {
    let flag = |key: &str| format!("--{}", key.replace('_', "-").escape_debug());
    let mut layer = Layer::new();
    for (key, text) in flags {
        let setting = table::find(key).ok_or_else(|| {
            format!(
                "{} is no setting; the nearest is {}",
                flag(key),
                flag(table::nearest(key).0.key)
            )
        })?;
        let text = if setting.is_switch && text.is_empty() { "true" } else { text };
        add(&mut layer, setting, flag(setting.key), text);
    }
    Ok(layer)
}

fn read_variables(
    variables: &BTreeMap<String, OsString>,
    warnings: &mut Vec<String>,
) -> Result<Layer, ConfigError> {
    let mut layer = Layer::new();
    for (name, value) in variables {
        let Some(key) = name.strip_prefix("STAYPUT_") else { continue };
        if let Some(setting) = table::find(key).filter(|setting| setting.variable() == *name) {
            let text =
                value.to_str().ok_or_else(|| format!("{name} is {value:?}, which is not text"))?;
            // Kubernetes sets `STAYPUT_PORT=tcp://...` in every pod beside a service called stayput.
            if !(setting.key == "port" && text.contains("://")) {
                add(&mut layer, setting, name.clone(), text);
            }
            continue;
        }
        // Tests and tools have variables of their own, so only a near miss is worth a word.
        let (nearest, edits) = table::nearest(key);
        if edits <= if nearest.key.len() < 8 { 1 } else { 2 } {
            let (name, nearest) = (name.escape_debug(), nearest.variable());
            warnings.push(format!("{name} is no setting and is ignored; the nearest is {nearest}"));
        }
    }
    Ok(layer)
}
