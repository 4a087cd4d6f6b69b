//! Starting a worker process, as the agent and as the worker see it.
//!
//! A worker is its driver's binary, started again. It is recognised by its `argv[0]`, which unlike a
//! variable is not inherited by programs that it starts. Its control socket is its standard input.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Stdio;

use rustix::process::{Signal, set_parent_process_death_signal};
use stayput_transports::{receive_file, send_file};
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};

use crate::config::Config;
use crate::tether::Tether;
use crate::{Boot, Control, FromHead, JobId, JobSpec, ToHead, net_devices};

const ARG0_PREFIX: &str = "stayput-worker:";
const VISIBLE_GPUS: &str = "CUDA_VISIBLE_DEVICES";
/// That variable as the node has it and as the worker is given it. A Python worker may be asked to
/// put the first back, and must still know the second.
const NODE_GPUS: &str = "_STAYPUT_NODE_GPUS";
const GIVEN_GPUS: &str = "_STAYPUT_GIVEN_GPUS";
/// The UUIDs of all that the node sees, in CUDA's order. A Python worker finds its GPUs' numbers by it.
const GPU_ORDER: &str = "_STAYPUT_GPU_ORDER";

/// A worker that has been started, and the agent's ends of its channels.
pub(crate) struct Launched {
    pub child: Child,
    pub tether: Tether,
    pub control: Control<FromHead, ToHead>,
    pub stdout: pipe::Receiver,
    pub stderr: tokio::process::ChildStderr,
}

/// The calling thread must outlive the worker, which is killed when that thread ends.
pub(crate) fn launch(
    program: &Path,
    boot: &Boot,
    job: &JobSpec,
    env: &[(String, String)],
    gpu_order: Option<Vec<String>>,
) -> io::Result<Launched> {
    let (mut control, theirs) = UnixStream::pair()?;
    let (their_stdout, stdout) = pipe::pipe()?;
    let bytes = postcard::to_stdvec(boot).map_err(io::Error::other)?;
    let len =
        u16::try_from(bytes.len()).map_err(|_| io::Error::other("its options are too large"))?;
    // A test harness prints a banner before the worker gets to run. So standard output starts as
    // /dev/null, and the worker moves the pipe there itself.
    send_file(control.as_fd(), their_stdout.into_blocking_fd()?.as_fd())?;
    control.write_all(&[&len.to_le_bytes(), &bytes[..]].concat())?;

    let given_gpus = env.iter().rfind(|it| it.0 == VISIBLE_GPUS).filter(|_| boot.devices.is_some());
    let mut command = Command::new(program);
    command
        .arg0(format!("{ARG0_PREFIX}{}", boot.name))
        .envs(env.iter().map(|(name, value)| (name, value)))
        .envs(net_devices::for_nccl(env, &boot.network)?)
        .envs(std::env::var_os(VISIBLE_GPUS).map(|gpus| (NODE_GPUS, gpus)))
        .envs(given_gpus.map(|(_, gpus)| (GIVEN_GPUS, gpus)))
        .envs(gpu_order.map(|ids| (GPU_ORDER, ids.join(","))))
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null());
    spawn(command, job, control, stdout)
}

/// In a submitted program's variables, its job's number.
pub(crate) const SUBMITTED_JOB: &str = "_STAYPUT_SUBMITTED_JOB";

/// Starts a job's own program, with the variables that lead it to the cluster of a node's `config`.
pub(crate) fn launch_submitted(
    program: &Path,
    (id, job): (JobId, &JobSpec),
    config: &Config,
) -> io::Result<Launched> {
    let ((control, _), (their_stdout, stdout)) = (UnixStream::pair()?, pipe::pipe()?);
    let mut command = Command::new(program);
    command
        .arg0(&job.name)
        .env("PYTHONUNBUFFERED", "1")
        .envs(config.to_variables())
        .envs(job.env.iter().cloned())
        .envs(config.address.iter().map(|address| ("STAYPUT_ADDRESS", address)))
        .env("STAYPUT_SECRET_FILE", std::path::absolute(&config.secret_file)?)
        .env("STAYPUT_NAMESPACE", &job.namespace)
        .env(SUBMITTED_JOB, id.to_string())
        .stdin(Stdio::null())
        .stdout(their_stdout.into_blocking_fd()?);
    spawn(command, job, control, stdout)
}

fn spawn(
    mut command: Command,
    job: &JobSpec,
    control: UnixStream,
    stdout: pipe::Receiver,
) -> io::Result<Launched> {
    if let Some(folder) = job.folder.as_ref().filter(|folder| folder.is_dir()) {
        command.current_dir(folder);
    }
    command.args(&job.worker_args);
    let tether = Tether::new()?;
    // In a group of its own, since Ctrl-C is the driver's to handle.
    let mut child = command.stderr(Stdio::piped()).process_group(0).kill_on_drop(true).spawn()?;
    tether.tie(child.id().expect("it has not been reaped"))?;
    let stderr = child.stderr.take().expect("it was piped");
    Ok(Launched { child, tether, control: Control::new(control)?, stdout, stderr })
}

/// Whether this process was started as a worker.
pub fn is_worker() -> bool {
    std::env::args_os()
        .next()
        .is_some_and(|arg| arg.as_encoded_bytes().starts_with(ARG0_PREFIX.as_bytes()))
}

/// Ties this worker's life to its agent's, and returns its orders and its control socket.
pub fn attach_to_agent() -> io::Result<(Boot, UnixStream)> {
    // If the agent has died already, the socket is closed and the worker ends by that.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let mut control = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;

    io::stdout().flush()?;
    rustix::stdio::dup2_stdout(receive_file(control.as_fd())?)?;
    let mut len = [0; 2];
    control.read_exact(&mut len)?;
    let mut bytes = vec![0; u16::from_le_bytes(len).into()];
    control.read_exact(&mut bytes)?;
    Ok((postcard::from_bytes(&bytes).map_err(io::Error::other)?, control))
}
