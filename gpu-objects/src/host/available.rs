//! How much more memory the machine, and this process's control groups, can give.
//!
//! Past that point the kernel kills a process instead of failing an allocation, so the pool asks
//! first.

use std::fs;
use std::path::Path;

/// The names of a control group's files, and of its statistics for page cache that can be dropped.
struct Version {
    limit: &'static str,
    usage: &'static str,
    cache: [&'static str; 2],
}

const V1: Version = Version {
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    cache: ["total_active_file", "total_inactive_file"],
};
const V2: Version = Version {
    limit: "memory.max",
    usage: "memory.current",
    cache: ["active_file", "inactive_file"],
};

/// Version 1 writes "no limit" as a number above this.
const UNLIMITED_BYTES: u64 = 1 << 62;

/// The memory that is left; `None` when the system does not say.
pub fn available_bytes() -> Option<u64> {
    available_under(Path::new("/"))
}

fn available_under(root: &Path) -> Option<u64> {
    let read = |path| fs::read_to_string(root.join(path)).unwrap_or_default();
    let machine = field(&read("proc/meminfo"), "MemAvailable:").map(|kib| kib * 1024);
    let groups = read("proc/self/cgroup");
    let headrooms = groups.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (mount, version) = match controllers {
            "" => ("sys/fs/cgroup", &V2),
            "memory" => ("sys/fs/cgroup/memory", &V1),
            _ => return None,
        };
        let ancestors = Path::new(path.trim_start_matches('/')).ancestors();
        ancestors.filter_map(|group| headroom(&root.join(mount).join(group), version)).min()
    });
    headrooms.chain(machine).min()
}

fn headroom(group: &Path, version: &Version) -> Option<u64> {
    let read = |name| fs::read_to_string(group.join(name)).ok();
    let limit: u64 = read(version.limit)?.trim().parse().ok().filter(|it| *it < UNLIMITED_BYTES)?;
    let usage: u64 = read(version.usage)?.trim().parse().ok()?;
    let stat = read("memory.stat")?;
    let cache: u64 = version.cache.iter().filter_map(|name| field(&stat, name)).sum();
    Some(limit.saturating_sub(usage.saturating_sub(cache)))
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        if words.next()? == name { words.next()?.parse().ok() } else { None }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_of_the_machine_and_every_enclosing_group_counts() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        assert_eq!(available_under(root.path()), None);
        write("proc/meminfo", "MemTotal: 90 kB\nMemAvailable:   50 kB\n");
        write("proc/self/cgroup", "0::/pod/job\n");
        write("sys/fs/cgroup/pod/job/memory.max", "max\n");
        assert_eq!(available_under(root.path()), Some(50 * 1024));
        write("sys/fs/cgroup/pod/memory.max", "10000\n");
        write("sys/fs/cgroup/pod/memory.current", "9000\n");
        write("sys/fs/cgroup/pod/memory.stat", "anon 1\ninactive_file 300\nactive_file 200\n");
        assert_eq!(available_under(root.path()), Some(1500));

        write("proc/self/cgroup", "4:memory:/job\n");
        for (group, limit) in [("memory", "9223372036854771712"), ("memory/job", "8000")] {
            write(&format!("sys/fs/cgroup/{group}/memory.limit_in_bytes"), limit);
            write(&format!("sys/fs/cgroup/{group}/memory.usage_in_bytes"), "7000");
            write(&format!("sys/fs/cgroup/{group}/memory.stat"), "total_active_file 200\n");
        }
        assert_eq!(available_under(root.path()), Some(1200));
    }
}
