//! Starts this program again in a role. A child is killed when its handle drops or its parent dies.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::signals::End;

const ROLE_FLAG: &str = "--role";

/// The part that a child plays in a workload.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    Program,
    Actor,
    Server,
    Producer,
    Consumer,
    Trainer,
    Replica,
    Echo,
    Summer,
    #[cfg(feature = "nixl")]
    NixlProducer,
    #[cfg(feature = "nixl")]
    NixlConsumer,
}

impl Role {
    const ALL: &[Self] = &[
        Self::Program,
        Self::Actor,
        Self::Server,
        Self::Producer,
        Self::Consumer,
        Self::Trainer,
        Self::Replica,
        Self::Echo,
        Self::Summer,
        #[cfg(feature = "nixl")]
        Self::NixlProducer,
        #[cfg(feature = "nixl")]
        Self::NixlConsumer,
    ];

    fn name(self) -> String {
        format!("{self:?}")
    }
}

/// A running child.
pub struct Child(std::process::Child);

impl Child {
    /// Starts a child that inherits `files`.
    pub fn start(role: Role, files: &[&File]) -> Result<Self> {
        // Unlike their originals, these duplicates stay open across `exec`.
        let files = files.iter().map(rustix::io::dup).collect::<Result<Vec<_>, _>>()?;
        let child = Command::new("/proc/self/exe")
            .args([ROLE_FLAG, &role.name(), &std::process::id().to_string()])
            .args(files.iter().map(|file| file.as_raw_fd().to_string()))
            .stdin(Stdio::null())
            .spawn()
            .with_context(|| format!("cannot start the {role:?} process"))?;
        Ok(Self(child))
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.0.kill().is_ok() {
            let _ = self.0.wait();
        }
    }
}

/// The files given to [`Child::start`], as the child sees them.
pub struct Inherited(std::vec::IntoIter<String>);

impl Inherited {
    /// Opens the next file, to read and write.
    pub fn take(&mut self) -> Result<File> {
        let number = self.0.next().context("too few inherited files")?;
        let path = format!("/proc/self/fd/{number}");
        File::options().read(true).write(true).open(&path).context(path)
    }

    /// Opens the next two files as queues, in a workload of so many processes.
    pub fn take_ends(&mut self, processes: usize) -> Result<[End; 2]> {
        Ok([End::new(&self.take()?, processes)?, End::new(&self.take()?, processes)?])
    }
}

/// If `args` came from [`Child::start`], ties this process's life to its
/// parent's and returns its role.
pub fn assume_role(args: &[String]) -> Result<Option<(Role, Inherited)>> {
    let [flag, name, parent, files @ ..] = args else {
        return Ok(None);
    };
    if flag != ROLE_FLAG {
        return Ok(None);
    }
    set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(
        std::os::unix::process::parent_id().to_string() == *parent,
        "the parent has already exited"
    );
    let role = Role::ALL
        .iter()
        .copied()
        .find(|role| role.name() == *name)
        .with_context(|| format!("unknown role {name}"))?;
    Ok(Some((role, Inherited(Vec::from(files).into_iter()))))
}
