//! Joining a running cluster, as a driver or as an observer.

use std::io;
use std::path::Path;
use std::time::Duration;

use stayput_gpu_objects::{ProcessId, log};
use stayput_transports::Network;
use stayput_transports::link::Secret;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use super::beacon::{Beacon, answering};
use super::member::{Lost, Member};
use super::node::listen;
use super::secret;
use super::wire::{self, Failure, Hello, Reached, Stream, Welcome, introduce};
use crate::config::Config;
use crate::membership::{Dismissal, Down, Entrant, Up};
use crate::output::Printer;
use crate::programs::Program;
use crate::session::{Joined, Session, runtime, sorter};
use crate::worker::SUBMITTED_JOB;
use crate::{Context, Control, JobId, JobSpec, StartError, ToHead};

/// How long the head may take to put an uploaded binary on its disk.
const STORE_TIMEOUT: Duration = Duration::from_secs(120);

impl Session {
    /// Joins the cluster at `config.address`: with a job as its driver, whose workers' executable the head gets
    /// unless it has it, and otherwise as an observer. It must not be called in a tokio runtime.
    pub fn remote(
        config: &Config,
        mut job: Option<(JobSpec, &Path)>,
    ) -> Result<(Self, Joined), StartError> {
        let (id, secret) = (ProcessId::random(), secret::load(&config.secret_file)?);
        if let Some((job, executable)) = &mut job {
            job.program = Some(program_of(executable)?);
        }
        crate::agent::allow_all_files();
        let is_driver = job.is_some();
        let runtime = runtime().map_err(|cause| cause.to_string())?;
        let (reached, beacon, network) = runtime.block_on(join(config, &secret, id, job))?;
        let context = Context {
            node: None,
            namespace: config.namespace.clone(),
            leaves_records: is_driver,
            detection: reached.terms.detection,
        };

        let (printer, printing) = Printer::start(false).map_err(|cause| cause.to_string())?;
        let (control, mut theirs) = Control::pair();
        let (mut sort, finished) = sorter(theirs.sender(), printer);
        let (config, its_secret) = (config.clone(), secret.clone());
        let run = move |mut ended: tokio::sync::oneshot::Receiver<u8>| async move {
            let (send, mut outgoing) = mpsc::unbounded_channel();
            let ((is_head_away, mut away), config, secret) =
                (watch::channel(false), &config, &its_secret);
            let mut member = Member { config, secret, id, reached, beacon, is_head_away };
            let forward = async move {
                let (mut finished, mut is_ending) = (finished, false);
                loop {
                    tokio::select! {
                        biased;
                        Some(message) = theirs.receive() => drop(send.send(message)),
                        status = &mut ended, if !is_ending => match is_driver {
                            true => {
                                let _ = status.map(|code| send.send(ToHead::Status(code)));
                                is_ending = send.send(ToHead::Finish).is_ok();
                            }
                            false => break,
                        },
                        _ = &mut finished => break,
                        _ = away.wait_for(|is_away| *is_away), if is_ending => break,
                    }
                }
                drop(send);
                is_ending
            };
            let deliver = move |message| {
                if let Down::Client(message) = message {
                    sort(message);
                }
            };
            let (was_asked, ended) =
                tokio::join!(forward, member.run(&mut outgoing, Up::Client, deliver, || {}));
            if let Some(cause) = ended.err().filter(|_| is_driver && !was_asked) {
                log!(WARN, "lost the head: {cause}");
                if !matches!(cause, Lost::Dismissed(Dismissal::Stopped)) {
                    // Its program runs on, and may have views of other jobs' memory until it exits.
                    std::mem::forget((member.reached, member.beacon));
                }
            }
        };
        let session = Self::start(runtime, printing, run).map_err(|cause| cause.to_string())?;
        Ok((session, Joined { id, secret, network, context, control }))
    }
}

async fn join(
    config: &Config,
    secret: &Secret,
    id: ProcessId,
    job: Option<(JobSpec, &Path)>,
) -> Result<(Reached, Option<Beacon>, Network), Failure> {
    let (mut stream, head) = wire::dial(config, secret).await?;
    let (network, beacon) = listen(config, head, id)?;
    let beacon = job.is_some().then_some(beacon);
    super::probe::check(head, job.is_some()).await?;
    let (job, executable) = job.unzip();
    let submitted = std::env::var(SUBMITTED_JOB).ok().and_then(|it| it.parse().ok()).map(JobId);
    let entrant = match (job, submitted) {
        (Some(job), Some(number)) => Entrant::Submitted(job, number),
        (job, _) => job.map_or(Entrant::Observer, Entrant::Driver),
    };
    let hello = Hello::Join(id, entrant, beacon.as_ref().map(|it| it.address), None);
    match answering(beacon.as_ref(), introduce_with(&mut stream, &hello, executable)).await? {
        Welcome::Joined(_, terms) => Ok((Reached { stream, head, terms }, beacon, network)),
        Welcome::Refused(reason) | Welcome::Later(reason) => Err(Failure::Refused(reason)),
        _ => Err(Failure::Refused("the head did not welcome this process".into())),
    }
}

/// Gives the head the executable if it asks for it.
async fn introduce_with(
    stream: &mut Stream,
    hello: &Hello,
    executable: Option<&Path>,
) -> Result<Welcome, Failure> {
    let executable = match (introduce(stream, hello).await?, executable) {
        (Welcome::SendProgram, Some(executable)) => tokio::fs::File::open(executable).await?,
        (welcome, _) => return Ok(welcome),
    };
    let mut binary = BufReader::with_capacity(1 << 20, executable);
    // If the head gives up halfway, its reason is still to be read.
    let _ = tokio::io::copy_buf(&mut binary, stream).await.and(stream.flush().await);
    Ok(timeout(STORE_TIMEOUT, wire::read(stream)).await.map_err(io::Error::from)??)
}

fn program_of(executable: &Path) -> Result<Program, String> {
    Program::of(executable)
        .map_err(|cause| format!("cannot read the program {executable:?}: {cause}"))
}

/// Gives the head at `config.address` a file for its nodes to run. It must not be called in a tokio
/// runtime.
pub fn upload(config: &Config, executable: &Path) -> Result<Program, StartError> {
    let (program, secret) = (program_of(executable)?, secret::load(&config.secret_file)?);
    let upload = async {
        let (mut stream, _) = wire::dial(config, &secret).await?;
        match introduce_with(&mut stream, &Hello::Upload(program), Some(executable)).await? {
            Welcome::Refused(reason) => Err(Failure::Refused(reason)),
            _ => Ok(program),
        }
    };
    Ok(runtime().map_err(|cause| cause.to_string())?.block_on(upload)?)
}
