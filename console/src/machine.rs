//! What a machine remembers in `state_dir`: its last head, and the heads and nodes that it runs.
//!
//! Each machine has a folder of its own there, since a home folder is often shared. A record appears
//! whole. One that is stale or unreadable counts as absent.

use std::fs::{self, DirBuilder};
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, Signal, kill_process};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::ProcessId;
use stayput_scheduler::config::Config;

/// The layout's version is in the folder's name.
const FOLDER: &str = "machines-v1";
const LAST_HEAD: &str = "last-head.json";
const DAEMONS: &str = "daemons";

fn folder(config: &Config) -> PathBuf {
    let hostname = rustix::system::uname().nodename().to_string_lossy().replace('/', "_");
    config.state_dir.join(FOLDER).join(format!("host-{hostname}"))
}

/// Makes a folder that only this user can enter.
pub fn make_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn write(path: &Path, record: &impl Serialize) -> io::Result<()> {
    make_folder(path.parent().unwrap_or(path))?;
    let draft = path.with_extension(ProcessId::random().to_string());
    let written =
        fs::write(&draft, serde_json::to_vec(record)?).and_then(|()| fs::rename(&draft, path));
    written.inspect_err(|_| drop(fs::remove_file(&draft)))
}

fn is_same_head(one: &str, other: &str) -> bool {
    let resolve =
        |text: &str| text.to_socket_addrs().into_iter().flatten().collect::<Vec<SocketAddr>>();
    one == other || {
        let others = resolve(other);
        resolve(one).iter().any(|address| others.contains(address))
    }
}

/// The head that this machine last started or joined, and the settings that reached it.
#[derive(Serialize, Deserialize)]
pub struct LastHead {
    address: String,
    secret_file: PathBuf,
    host: Option<String>,
    advertise: Option<String>,
    ports: Option<RangeInclusive<u16>>,
}

impl LastHead {
    pub fn read(config: &Config) -> Option<Self> {
        read(&folder(config).join(LAST_HEAD))
    }

    pub fn write(config: &Config) -> io::Result<()> {
        let Config { address, secret_file, host, advertise, ports, .. } = config.clone();
        let (address, secret_file) =
            (address.unwrap_or_default(), std::path::absolute(secret_file)?);
        write(
            &folder(config).join(LAST_HEAD),
            &Self { address, secret_file, host, advertise, ports },
        )
    }

    /// Supplies what is not set, unless another head is named.
    pub fn fill(self, config: &mut Config) {
        if !is_same_head(config.address.get_or_insert(self.address.clone()), &self.address) {
            return;
        }
        if !config.is_given("secret_file") {
            config.secret_file = self.secret_file;
        }
        if config.host.is_none() && config.advertise.is_none() {
            (config.host, config.advertise) = (self.host, self.advertise);
        }
        config.ports = config.ports.take().or(self.ports);
    }
}

/// As flags, the settings by which a command would reach a head now.
pub fn last_head() -> Option<Vec<(String, String)>> {
    let mut config = Config::load(&[]).ok()?;
    LastHead::read(&config).into_iter().for_each(|last| last.fill(&mut config));
    let Config { address, secret_file, host, advertise, ports, .. } = config;
    let settings = [
        ("address", Some(address?)),
        ("secret_file", secret_file.into_os_string().into_string().ok()),
        ("host", host),
        ("advertise", advertise),
        ("ports", ports.map(|ports| format!("{}-{}", ports.start(), ports.end()))),
    ];
    Some(settings.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect())
}

/// Tells one process from any that has, or later gets, its pid.
#[derive(PartialEq, Serialize, Deserialize)]
struct Identity {
    boot: String,
    pid_namespace: PathBuf,
    pid: u32,
    /// In clock ticks since the boot.
    started_at: u64,
}

impl Identity {
    /// `None` if no such process runs.
    fn of(pid: u32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
        // The main thread is a zombie while the others may still hold the process's ports.
        let (is_zombie, threads) = (fields[0] == "Z", *fields.get(17)?);
        let started_at = fields.get(19)?.parse().ok().filter(|_| !is_zombie || threads != "1")?;
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let pid_namespace = fs::read_link("/proc/self/ns/pid").unwrap_or_default();
        Some(Self { boot, pid_namespace, pid, started_at })
    }
}

/// A `stayput start` of this machine.
#[derive(Serialize, Deserialize)]
pub struct Daemon {
    identity: Identity,
    /// The addresses by which it knows its head.
    addresses: Vec<String>,
    pub is_head: bool,
    /// Its node's name, if that is known yet.
    pub node: Option<String>,
    /// A head's store. The records of earlier releases lack it.
    pub store: Option<PathBuf>,
}

impl Daemon {
    /// Records this process. The record stays until another finds it to have ended.
    pub fn write(
        config: &Config,
        head: Option<SocketAddr>,
        store: Option<&Path>,
        node: Option<&str>,
    ) -> io::Result<()> {
        let identity =
            Identity::of(std::process::id()).ok_or(io::Error::other("/proc is missing"))?;
        let file = format!("{}-{}.json", identity.pid, identity.started_at);
        let addresses =
            config.address.clone().into_iter().chain(head.map(|a| a.to_string())).collect();
        let node = node.map(String::from).or(config.node_name.clone());
        let store = store.filter(|it| it.to_str().is_some()).map(PathBuf::from);
        let record = Self { identity, addresses, is_head: head.is_some(), node, store };
        write(&folder(config).join(DAEMONS).join(file), &record)
    }

    /// Those that run. It deletes the records of those that do not.
    pub fn running(config: &Config) -> Vec<Self> {
        let Some(me) = Identity::of(std::process::id()) else { return Vec::new() };
        let mut running = Vec::new();
        for entry in folder(config).join(DAEMONS).read_dir().into_iter().flatten().flatten() {
            let path = entry.path();
            let is_record = path.extension().is_some_and(|extension| extension == "json");
            let Some(daemon) = read::<Self>(&path).filter(|_| is_record) else { continue };
            let Identity { boot, pid_namespace, .. } = &daemon.identity;
            if daemon.is_running() {
                running.push(daemon);
            } else if *boot != me.boot || *pid_namespace == me.pid_namespace {
                let _ = fs::remove_file(path);
            }
        }
        running
    }

    pub fn pid(&self) -> u32 {
        self.identity.pid
    }

    pub fn is_of(&self, head: &str) -> bool {
        self.addresses.iter().any(|address| is_same_head(address, head))
    }

    pub fn is_running(&self) -> bool {
        Identity::of(self.pid()).is_some_and(|now| now == self.identity)
    }

    /// It does nothing if the process has ended.
    pub fn signal(&self, signal: Signal) {
        let pid = i32::try_from(self.pid()).ok().and_then(Pid::from_raw);
        if let Some(pid) = pid.filter(|_| self.is_running()) {
            let _ = kill_process(pid, signal);
        }
    }
}
