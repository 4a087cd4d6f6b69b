//! The memory and CPU time of a set of processes, from `/proc`.

use std::fs;

use anyhow::{Context, Result};

/// The sum of their proportional set sizes.
pub fn memory_mib(pids: &[u32]) -> Result<f64> {
    let kib = |pid| {
        let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))?;
        let line =
            rollup.lines().find_map(|line| line.strip_prefix("Pss:")).context("no Pss line")?;
        Ok(line.trim_end_matches("kB").trim().parse::<f64>()?)
    };
    Ok(pids.iter().map(kib).sum::<Result<f64>>()? / 1024.0)
}

/// The time that their live threads have run. As for the peers, that includes the measuring.
pub fn cpu_seconds(pids: &[u32]) -> Result<f64> {
    let mut nanos = 0.0;
    for pid in pids {
        for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
            if let Ok(stat) = fs::read_to_string(thread?.path().join("schedstat")) {
                nanos += stat.split(' ').next().context("an empty schedstat")?.parse::<f64>()?;
            }
        }
    }
    Ok(nanos / 1e9)
}
