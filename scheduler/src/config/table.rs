//! The one table of settings: each one's key, help, default and meaning.

use std::path::PathBuf;

use super::load::Config;
use super::values;
use crate::ConfigError;

pub(super) const HEAD_PORT: u16 = 7463;
pub(super) const DASHBOARD_PORT: u16 = 8463;

/// One setting, as a command line or a page of documentation presents it.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    /// Its name in snake_case, as in the file. The flag has dashes in place of underscores.
    pub key: &'static str,
    /// What help calls its value.
    pub value_name: &'static str,
    /// Whether its value is `true` or `false`. As a flag with an empty value, it is true.
    pub is_switch: bool,
    /// Whether it is a map, whose flag may be repeated.
    pub is_repeated: bool,
    /// What it does, in one line.
    pub help: &'static str,
    /// What holds when it is not set, for people to read. Empty if nothing does.
    pub default: &'static str,
    pub(super) apply: Apply,
    /// For a process setting, the text that gives its present value.
    pub(super) show: Option<Show>,
    pub(super) reach: Reach,
}

/// Whether the workers on a cluster's nodes get a setting from their driver.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reach {
    /// They do, in place of their node's.
    Job,
    /// They do if their node has that path, and names none of its own.
    JobPath,
    /// They do not.
    Machine,
}

type Show = fn(&Config) -> Option<String>;
type Set = fn(&mut Config, &str) -> Result<(), ConfigError>;
type Insert = fn(&mut Config, String, &str) -> Result<(), ConfigError>;

#[derive(Clone, Copy, Debug)]
pub(super) enum Apply {
    Text(Set),
    /// Gets its text with `~` expanded and, from a file, relative to that file.
    Path(Set),
    /// Gets each name with its value.
    Map(Insert),
    /// Gets each name once for each of its values.
    Lists(Insert),
}

impl Setting {
    /// The environment variable that sets it.
    pub fn variable(&self) -> String {
        Self::variable_of(self.key)
    }

    pub(super) fn variable_of(key: &str) -> String {
        format!("STAYPUT_{}", key.to_ascii_uppercase())
    }

    const fn new(key: &'static str, value_name: &'static str, apply: Apply) -> Self {
        let is_repeated = matches!(apply, Apply::Map(_) | Apply::Lists(_));
        Self {
            key,
            value_name,
            is_switch: false,
            is_repeated,
            help: "",
            default: "",
            apply,
            show: None,
            reach: Reach::Machine,
        }
    }

    const fn text(key: &'static str, value_name: &'static str, set: Set) -> Self {
        Self::new(key, value_name, Apply::Text(set))
    }

    const fn path(key: &'static str, value_name: &'static str, set: Set) -> Self {
        Self::new(key, value_name, Apply::Path(set))
    }

    const fn switch(key: &'static str, set: Set) -> Self {
        Self { is_switch: true, ..Self::text(key, "BOOL", set) }
    }

    const fn help(self, help: &'static str, default: &'static str) -> Self {
        Self { help, default, ..self }
    }

    const fn passed(self, reach: Reach, show: Show) -> Self {
        Self { show: Some(show), reach, ..self }
    }
}

/// The one setting that names the file, and so cannot be in it.
pub(super) const CONFIG: &str = "config";

