//! Starts this program again in a role, and signals between such processes.
//!
//! A child reads signals from its standard input and writes them to its
//! standard output. It is killed when its handle drops or its parent dies.

use std::fs::File;
use std::io::{self, ErrorKind, PipeReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};

const ROLE_FLAG: &str = "--role";

/// The part that a child plays in a workload.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    Program,
    Actor,
    Server,
    RelayedServer,
    Producer,
    Consumer,
    Trainer,
    Replica,
    Rank,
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
        Self::RelayedServer,
        Self::Producer,
        Self::Consumer,
        Self::Trainer,
        Self::Replica,
        Self::Rank,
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
    /// Starts a child that inherits `files`, and returns it with its output.
    pub fn start(
        role: Role,
        input: impl Into<Stdio>,
        files: &[BorrowedFd<'_>],
    ) -> Result<(Self, PipeReader)> {
        let (reader, writer) = io::pipe()?;
        // Unlike their originals, these duplicates stay open across `exec`.
        let files = files.iter().map(rustix::io::dup).collect::<Result<Vec<_>, _>>()?;
        let child = Command::new("/proc/self/exe")
            .args([ROLE_FLAG, &role.name(), &std::process::id().to_string()])
            .args(files.iter().map(|file| file.as_raw_fd().to_string()))
            .stdin(input)
            .stdout(writer)
            .spawn()
            .with_context(|| format!("cannot start the {role:?} process"))?;
        Ok((Self(child), reader))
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

/// Writes one signal.
pub fn send(mut pipe: impl Write, value: f64) -> io::Result<()> {
    pipe.write_all(&value.to_ne_bytes())
}

/// Reads one signal and checks its value.
pub fn expect(pipe: impl Read, expected: f64) -> Result<()> {
    let value = receive(pipe)?.context("a child exited without replying")?;
    ensure!(value == expected, "expected {expected}, got {value}");
    Ok(())
}

/// Answers each signal on standard input with one on standard output, until
/// the input closes.
pub fn serve(mut answer: impl FnMut(f64) -> Result<f64>) -> Result<()> {
    // `Stdout` would hold a signal back until it saw a newline.
    let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut input = io::stdin().lock();
    while let Some(value) = receive(&mut input)? {
        send(&output, answer(value)?)?;
    }
    Ok(())
}

fn receive(mut pipe: impl Read) -> io::Result<Option<f64>> {
    let mut bytes = [0; size_of::<f64>()];
    match pipe.read_exact(&mut bytes) {
        Ok(()) => Ok(Some(f64::from_ne_bytes(bytes))),
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(None),
        Err(error) => Err(error),
    }
}
