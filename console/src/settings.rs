//! Settings as flags: which command has which, and the `Config` that they make.

use std::time::Duration;

use anyhow::{Error, Result};
use clap::{Arg, ArgAction, ArgMatches, Command};
use stayput_scheduler::config::{Config, Setting};

use crate::machine::LastHead;
use crate::text::note;

/// What any command needs to reach a cluster.
const TO_CONNECT: [&str; 7] =
    ["config", "address", "secret_file", "state_dir", "host", "advertise", "ports"];
/// What only a head or a node reads.
const TO_SERVE: [&str; 11] = [
    "port",
    "node_name",
    "cpus",
    "memory_bytes",
    "resources",
    "labels",
    "accelerators",
    "dashboard",
    "detection_ms",
    "head_timeout_ms",
    "store",
];

/// The commands that only look, and so can ask a program that runs alone.
const LOOKING: [&str; 5] = ["status", "list", "memory", "why", "timeline"];

fn settings_of(command: &str) -> impl Iterator<Item = &'static Setting> {
    Config::settings().iter().filter(move |setting| match command {
        "doctor" => false,
        "start" => true,
        "run" | "submit" => !TO_SERVE.contains(&setting.key),
        _ => TO_CONNECT.contains(&setting.key),
    })
}

pub fn add_flags(command: Command) -> Command {
    let flag = |setting: &Setting| {
        let Setting { key, value_name, help, default, .. } = *setting;
        let flag = Arg::new(key).long(key.replace('_', "-")).value_name(value_name);
        flag.action(ArgAction::Append).allow_negative_numbers(true).help_heading("Settings").help(
            if default.is_empty() { help.into() } else { format!("{help} [default: {default}]") },
        )
    };
    let flags: Vec<_> = settings_of(command.get_name()).map(flag).collect();
    let pid = Arg::new("pid").long("pid").value_name("PID").value_parser(clap::value_parser!(u32));
    let pid = pid.conflicts_with("address").help("Ask this program, which runs with no head");
    let pid = LOOKING.contains(&command.get_name()).then_some(pid);
    command.args(pid).args(flags)
}

/// What a command line says of where to run.
pub struct Flags {
    /// By key.
    settings: Vec<(String, String)>,
    pub may_visit: bool,
    pub pid: Option<u32>,
}

impl Flags {
    pub fn of(command: &str, matches: &ArgMatches) -> Self {
        let given = |setting: &'static Setting| {
            let texts = matches.get_many::<String>(setting.key).into_iter().flatten();
            texts.map(|text| (setting.key.to_owned(), text.clone()))
        };
        let may_visit = LOOKING.contains(&command);
        let pid = may_visit.then(|| matches.get_one("pid").copied()).flatten();
        Self { settings: settings_of(command).flat_map(given).collect(), may_visit, pid }
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        let last =
            self.settings.iter().rfind(|(given, text)| given == key && !text.trim().is_empty());
        last.map(|(_, text)| text.trim())
    }

    pub fn load(&self) -> Result<Config> {
        let config = Config::load(&self.settings).map_err(Error::msg)?;
        config.warnings.iter().for_each(note);
        Ok(config)
    }

    /// The settings with an address: the one given, else the last head's, else this machine's.
    pub fn load_for_client(&self) -> Result<Config> {
        let mut config = self.load()?;
        if let Some(last) = LastHead::read(&config) {
            last.fill(&mut config);
        }
        config.address.get_or_insert(format!("127.0.0.1:{}", config.port));
        Ok(config)
    }
}

pub fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=1e9).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give seconds above zero, such as 5 or 0.5".into())
}
