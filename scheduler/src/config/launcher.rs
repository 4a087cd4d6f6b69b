//! Learns from the variables of Slurm or torchrun which node this is, and where the head is.

use std::env;
use std::ops::Range;

use super::values;
use crate::ConfigError;

/// The job that a launcher has started this process in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launcher {
    /// `slurm` or `torchrun`.
    pub name: &'static str,
    /// This node's position among the job's nodes. The head is on node 0. Each of Slurm's tasks that has
    /// GPUs of its own is a node.
    pub rank: usize,
    /// How many nodes the job has.
    pub nodes: usize,
    /// The name or address of node 0, with no brackets and no port.
    pub head_host: String,
    /// Whether this is the first of the processes that the launcher started on this node.
    pub is_first_on_node: bool,
    /// What tells its job from any other that has the same first node, and a port that follows from that.
    pub job: Option<(String, u16)>,
}

/// These lie below the launchers' own ports, and those that the system hands out. They are a prime number.
const PORTS: Range<u16> = 20000..29001;

fn port_for(number: usize) -> u16 {
    PORTS.start + (number % PORTS.len()) as u16
}

impl Launcher {
    /// `None` outside a launcher. Where torchrun runs under Slurm, torchrun counts.
    pub fn detect() -> Result<Option<Self>, ConfigError> {
        Self::from_variables(|name| env::var_os(name).map(|v| v.to_string_lossy().into_owned()))
    }

    /// What [`Launcher::detect`] does, with the variables passed in.
    pub fn from_variables(
        get: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>, ConfigError> {
        let variables = Variables(&get);
        // A Slurm script often exports MASTER_ADDR and NODE_RANK for a torchrun yet to start.
        let has_torchrun = variables.first(&["GROUP_WORLD_SIZE", "LOCAL_WORLD_SIZE"]).is_some();
        let launcher = match variables.first(&["SLURM_NODEID"]) {
            Some(_) if !has_torchrun => variables.slurm()?,
            _ => variables.torchrun()?.map_or_else(|| variables.slurm(), |it| Ok(Some(it)))?,
        };
        match launcher {
            Some(Self { name, rank, nodes, .. }) if rank >= nodes => Err(format!(
                "the variables of {name} make this node {rank} of {nodes}; ranks count from 0"
            )
            .into()),
            launcher => Ok(launcher),
        }
    }
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    /// The first that is set and not empty.
    fn first(&self, names: &[&'static str]) -> Option<(&'static str, String)> {
        let values = names.iter().filter_map(|name| Some((*name, self.0(name)?.trim().to_owned())));
        values.into_iter().find(|(_, text)| !text.is_empty())
    }

    fn number(&self, names: &[&'static str]) -> Result<Option<usize>, ConfigError> {
        let parse = |(name, text): (_, String)| {
            text.parse().map_err(|_| format!("{name} is {text:?}; set it to a whole number"))
        };
        Ok(self.first(names).map(parse).transpose()?)
    }

    fn slurm(&self) -> Result<Option<Launcher>, ConfigError> {
        let Some(rank) = self.number(&["SLURM_NODEID"])? else { return Ok(None) };
        let (variable, list) = self
            .first(&["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"])
            .ok_or("SLURM_NODEID is set but SLURM_JOB_NODELIST is not; start this with srun")?;
        let (head_host, nodes) = first_and_count(&list).ok_or_else(|| {
            format!("{variable} is {list:?}, which is no list of nodes such as gpu[01-04,07],login")
        })?;
        let step = self.number(&["SLURM_STEP_ID"]).ok().flatten().unwrap_or(0);
        let job = self.number(&["SLURM_JOB_ID"])?.map(|job| {
            (
                format!("Slurm's job {job}.{step}"),
                port_for(job.wrapping_add(step.wrapping_mul(1009))),
            )
        });
        // Which variable says so depends on the release, and on whether srun or sbatch was told.
        let says = |name, word| self.first(&[name]).is_some_and(|(_, text)| text.contains(word));
        let is_bound = |name| says(name, "gpu:per_task") || says(name, "gpu:single");
        let has_own_gpus = says("SLURM_GPUS_PER_TASK", "")
            || says("SLURM_TRES_PER_TASK", "gpu")
            || ["SLURMD_TRES_BIND", "SLURM_TRES_BIND"].into_iter().any(is_bound);
        let tasks = self.number(&["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"])?;
        let ((rank, nodes), is_first_on_node) = match self.number(&["SLURM_PROCID"])?.zip(tasks) {
            Some(task) if has_own_gpus => (task, true),
            _ => ((rank, nodes), self.number(&["SLURM_LOCALID"])?.unwrap_or(0) == 0),
        };
        Ok(Some(Launcher { name: "slurm", rank, nodes, head_host, is_first_on_node, job }))
    }

    fn torchrun(&self) -> Result<Option<Launcher>, ConfigError> {
        let Some((_, master)) = self.first(&["MASTER_ADDR"]) else { return Ok(None) };
        let Some(rank) = self.number(&["GROUP_RANK", "NODE_RANK"])? else { return Ok(None) };
        let head_host =
            values::host(&master).map_err(|fix| format!("MASTER_ADDR is {master:?}; {fix}"))?;
        let nodes = match self.number(&["GROUP_WORLD_SIZE"])? {
            Some(nodes) => nodes,
            None => match (self.number(&["WORLD_SIZE"])?, self.number(&["LOCAL_WORLD_SIZE"])?) {
                (Some(all), None) => all,
                (Some(all), Some(each @ 1..)) if all % each == 0 => all / each,
                _ => {
                    return Err("WORLD_SIZE and LOCAL_WORLD_SIZE give no number of nodes; \
                                set GROUP_WORLD_SIZE to it"
                        .into());
                }
            },
        };
        let is_first_on_node = self.number(&["LOCAL_RANK"])?.unwrap_or(0) == 0;
        // Two jobs cannot have one such port on one machine.
        let job = self.number(&["MASTER_PORT"])?;
        let job = job.map(|port| (format!("torchrun's job at port {port}"), port_for(port)));
        Ok(Some(Launcher { name: "torchrun", rank, nodes, head_host, is_first_on_node, job }))
    }
}

/// The first host of a list such as `rack[1-2]gpu[01-04,07],login`, and how many it names.
fn first_and_count(list: &str) -> Option<(String, usize)> {
    let mut is_in_brackets = false;
    let patterns = list.split(|c| {
        is_in_brackets = c == '[' || is_in_brackets && c != ']';
        c == ',' && !is_in_brackets
    });
    let (mut first, mut total) = (None, 0_usize);
    for mut rest in patterns {
        let (mut host, mut count) = (String::new(), 1_usize);
        while let Some((prefix, after)) = rest.split_once('[') {
            let (ranges, after) = after.split_once(']')?;
            host.extend([prefix, ranges.split([',', '-']).next()?]);
            let size = ranges.split(',').try_fold(0_usize, |sum, range| {
                let (low, high) = range.split_once('-').unwrap_or((range, range));
                let beyond = high.parse::<usize>().ok()?.checked_sub(low.parse().ok()?)?;
                sum.checked_add(beyond)?.checked_add(1)
            })?;
            (count, rest) = (count.checked_mul(size)?, after);
        }
        first.get_or_insert(values::host(&(host + rest)).ok()?);
        total = total.checked_add(count)?;
    }
    Some((first?, total))
}