pub(super) static SETTINGS: &[Setting] = &[
    Setting::path(CONFIG, "FILE", |_, _| Ok(()))
        .help("The TOML file of settings", "$XDG_CONFIG_HOME/stayput/config.toml"),
    Setting::text("transport", "NAME", |c, text| {
        c.process.transport = (!text.eq_ignore_ascii_case("auto")).then(|| text.into());
        Ok(())
    })
    .help("The only transport to fetch with", "auto")
    .passed(Reach::Job, |c| Some(c.process.transport.clone().unwrap_or("auto".into()))),
    Setting::text("link", "auto|quic", |c, text| {
        values::is_quic(text).map(|v| c.process.quic_only = v)
    })
    .help("With quic, messages stay on QUIC between processes of one host too", "auto")
    .passed(Reach::Job, |c| Some(if c.process.quic_only { "quic" } else { "auto" }.into())),
    Setting::switch("spin", |c, text| values::switch(text).map(|v| c.process.spin = v))
        .help("With false, threads sleep at once; calls are slower, and take less CPU", "true")
        .passed(Reach::Job, |c| Some(c.process.spin.to_string())),
    Setting::text("memory_limit_bytes", "BYTES", |c, text| {
        values::positive(text).map(|v| c.process.memory_limit_bytes = Some(v))
    })
    .help("Host memory for each process's tensors", "what the machine has left")
    .passed(Reach::Job, |c| c.process.memory_limit_bytes.map(|bytes| bytes.to_string())),
    Setting::text("device_memory_limit_bytes", "BYTES", |c, text| {
        values::positive(text).map(|v| c.process.device_memory_limit_bytes = Some(v))
    })
    .help("Memory for each process's tensors on each accelerator", "what the device has left")
    .passed(Reach::Job, |c| c.process.device_memory_limit_bytes.map(|bytes| bytes.to_string())),
    Setting::path("spill_dir", "DIR", |c, path| {
        c.process.spill_dir = Some(path.into());
        Ok(())
    })
    .help("Where cold objects go when memory is short; with none they stay", "")
    .passed(Reach::JobPath, |c| path_text(&c.process.spill_dir)),
    Setting::text("memory_wait_ms", "MS", |c, text| {
        values::millis(text).map(|v| c.process.memory_wait = v)
    })
    .help("How long an allocation waits for others to let go of memory", "2000")
    .passed(Reach::Job, |c| Some(c.process.memory_wait.as_millis().to_string())),
    Setting::text("arena_idle_ms", "MS", |c, text| {
        values::millis(text).map(|v| c.process.arena_idle = v)
    })
    .help("How long freed memory stays pooled", "10000")
    .passed(Reach::Job, |c| Some(c.process.arena_idle.as_millis().to_string())),
    Setting::text("stall_timeout_ms", "MS", |c, text| {
        values::millis(text).map(|v| c.process.stall_timeout = v)
    })
    .help("How long a transport may take to start, to probe, or to move its next bytes", "30000")
    .passed(Reach::Job, |c| Some(c.process.stall_timeout.as_millis().to_string())),
    Setting::text("stop_timeout_ms", "MS", |c, text| {
        values::millis(text).map(|v| c.process.stop_timeout = v)
    })
    .help("How long on_stop hooks and drops may take once the job has ended, or their node is stopped", "300000")
    .passed(Reach::Job, |c| Some(c.process.stop_timeout.as_millis().to_string())),
    Setting::text("grace_ms", "MS", |c, text| values::millis(text).map(|v| c.process.grace = v))
        .help("How long a head, a node or a worker serves on after SIGTERM", "25000")
        .passed(Reach::Job, |c| Some(c.process.grace.as_millis().to_string())),
    Setting::text("net_devices", "LIST", |c, text| Ok(text.parse().map(|v| c.net_devices = v)?))
        .help("The trusted network devices that NIXL and NCCL may use between hosts, or all", "")
        .passed(Reach::Job, |c| c.net_devices.is_named().then(|| c.net_devices.to_string())),
    Setting::path("nixl_library", "FILE", |c, path| {
        c.process.libraries.nixl = Some(path.into());
        Ok(())
    })
    .help("libnixl_capi.so, or its folder", "the system's, else a Python wheel's")
    .passed(Reach::JobPath, |c| path_text(&c.process.libraries.nixl)),
    Setting::path("nccl_library", "FILE", |c, path| {
        c.process.libraries.nccl = Some(path.into());
        Ok(())
    })
    .help("libnccl.so.2, or its folder", "the system's, else a Python wheel's")
    .passed(Reach::JobPath, |c| path_text(&c.process.libraries.nccl)),
    Setting::switch("encrypt", |c, text| values::switch(text).map(|v| c.encrypt = v))
        .help("Whether tensor streams between hosts are encrypted", "true")
        .passed(Reach::Machine, |c| Some(c.encrypt.to_string())),
    Setting::text("host", "HOST", |c, text| values::host(text).map(|v| c.host = Some(v)))
        .help("The address, name or interface to bind", "the route to the head, or loopback")
        .passed(Reach::Machine, |c| c.host.clone()),
    Setting::text("advertise", "HOST", |c, text| values::host(text).map(|v| c.advertise = Some(v)))
        .help("The address or name at which others reach this machine", "the bound address")
        .passed(Reach::Machine, |c| c.advertise.clone()),
    Setting::text("ports", "FIRST-LAST", |c, text| values::ports(text).map(|v| c.ports = Some(v)))
        .help("The ports that processes listen on", "any")
        .passed(Reach::Machine, |c| {
            c.ports.as_ref().map(|all| format!("{}-{}", all.start(), all.end()))
        }),
    Setting::text("memory_domain", "NAME", |c, text| {
        values::name(text).map(|v| c.process.memory_domain = Some(v))
    })
    .help("Processes share memory only within one domain", "")
    .passed(Reach::Machine, |c| c.process.memory_domain.clone()),
    Setting::text("address", "HOST:PORT", |c, text| {
        let address = values::endpoint(text, HEAD_PORT)?;
        if address.ends_with(":0") {
            return Err("give the port that the head listens on, which is never 0".into());
        }
        c.address = Some(address);
        Ok(())
    })
    .help("The head of the cluster to join; the port is 7463 unless given", ""),
    Setting::text("port", "PORT", |c, text| values::port(text).map(|v| c.port = v))
        .help("The TCP and UDP port that a head listens on, or 0 for any", "7463"),
    Setting::path("secret_file", "FILE", |c, path| {
        c.secret_file = path.into();
        Ok(())
    })
    .help("The file that holds the cluster's secret", "$XDG_CONFIG_HOME/stayput/secret"),
    Setting::path("state_dir", "DIR", |c, path| {
        c.state_dir = path.into();
        Ok(())
    })
    .help("Where a node keeps its files", "$XDG_STATE_HOME/stayput"),
    Setting::text("namespace", "NAME", |c, text| values::name(text).map(|v| c.namespace = v))
        .help("The namespace of a job's named actors", "default"),
    Setting::text("node_name", "NAME", |c, text| values::name(text).map(|v| c.node_name = Some(v)))
        .help("The name of this node", ""),
    Setting::text("cpus", "NUMBER", |c, text| values::amount(text).map(|v| c.cpus = Some(v)))
        .help("The CPUs that this node offers", "what the machine has"),
    Setting::text("memory_bytes", "BYTES", |c, text| {
        values::positive(text).map(|v| c.memory_bytes = Some(v))
    })
    .help("The memory that this node offers", "what the machine has"),
    Setting::new("resources", "NAME=NUMBER", Apply::Map(add_resource))
        .help("Custom resources that this node offers", ""),
    Setting::new("labels", "NAME=VALUE", Apply::Map(add_label))
        .help("Labels by which actors and tasks select this node", ""),
    Setting::new("accelerators", "KIND=ID,ID", Apply::Lists(add_device))
        .help("The ids of this node's devices, for kinds that it cannot discover", ""),
    Setting::text("dashboard", "HOST:PORT", |c, text| {
        let is_off = values::switch(text) == Ok(false) && text != "0";
        let endpoint = (!is_off).then(|| values::endpoint(text, DASHBOARD_PORT)).transpose();
        endpoint.map(|v| c.dashboard = v).map_err(|fix| format!("{fix}, or to off").into())
    })
    .help("Where a head serves its dashboard, or off", "127.0.0.1:8463"),
    Setting::text("detection_ms", "MS", |c, text| values::millis(text).map(|v| c.detection = v))
        .help("How long a node or a driver may be silent before it counts as gone", "5000"),
    Setting::text("head_timeout_ms", "MS", |c, text| {
        values::millis(text).map(|v| c.head_timeout = v)
    })
    .help("How long nodes and drivers wait for this head to return, if it dies", "300000"),
    Setting::switch("store", |c, text| values::switch(text).map(|v| c.store = v)).help(
        "Whether a head keeps its state on disk",
        "true, but not with a program or a launcher",
    ),
];

