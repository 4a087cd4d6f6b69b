//! `stayput doctor`: what this machine has, and the path and speed that each kind of pair gets.
//!
//! This process loads no driver and no library. Each check is a process of its own, so one that
//! crashes or hangs costs one line of the report.

mod check;
mod cluster;
mod end;
mod hints;
mod libraries;
mod pairs;
mod report;

use std::io::{self, Write};
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use check::{Check, Checker};
use libraries::{Accelerators, Finding};
use pairs::{Measured, Pair};
use report::{Report, Row};
use stayput_gpu_objects::{Kind, cuda};
use stayput_scheduler::config::Config;

const USAGE: &str = "\
Usage: stayput doctor [OPTIONS]

Lists this machine's drivers and libraries, then moves bytes between actors to show the path and
the speed that each kind of pair gets. It exits with 1 if a check fails.

Options:
  --cluster          check the running cluster in place of this machine: each node's /dev/shm and
                     limit on locked memory, and the path from each node to the next
  --json             print one JSON object
  --no-transfers     only list the drivers and libraries
  --timeout SECONDS  how long one check may take [default: 30]";

struct Options {
    is_json: bool,
    is_of_cluster: bool,
    has_transfers: bool,
    timeout: Duration,
}

impl Options {
    fn parse(args: &[&str]) -> Result<Self, String> {
        let timeout = Duration::from_secs(30);
        let mut options =
            Self { is_json: false, is_of_cluster: false, has_transfers: true, timeout };
        let mut args = args.iter().flat_map(|arg| arg.splitn(2, '='));
        while let Some(arg) = args.next() {
            match arg {
                "--cluster" => options.is_of_cluster = true,
                "--json" => options.is_json = true,
                "--no-transfers" => options.has_transfers = false,
                "--timeout" => {
                    let seconds = args.next().and_then(|text| text.parse().ok());
                    let seconds = seconds.filter(|seconds| (1..=3600).contains(seconds));
                    let seconds = seconds.ok_or("--timeout takes 1 to 3600 whole seconds")?;
                    options.timeout = Duration::from_secs(seconds);
                }
                _ => return Err(format!("doctor has no option {arg:?}")),
            }
        }
        Ok(options)
    }
}

/// Runs the command, given the arguments after its name.
pub fn run(args: &[&str]) -> ExitCode {
    let is_well = match args {
        [check::FLAG, check] => check::serve(check).map(|()| true),
        ["--help" | "-h"] => print(format_args!("{USAGE}\n")).map(|()| true),
        _ => Options::parse(args).map_err(|fault| format!("{fault}\n\n{USAGE}")).and_then(examine),
    };
    match is_well {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(cause) => {
            let _ = writeln!(io::stderr(), "stayput: {cause}");
            ExitCode::from(2)
        }
    }
}

fn print(text: impl std::fmt::Display) -> Result<(), String> {
    write!(io::stdout(), "{text}").map_err(|cause| format!("cannot print: {cause}"))
}

fn print_json(report: &impl serde::Serialize) -> Result<(), String> {
    print(serde_json::to_string_pretty(report).expect("a report encodes") + "\n")
}

/// Whether no check failed.
fn examine(options: Options) -> Result<bool, String> {
    if options.is_of_cluster {
        let report = cluster::examine(options.timeout).map_err(|cause| cause.to_string())?;
        if options.is_json { print_json(&report) } else { print(&report) }?;
        return Ok(!report.has_failure());
    }
    let config = Config::load(&[])?;
    for warning in &config.warnings {
        let _ = writeln!(io::stderr(), "stayput: warning: {warning}");
    }
    let show = |text: &dyn std::fmt::Display| if options.is_json { Ok(()) } else { print(text) };
    let checker = Checker::new(&config, options.timeout);
    let mut report = take_stock(&checker);
    report.warnings.extend(hints::shared_memory(&report));
    report.advice = hints::advice(&report).filter(|_| !config.net_devices.is_named());
    show(&report)?;

    if options.has_transfers {
        show(&report::Heading)?;
        let gpus = report.accelerators.iter().find(|found| found.kind == cuda::KIND);
        let gpus = gpus.and_then(|found| found.driver.found()).map_or(0, |it| it.devices.len());
        let has_rdma = report.nixl.found().is_some_and(|nixl| !nixl.rdma_ports.is_empty());
        // One at a time, so that each has the machine to itself.
        for pair in Pair::ALL.into_iter().filter(|pair| gpus > 0 || pair.gpus_needed() == 0) {
            let outcome: Finding<Measured> = if gpus < pair.gpus_needed() {
                Finding::Missing("it needs two GPUs".to_owned())
            } else {
                checker.ask(&Check::Pair { pair, gpus })
            };
            let row = Row::new(pair, outcome, has_rdma);
            show(&row)?;
            report.pairs.push(row);
        }
        show(&report::Footnote)?;
    }
    if options.is_json {
        print_json(&report)?;
    }
    Ok(!report.has_failure())
}

/// Looks for every driver and library at once.
fn take_stock(checker: &Checker) -> Report {
    thread::scope(|threads| {
        let start = |kind: &'static Kind| {
            let name = || kind.name().to_owned();
            let driver = threads.spawn(move || checker.ask(&Check::Driver(name())));
            let library = kind.backend().collective_backend().map(|library| {
                (library.name(), threads.spawn(move || checker.ask(&Check::Collectives(name()))))
            });
            (kind.name(), driver, library)
        };
        let started: Vec<_> = Kind::all().iter().map(start).collect();
        let nixl = checker.ask(&Check::Nixl);
        let accelerators = started.into_iter().map(|(kind, driver, library)| Accelerators {
            kind,
            driver: driver.join().expect("asking does not panic"),
            collectives: library.map(|(name, version)| libraries::Collectives {
                name,
                version: version.join().expect("asking does not panic"),
            }),
        });
        let version = env!("CARGO_PKG_VERSION");
        let accelerators = accelerators.collect();
        Report {
            version,
            accelerators,
            nixl,
            warnings: Vec::new(),
            advice: None,
            pairs: Vec::new(),
        }
    })
}
