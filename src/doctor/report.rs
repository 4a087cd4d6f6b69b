//! The findings, as text for people. Their serde form is the JSON.

use std::fmt::{self, Display, Formatter};

use serde::Serialize;
use stayput_transports::NixlStatus;

use super::end::{LEN_BYTES, ROUNDS};
use super::libraries::{Accelerators, Finding};
use super::pairs::{Measured, Pair};

const ONLY_TCP: &str = "NIXL has no RDMA port to use, so between machines it has only TCP, and is used only if asked for";

#[derive(Serialize)]
pub struct Report {
    pub version: &'static str,
    pub accelerators: Vec<Accelerators>,
    pub nixl: Finding<NixlStatus>,
    pub warnings: Vec<String>,
    /// What would be faster between hosts, were the network named.
    pub advice: Option<String>,
    pub pairs: Vec<Row>,
}

#[derive(Serialize)]
pub struct Row {
    pair: Pair,
    #[serde(flatten)]
    outcome: Finding<Measured>,
    warning: Option<&'static str>,
}

impl Report {
    pub fn has_failure(&self) -> bool {
        let has_failed = |Accelerators { driver, collectives, .. }: &Accelerators| {
            driver.has_failed() || collectives.as_ref().is_some_and(|it| it.version.has_failed())
        };
        self.accelerators.iter().any(has_failed)
            || self.nixl.has_failed()
            || self.pairs.iter().any(|row| row.outcome.has_failed())
    }
}

impl Row {
    pub fn new(pair: Pair, outcome: Finding<Measured>, has_rdma: bool) -> Self {
        let warning = outcome.found().and_then(|measured| match measured.path.as_str() {
            "stream" if pair.gpus_needed() > 0 => {
                Some("the bytes go over TCP, and are staged through host memory")
            }
            "stream" => Some("the bytes go over TCP"),
            "nixl" if pair.is_apart() && !has_rdma => Some(ONLY_TCP),
            "host" => Some("the group stages its tensors through host memory"),
            _ => None,
        });
        Self { pair, outcome, warning }
    }
}

/// A library's words, kept to one line and free of escape codes.
pub fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Writes why there is nothing, or else returns what was found.
fn found<'a, T>(
    f: &mut Formatter<'_>,
    name: &str,
    finding: &'a Finding<T>,
) -> Result<Option<&'a T>, fmt::Error> {
    match finding {
        Finding::Found(_) => {}
        Finding::Missing(cause) => writeln!(f, "{name}: none: {}", plain(cause))?,
        Finding::Failed(cause) => writeln!(f, "{name}: FAILED: {}", plain(cause))?,
    }
    Ok(finding.found())
}

/// The drivers and libraries. Rows are printed as they come.
impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "stayput {}", self.version)?;
        for Accelerators { kind, driver, collectives } in &self.accelerators {
            if let Some(driver) = found(f, kind, driver)? {
                if let Some(version) = &driver.version {
                    writeln!(f, "{kind}: a driver for {version}")?;
                }
                for (index, device) in driver.devices.iter().enumerate() {
                    let gib = device.memory_bytes as f64 / f64::from(1 << 30);
                    let (name, id) = (plain(&device.name), plain(&device.id));
                    writeln!(f, "{kind}:{index}: {name}, {gib:.1} GiB, {id}")?;
                }
            }
            if let Some(library) = collectives
                && let Some(version) = found(f, library.name, &library.version)?
            {
                writeln!(f, "{}: {version}", library.name)?;
            }
        }
        if let Some(nixl) = found(f, "nixl", &self.nixl)? {
            describe_nixl(f, nixl)?;
        }
        self.warnings.iter().try_for_each(|warning| writeln!(f, "warning: {warning}"))?;
        self.advice.iter().try_for_each(|advice| writeln!(f, "advice: {advice}"))
    }
}

fn describe_nixl(f: &mut Formatter<'_>, nixl: &NixlStatus) -> fmt::Result {
    let version = |it: &Option<String>| plain(it.as_deref().unwrap_or("of unknown version"));
    writeln!(f, "nixl: {}, at {}", version(&nixl.version), plain(&nixl.library))?;
    let modules = nixl.ucx_modules.iter().fold("tcp".to_owned(), |all, one| all + ", " + one);
    writeln!(f, "    UCX {}, with {modules}", version(&nixl.ucx_version))?;
    match nixl.rdma_ports.is_empty() {
        true => writeln!(f, "    warning: {ONLY_TCP}"),
        false => writeln!(f, "    RDMA on {}", nixl.rdma_ports.join(", ")),
    }
}

pub struct Heading;

impl Display for Heading {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "\n{:38}{:10}{:>8}", "PAIR", "PATH", "GB/s")
    }
}

impl Display for Row {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{:38}", self.pair.title())?;
        match &self.outcome {
            Finding::Found(Measured { path, reason, bytes_per_second }) => {
                writeln!(f, "{path:10}{:8.2}\n    why: {}", bytes_per_second / 1e9, plain(reason))?;
            }
            Finding::Missing(cause) => writeln!(f, "skipped: {cause}")?,
            Finding::Failed(cause) => writeln!(f, "FAILED\n    {}", plain(cause))?,
        }
        self.warning.map_or(Ok(()), |warning| writeln!(f, "    warning: {warning}"))
    }
}

pub struct Footnote;

impl Display for Footnote {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "\nEach speed is the best of {ROUNDS} transfers of {} MiB, with the time to read the bytes.\n\
             \"As between machines\" is two actors that share no memory. Their bytes still stay on this\n\
             machine, unencrypted, so such a row shows the path but not the speed of a network.",
            LEN_BYTES >> 20
        )
    }
}