fn path_text(path: &Option<PathBuf>) -> Option<String> {
    Some(path.as_ref()?.to_str()?.to_owned())
}

fn add_resource(config: &mut Config, name: String, text: &str) -> Result<(), ConfigError> {
    match name.as_str() {
        "cpu" => return Err("use the setting cpus for that".into()),
        "memory" => return Err("use the setting memory_bytes for that".into()),
        _ => config.resources.insert(name, values::amount(text)?),
    };
    Ok(())
}

fn add_label(config: &mut Config, name: String, text: &str) -> Result<(), ConfigError> {
    config.labels.insert(name, if text.is_empty() { String::new() } else { values::name(text)? });
    Ok(())
}

fn add_device(config: &mut Config, kind: String, id: &str) -> Result<(), ConfigError> {
    let ids = config.accelerators.entry(kind).or_default();
    if ids.iter().any(|known| known == id) {
        return Err("list each device once".into());
    }
    ids.push(values::name(id)?);
    Ok(())
}

/// The setting with this key, in any case and with dashes or underscores.
pub(super) fn find(key: &str) -> Option<&'static Setting> {
    let key = normalise(key);
    SETTINGS.iter().find(|setting| setting.key == key)
}

/// The setting whose key is most like this one, and how many edits away it is.
pub(super) fn nearest(key: &str) -> (&'static Setting, usize) {
    let key: String = normalise(key).chars().take(64).collect();
    let distance = |setting: &Setting| match setting.key.strip_prefix(&key) {
        Some("_ms" | "_bytes" | "_file" | "_dir") => 1,
        _ => strsim::osa_distance(&key, setting.key),
    };
    let distances = SETTINGS.iter().map(|setting| (setting, distance(setting)));
    distances.min_by_key(|(_, distance)| *distance).expect("the table is not empty")
}

fn normalise(key: &str) -> String {
    key.trim().to_ascii_lowercase().replace('-', "_")
}
