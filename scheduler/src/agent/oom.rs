//! Tells a worker that the kernel killed for lack of memory from one that somebody else killed.
//!
//! Both end by SIGKILL. The kernel counts its own kills, for each cgroup and for the machine.

use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use parking_lot::Mutex;

/// The file with the narrowest count that covers this process's children.
static COUNTER: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    counters(&cgroups).into_iter().find(|path| read(path).is_some())
});

/// The count up to which kills have been put down to a worker.
static BLAMED: Mutex<u64> = Mutex::new(0);

fn counters(cgroups: &str) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for (controllers, group) in cgroups.lines().filter_map(|l| l.split_once(':')?.1.split_once(':'))
    {
        let (root, file) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.events"),
            _ if controllers.split(',').any(|each| each == "memory") => {
                ("/sys/fs/cgroup/memory", "memory.oom_control")
            }
            _ => continue,
        };
        // A container may have its own group mounted as the root.
        paths.extend([format!("{root}{group}/{file}").into(), format!("{root}/{file}").into()]);
    }
    paths.push("/proc/vmstat".into());
    paths
}

fn read(path: &PathBuf) -> Option<u64> {
    parse(&fs::read_to_string(path).ok()?)
}

fn parse(text: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.trim().parse().ok())
}

/// How many processes the kernel has killed.
pub(crate) fn kills() -> u64 {
    COUNTER.as_ref().and_then(read).unwrap_or(0)
}

/// Whether the kernel sent the SIGKILL that ended a worker, which started at this count.
pub(crate) fn is_to_blame(at_start: u64) -> bool {
    blame(at_start, kills(), &mut BLAMED.lock())
}

/// Each kill in a worker's lifetime explains one death.
fn blame(at_start: u64, now: u64, blamed: &mut u64) -> bool {
    let explained = at_start.max(*blamed);
    if now > explained {
        *blamed = explained + 1;
    }
    now > explained
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kill_by_the_kernel_explains_one_death() {
        let mut blamed = 0;
        assert!(!blame(3, 3, &mut blamed), "those kills came before it started");
        assert!(blame(3, 5, &mut blamed) && blame(3, 5, &mut blamed));
        assert!(!blame(3, 5, &mut blamed), "both kills are explained");
    }

    #[test]
    fn the_count_is_found_under_either_version_of_cgroups() {
        assert_eq!(parse("oom_kill_disable 0\nunder_oom 0\noom_kill 7\n"), Some(7));
        assert_eq!(parse("oom 3\noom_kill 2\noom_group_kill 1\n"), Some(2));
        let first = |cgroups| counters(cgroups)[0].to_str().unwrap().to_owned();
        assert_eq!(first("0::/a/b\n"), "/sys/fs/cgroup/a/b/memory.events");
        assert_eq!(first("5:cpu:/\n4:memory:/a\n"), "/sys/fs/cgroup/memory/a/memory.oom_control");
        assert_eq!(first(""), "/proc/vmstat");
    }
}
