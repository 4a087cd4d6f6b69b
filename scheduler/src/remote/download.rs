//! A node's way to get jobs' binaries from the head, each once.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use stayput_gpu_objects::log;
use stayput_transports::link::Secret;
use tokio::time::sleep;

use super::node::RETRY_DELAY;
use super::wire::{self, Failure, Hello, Stream, Welcome, introduce};
use crate::StartError;
use crate::config::Config;
use crate::programs::{Program, Programs};

/// How often a binary may stall or be cut off on its way.
const TRIES: u32 = 3;

pub(crate) struct Downloader {
    pub(super) config: Config,
    pub(super) secret: Secret,
    programs: Programs,
    turns: Mutex<FxHashMap<Program, Arc<tokio::sync::Mutex<()>>>>,
}

impl Downloader {
    pub(super) fn new(config: Config, secret: Secret, programs: Programs) -> Self {
        Self { config, secret, programs, turns: Mutex::default() }
    }

    /// It waits for a head that is away, for as long as its node does.
    pub async fn fetch(&self, program: &Program) -> Result<PathBuf, StartError> {
        let turn = {
            let mut turns = self.turns.lock();
            turns.retain(|_, turn| Arc::strong_count(turn) > 1);
            turns.entry(*program).or_default().clone()
        };
        let _turn = turn.lock().await;
        if let Some(path) = self.programs.find(program).await {
            return Ok(path);
        }
        let (mut tries_left, mut said) = (TRIES, String::new());
        let path = loop {
            let why = match self.ask_for(program).await {
                Ok(mut stream) => {
                    let stall_timeout = self.config.process.stall_timeout;
                    match self.programs.store(program, &mut stream, stall_timeout).await {
                        Ok(path) => break path,
                        Err(cause) if tries_left > 1 && is_passing(&cause) => {
                            tries_left -= 1;
                            cause.to_string()
                        }
                        Err(cause) => return Err(format!("fetching its binary: {cause}").into()),
                    }
                }
                Err(Failure::Absent(why)) => why,
                Err(Failure::Refused(why)) => {
                    return Err(format!("fetching its binary: {why}").into());
                }
            };
            if why != said {
                log!(WARN, "fetching program {program}, and trying again: {why}");
                said = why;
            }
            sleep(RETRY_DELAY).await;
        };
        log!(INFO, "fetched program {program} ({} bytes)", program.len_bytes());
        Ok(path)
    }

    async fn ask_for(&self, program: &Program) -> Result<Stream, Failure> {
        let (mut stream, _) = wire::dial(&self.config, &self.secret).await?;
        match introduce(&mut stream, &Hello::Download(*program)).await? {
            Welcome::Refused(reason) => Err(Failure::Refused(reason)),
            _ => Ok(stream),
        }
    }
}

fn is_passing(cause: &io::Error) -> bool {
    cause.kind() == io::ErrorKind::TimedOut || wire::is_closed(cause)
}
