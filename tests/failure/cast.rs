//! The actor that plays every part, and a record that outlives its processes.

use std::fmt::Debug;
use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use stayput::chaos::Process;
use stayput::prelude::*;
use stayput::{ActorHandle, DeathCause, Error, Result};
use stayput_conformance::Sample;
use tempfile::TempDir;

use crate::support::{Gate, eventually, promptly};

/// Short, yet far longer than a loaded machine keeps a process waiting.
pub const DETECTION: Duration = Duration::from_secs(1);
/// Longer than any test, so that only detection can end a wait.
pub const FOR_GOOD: Duration = Duration::from_secs(3600);

pub fn detect_quickly() {
    stayput::chaos::set_detection(DETECTION).unwrap();
}

pub fn sample(seed: u64) -> Tensor {
    Sample::bytes(100_000, seed).tensor()
}

/// Lines that any process can add to.
pub struct Record(TempDir);

impl Record {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self) -> PathBuf {
        self.0.path().join("record")
    }

    pub fn write(path: &Path, line: impl std::fmt::Display) {
        if let Ok(mut file) = OpenOptions::new().create(true).append(true).open(path) {
            file.write_all(format!("{line}\n").as_bytes()).unwrap();
        }
    }

    pub fn lines(&self) -> Vec<String> {
        fs::read_to_string(self.path()).unwrap_or_default().lines().map(str::to_owned).collect()
    }

    pub async fn until(&self, count: usize) -> Vec<String> {
        eventually("the record has its lines", async || self.lines().len() >= count).await;
        self.lines()
    }

    pub async fn worker(&self) -> WorkerHandle {
        Worker::spawn(self.path()).await.unwrap()
    }

    pub async fn restartable(&self) -> WorkerHandle {
        let spawn = Worker::spawn(self.path()).max_restarts(u32::MAX);
        spawn.restart_backoff(Duration::ZERO).await.unwrap()
    }
}

pub struct Worker {
    record: PathBuf,
    kept: Vec<Tensor>,
    held: Vec<ObjectRef<Tensor>>,
}

impl Worker {
    fn note(&self, what: &str) -> u32 {
        Record::write(&self.record, format!("{what}@{}", stayput::incarnation()));
        stayput::incarnation()
    }
}

#[stayput::actor]
impl Worker {
    pub fn new(record: PathBuf) -> Self {
        Self { record, kept: Vec::new(), held: Vec::new() }
    }

    pub fn incarnation(&self) -> u32 {
        stayput::incarnation()
    }

    pub fn once(&self, what: String) -> u32 {
        self.note(&what)
    }

    #[stayput(retries = 2)]
    pub fn again(&self, what: String) -> u32 {
        self.note(&what)
    }

    #[stayput(retries = 2)]
    pub fn again_after(&self, _input: bool) -> u32 {
        stayput::incarnation()
    }

    pub fn wait_at(&self, gate: PathBuf) {
        Gate::pass(&gate);
    }

    /// Only the first incarnation waits.
    #[stayput(retries = 2)]
    pub fn again_at(&self, gate: PathBuf) -> u32 {
        if self.note("gate") == 0 {
            Gate::pass(&gate);
        }
        stayput::incarnation()
    }

    #[stayput(retries = 2)]
    pub fn abort(&self) {
        self.note("abort");
        std::process::exit(7);
    }

    pub fn make(&self, seed: u64) -> Tensor {
        sample(seed)
    }

    #[stayput(rebuild)]
    pub fn derive(&self, seed: u64) -> Tensor {
        self.note("derive");
        sample(seed)
    }

    pub fn is_sample(&self, tensor: Tensor, seed: u64) -> bool {
        tensor == sample(seed)
    }

    pub fn keep(&mut self, tensor: Tensor) {
        self.kept.push(tensor);
    }

    pub fn keeps_sample(&self, seed: u64) -> bool {
        self.kept == [sample(seed)]
    }

    pub fn keeps_only(&self, seed: u64) -> bool {
        self.kept.iter().all(|tensor| *tensor == sample(seed))
    }

    /// Overwrites whatever memory has been freed.
    pub fn scribble(&self) {
        drop((0..16).map(|seed| sample(!seed)).collect::<Vec<_>>());
    }

    pub fn hold(&mut self, object: ObjectRef<Tensor>) {
        self.held.push(object);
    }

    /// Whether the first held object is this sample.
    pub async fn read(&self, seed: u64) -> Result<bool, String> {
        Ok((&self.held[0]).await.map_err(|error| format!("{error:?}"))? == sample(seed))
    }

    pub fn let_go(&mut self) {
        (self.kept, self.held) = Default::default();
    }

    /// The other's answer, or the error as it was.
    pub async fn call(&self, other: WorkerHandle, what: String) -> (Option<u32>, Option<Error>) {
        let answer = other.once(what).await;
        (answer.clone().ok(), answer.err())
    }

    /// Calls the other for ever, and waits for no answer.
    pub fn chatter(&self, other: WorkerHandle) {
        tokio::spawn(async move {
            loop {
                drop(other.incarnation());
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        });
    }

    pub fn order(&self, other: WorkerHandle, seed: u64) -> ObjectRef<Tensor> {
        other.derive(seed)
    }
}

pub async fn crash(actor: &impl ActorHandle) {
    promptly(Process::of(actor).crash()).await.unwrap();
}

/// Keeps a worker's later calls from starting until the gate is opened.
pub async fn block(worker: &WorkerHandle) -> Gate {
    let gate = Gate::new();
    drop(worker.wait_at(gate.path()));
    gate.until_reached().await;
    gate
}

#[track_caller]
pub fn cause<T: Debug>(result: Result<T>) -> DeathCause {
    match result {
        Err(Error::Died { cause, .. }) => cause,
        other => panic!("expected a death, got {other:?}"),
    }
}
