//! Ends the programs that a worker has started.

#![allow(unsafe_code)]

use std::collections::HashSet;
use std::ffi::c_int;
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::{fs, io, ptr};

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};
use stayput_gpu_objects::random_bytes;

use crate::signals::checked;

/// A value of `fcntl.h`.
const F_SETSIG: c_int = 10;

/// Kills all that descends from a process, when it is dropped.
pub(crate) struct Tether {
    /// Each signals the process's group when the other closes, so also if this process is killed. The
    /// kernel knows the group itself and not its number, so a later one with that number is safe.
    ends: [UnixStream; 2],
    /// It finds those that have left the group. It is their soft limit on file locks, which Linux does
    /// not enforce. Unlike a variable or a descriptor, programs do not clear that for their children.
    mark: u64,
}

impl Tether {
    pub fn new() -> io::Result<Self> {
        let mark = u64::from_le_bytes(random_bytes()) >> 2 | 1 << 62;
        Ok(Self { ends: UnixStream::pair()?.into(), mark })
    }

    /// To a process that leads a group.
    pub fn tie(&self, pid: u32) -> io::Result<()> {
        let commands = [
            (libc::F_SETOWN, -(pid as c_int)),
            (F_SETSIG, libc::SIGKILL),
            (libc::F_SETFL, libc::O_ASYNC),
        ];
        for end in &self.ends {
            for (command, value) in commands {
                // SAFETY: the descriptor is open, and each command takes an integer.
                checked(unsafe { libc::fcntl(end.as_raw_fd(), command, value) })?;
            }
        }
        // Under a hard limit there is no room for a mark, and only the group is ended.
        let marked = Rlimit { current: Some(self.mark), maximum: None };
        let _ = prlimit(Pid::from_raw(pid as _), Resource::Locks, marked);
        Ok(())
    }

    fn has_marked(&self, pid: Pid) -> bool {
        let mut limit = libc::rlimit64 { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: with no new limit this only writes the present one, to a local.
        unsafe { libc::prlimit64(pid.as_raw_pid(), libc::RLIMIT_LOCKS, ptr::null(), &mut limit) };
        limit.rlim_cur == self.mark
    }
}

impl Drop for Tether {
    fn drop(&mut self) {
        // A forked child may have the sockets too, and then they would not close.
        let _ = self.ends[0].shutdown(Shutdown::Both);
        let mut killed = HashSet::new();
        // One may fork before it is killed, so this goes on until a pass finds no new one.
        loop {
            let before = killed.len();
            for pid in processes().filter(|&pid| self.has_marked(pid) && killed.insert(pid)) {
                let _ = kill_process(pid, Signal::KILL);
            }
            if killed.len() == before {
                return;
            }
        }
    }
}

/// Every process that this one can see.
pub fn processes() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}
