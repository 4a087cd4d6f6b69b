//! Joining a running cluster, as a driver or as an observer.

use std::path::Path;
use std::time::Duration;

use stayput_gpu_objects::ProcessId;
use stayput_transports::Network;
use stayput_transports::link::Secret;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::node::{introduce, network};
use super::secret;
use super::wire::{self, Failure, Hello, Stream, Welcome};
use crate::config::Config;
use crate::output::Printer;
use crate::programs::Program;
use crate::session::{Joined, Session, runtime, sorter};
use crate::{Context, Control, JobSpec, ToHead};

const OWN_BINARY: &str = "/proc/self/exe";
/// How long the head may take to put an uploaded binary on its disk.
const STORE_TIMEOUT: Duration = Duration::from_secs(120);

impl Session {
    /// Joins the cluster at `config.address`: with a job as its driver, whose binary the head gets
    /// unless it has it, and otherwise as an observer. It must not be called in a tokio runtime.
    pub fn remote(config: &Config, mut job: Option<JobSpec>) -> Result<(Self, Joined), String> {
        let (id, secret) = (ProcessId::random(), secret::load(&config.secret_file)?);
        if let Some(job) = &mut job {
            let program = Program::of(Path::new(OWN_BINARY));
            job.program =
                Some(program.map_err(|cause| format!("cannot read this binary: {cause}"))?);
        }
        let is_driver = job.is_some();
        let runtime = runtime().map_err(|cause| cause.to_string())?;
        let (stream, silence, network) = runtime.block_on(join(config, &secret, id, job))?;
        let context = Context {
            node: None,
            namespace: config.namespace.clone(),
            leaves_records: is_driver,
            detection: silence,
        };

        let (printer, printing) = Printer::start(false).map_err(|cause| cause.to_string())?;
        let (control, mut theirs) = Control::pair();
        let (sort, finished) = sorter(theirs.sender(), printer);
        let run = move |mut ended: tokio::sync::oneshot::Receiver<()>| async move {
            let (send, mut outgoing) = mpsc::unbounded_channel();
            let forward = async move {
                let (mut finished, mut is_ending) = (finished, false);
                loop {
                    tokio::select! {
                        biased;
                        Some(message) = theirs.receive() => drop(send.send(message)),
                        _ = &mut ended, if !is_ending => match is_driver {
                            true => is_ending = send.send(ToHead::Finish).is_ok(),
                            false => break,
                        },
                        _ = &mut finished => break,
                    }
                }
                drop(send);
                is_ending
            };
            let (was_asked, carried) =
                tokio::join!(forward, wire::carry(stream, silence, &mut outgoing, |_| {}, sort));
            if is_driver && !was_asked {
                let cause =
                    carried.map_or_else(|cause| cause.to_string(), |()| "it has stopped".into());
                log!("lost the head: {cause}");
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
    job: Option<JobSpec>,
) -> Result<(Stream, Duration, Network), Failure> {
    let (mut stream, head) = wire::dial(config, secret).await?;
    let network = network(config, head)?;
    wire::check_udp(head).await?;
    let mut welcome = introduce(&mut stream, &Hello::Client(id, job)).await?;
    if let Welcome::SendProgram = welcome {
        let mut binary =
            BufReader::with_capacity(1 << 20, tokio::fs::File::open(OWN_BINARY).await?);
        let upload = async {
            // If the head gives up halfway, its reason is still to be read.
            let _ = tokio::io::copy_buf(&mut binary, &mut stream).await.and(stream.flush().await);
            timeout(STORE_TIMEOUT, wire::read(&mut stream)).await?
        };
        welcome = upload.await?;
    }
    match welcome {
        Welcome::Joined(_, silence) => Ok((stream, silence, network)),
        Welcome::Refused(reason) => Err(Failure::Refused(reason)),
        _ => Err(Failure::Refused("the head did not welcome this process".into())),
    }
}
