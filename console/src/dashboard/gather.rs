//! The thread that asks the cluster. It joins as a command does, and only while someone is looking.

use std::io;
use std::pin::pin;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow, bail};
use futures::executor::block_on;
use futures::future::{Either, select};
use futures_timer::Delay;
use hyper::body::Bytes;
use serde_json::json;
use stayput_actor_core::console::{Console, Wanted};
use stayput_gpu_objects::ProcessId;
use stayput_scheduler::config::Config;
use stayput_scheduler::{Channel, plain};
use tokio::sync::oneshot;

use super::history::History;
use super::metrics;
use super::state::State;
use crate::commands::explain;
use crate::survey::Survey;

/// How long a sample is served again.
const FRESH: Duration = Duration::from_millis(500);
const RECENT: Duration = Duration::from_secs(5);
/// How long a process may take to answer. Answers and first handshakes queue up, so each process
/// adds a share.
const PROCESS_TIMEOUT: Duration = Duration::from_secs(1);
const PROCESS_SHARE: Duration = Duration::from_millis(4);
const LONGEST_PROCESS_TIMEOUT: Duration = Duration::from_secs(3);
const HEAD_TIMEOUT: Duration = Duration::from_secs(5);
/// It leaves the cluster after this long without a request. Its links outlast a scrape interval.
const IDLE: Duration = Duration::from_secs(600);
const QUEUE_LIMIT: usize = 256;
const ACTORS_PER_PROCESS: usize = 100;
const LOG_LINES: usize = 200;

pub enum Subject {
    State,
    Metrics,
    /// Of the process with this id.
    Log(String),
}

/// A body, or nothing if there is no such subject.
type Answer = Result<Option<Bytes>>;
type Question = (Subject, oneshot::Sender<Answer>);

/// The thread ends when this is dropped.
pub struct Gatherer(SyncSender<Question>);

impl Gatherer {
    pub fn start(config: Config) -> io::Result<Self> {
        let (ask, asked) = mpsc::sync_channel(QUEUE_LIMIT);
        let source = Source { config, console: None, history: History::default(), sample: None };
        let thread = std::thread::Builder::new().name("stayput-gather".into());
        thread.spawn(move || source.run(&asked))?;
        Ok(Self(ask))
    }

    /// It is cancel safe.
    pub async fn get(&self, subject: Subject) -> Answer {
        let (tell, told) = oneshot::channel();
        self.0.try_send((subject, tell)).map_err(|_| anyhow!("too many requests wait"))?;
        told.await?
    }
}

struct Source {
    config: Config,
    console: Option<Console>,
    history: History,
    sample: Option<Sample>,
}

struct Sample {
    finished: Instant,
    state: Bytes,
    metrics: Bytes,
    processes: Vec<ProcessId>,
}

impl Source {
    fn run(mut self, asked: &Receiver<Question>) {
        loop {
            match asked.recv_timeout(IDLE) {
                Ok((_, tell)) if tell.is_closed() => {}
                Ok((subject, tell)) => {
                    let answer = self.answer(subject);
                    let has_failed = answer.is_err();
                    let _ = tell.send(answer.map_err(explain));
                    if has_failed {
                        self.console = None;
                    }
                }
                Err(RecvTimeoutError::Timeout) => (self.console, self.sample) = (None, None),
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn answer(&mut self, subject: Subject) -> Answer {
        let console = match &self.console {
            Some(console) => console,
            None => self.console.insert(Console::connect(&self.config).map_err(Error::msg)?),
        };
        // A rate is that since the sample before, which must be a recent one.
        let is_stale = self.sample.as_ref().is_none_or(|it| it.finished.elapsed() > RECENT);
        if is_stale && matches!(subject, Subject::State) {
            Sample::take(console, &mut self.history)?;
            std::thread::sleep(FRESH);
        }
        self.sample.take_if(|sample| sample.finished.elapsed() > FRESH);
        let sample = match &self.sample {
            Some(sample) => sample,
            None => self.sample.insert(Sample::take(console, &mut self.history)?),
        };
        match subject {
            Subject::State => Ok(Some(sample.state.clone())),
            Subject::Metrics => Ok(Some(sample.metrics.clone())),
            Subject::Log(id) => {
                let process = sample.processes.iter().find(|process| process.to_string() == id);
                process.map(|&process| log(console, process)).transpose()
            }
        }
    }
}

impl Sample {
    fn take(console: &Console, history: &mut History) -> Result<Self> {
        let (snapshot, now) = (from_head(console.snapshot())?, Instant::now());
        let wanted = Wanted { actors: ACTORS_PER_PROCESS, ..Wanted::default() };
        let shares = PROCESS_SHARE * snapshot.processes.len() as u32;
        let timeout = LONGEST_PROCESS_TIMEOUT.min(PROCESS_TIMEOUT + shares);
        let survey = block_on(Survey::take(console, snapshot, wanted, timeout, |_| true));
        let transfers = history.advance(&survey, now);
        let state = State::new(&survey, history, &transfers);
        Ok(Self {
            metrics: metrics::render(&state).into(),
            state: serde_json::to_vec(&state)?.into(),
            processes: survey.snapshot.processes.iter().map(|process| process.id).collect(),
            finished: Instant::now(),
        })
    }
}

fn log(console: &Console, process: ProcessId) -> Result<Bytes> {
    let log = from_head(console.log(process, 0))?;
    let line = |((channel, text), number): (&(Channel, String), u64)| {
        let channel = if *channel == Channel::Stdout { "stdout" } else { "stderr" };
        json!({ "number": number, "channel": channel, "text": plain(text) })
    };
    let latest = &log.lines[log.lines.len().saturating_sub(LOG_LINES)..];
    Ok(serde_json::to_vec(
        &latest.iter().zip(log.next - latest.len() as u64..).map(line).collect::<Vec<_>>(),
    )?
    .into())
}

fn from_head<T>(answer: impl Future<Output = stayput_actor_core::Result<T>>) -> Result<T> {
    match block_on(select(pin!(answer), Delay::new(HEAD_TIMEOUT))) {
        Either::Left((answer, _)) => Ok(answer?),
        Either::Right(_) => bail!("the head has not answered in {HEAD_TIMEOUT:?}"),
    }
}
