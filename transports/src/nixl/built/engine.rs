//! The thread that owns the agent. It sleeps unless it has a job, or a read is under way.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{mem, thread};

use stayput_gpu_objects::{ProcessId, Span};
use tokio::sync::oneshot;

use super::agent::Agent;
use super::devices::UcxDevices;
use super::exit;
use super::plan::RegistrationId;
use super::producer::Producer;
use super::read::{Read, Reading, Reply, Step};
use super::registry::{Claim, Registrar, Registry};
use crate::TransportError;

const STOPPED: &str = "the NIXL agent has stopped";
/// NIXL has no way to wait for a request. It is polled without a pause for this long.
const SPIN: Duration = Duration::from_micros(200);
/// After that each pause is this share of the time waited, which bounds the delay that it adds.
const PAUSES_PER_WAIT: u32 = 32;
const PAUSE_LIMIT: Duration = Duration::from_millis(100);

pub enum Job {
    Register { span: Span, reply: oneshot::Sender<Result<Arc<Claim>, TransportError>> },
    Deregister(RegistrationId),
    Connect { producer: Arc<Producer>, reply: oneshot::Sender<Result<(), TransportError>> },
    Disconnect(ProcessId),
    Read { read: Read, reply: Reply },
    Stop,
}

/// The handle to the thread, which stops when this is dropped.
pub struct Engine {
    pub jobs: Sender<Job>,
    pub registry: Arc<Registry>,
    pub contact: Vec<u8>,
}

impl Engine {
    /// Blocks until the agent has started.
    pub fn start(process: ProcessId, devices: UcxDevices) -> Result<Self, TransportError> {
        let ((jobs, queue), (report, reported)) = (mpsc::channel(), mpsc::channel());
        let registry = Arc::<Registry>::default();
        let (registrar, stopper) = (Registrar::new(registry.clone(), jobs.clone()), jobs.clone());
        let run = move || {
            exit::note_start(process);
            let started = Agent::start(process, &devices).and_then(|a| Ok((a.contact()?, a)));
            let has_stopped = match started {
                Ok((contact, agent)) => {
                    exit::note_ready(process, stopper);
                    let _ = report.send(Ok(contact));
                    Worker { readings: Vec::new(), registrar, agent }.run(queue)
                }
                Err(cause) => {
                    let _ = report.send(Err(cause));
                    true
                }
            };
            exit::note_end(process, has_stopped);
        };
        let thread = thread::Builder::new().name("stayput-nixl".into()).spawn(run);
        thread.map_err(|cause| format!("cannot start a thread: {cause}"))?;
        Ok(Self { contact: reported.recv().map_err(|_| STOPPED)??, jobs, registry })
    }

    /// Runs a job. If this is dropped the job may still run, and its result is dropped.
    pub async fn ask<T>(
        &self,
        job: impl FnOnce(oneshot::Sender<T>) -> Job,
    ) -> Result<T, TransportError> {
        let (reply, replied) = oneshot::channel();
        self.jobs.send(job(reply)).map_err(|_| STOPPED)?;
        Ok(replied.await.map_err(|_| STOPPED)?)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let _ = self.jobs.send(Job::Stop);
    }
}

struct Worker {
    readings: Vec<Reading>,
    registrar: Registrar,
    agent: Agent,
}

impl Worker {
    /// False if the agent had to be left running.
    fn run(self, queue: Receiver<Job>) -> bool {
        // Not even a panic may free the targets of a read that is under way.
        let mut this = mem::ManuallyDrop::new(self);
        let mut last_advance = Instant::now();
        loop {
            let waited = last_advance.elapsed();
            let job = if this.readings.is_empty() {
                queue.recv().ok()
            } else if waited < SPIN {
                queue.try_recv().ok()
            } else {
                queue.recv_timeout((waited / PAUSES_PER_WAIT).min(PAUSE_LIMIT)).ok()
            };
            if job.is_some_and(|job| !this.handle(job)) {
                break;
            }
            if this.step() {
                last_advance = Instant::now();
            } else if !this.readings.is_empty() {
                thread::yield_now();
            }
        }
        let can_stop = this.readings.is_empty();
        if can_stop {
            drop(mem::ManuallyDrop::into_inner(this));
        }
        can_stop
    }

    /// False when it is time to stop.
    fn handle(&mut self, job: Job) -> bool {
        let agent = &self.agent;
        match job {
            Job::Register { span, reply } => {
                drop(reply.send(self.registrar.register(agent, &span)))
            }
            Job::Deregister(id) => self.registrar.deregister(id),
            Job::Connect { producer, reply } => {
                drop(reply.send(producer.connect(agent, &Default::default()).map(drop)))
            }
            Job::Disconnect(producer) => agent.disconnect(producer),
            Job::Read { read, reply } => self.readings.extend(Reading::begin(agent, read, reply)),
            Job::Stop => return false,
        }
        true
    }

    /// Gives each read one step. True if any got further.
    fn step(&mut self) -> bool {
        let (mut index, mut has_advanced) = (0, false);
        while let Some(reading) = self.readings.get_mut(index) {
            let step = reading.step(&self.agent);
            has_advanced |= !matches!(step, Step::Waits);
            match step {
                Step::Ended(result) => self.readings.remove(index).end(&self.agent, result),
                Step::Waits | Step::Advanced => index += 1,
            }
        }
        has_advanced
    }
}
