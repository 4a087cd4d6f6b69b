//! A node's way to get jobs' binaries from the head, each once.

use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use stayput_gpu_objects::log;
use stayput_transports::link::Secret;
use tokio::time::sleep;

use super::node::RETRY_DELAY;
use super::wire::{self, Failure, Hello, Welcome, introduce};
use crate::StartError;
use crate::config::Config;
use crate::programs::{Program, Programs};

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

    /// It waits for a head that is away.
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
        let path = loop {
            match self.download(program).await {
                Ok(path) => break path,
                Err(Failure::Absent(_)) => sleep(RETRY_DELAY).await,
                Err(Failure::Refused(why)) => {
                    return Err(format!("fetching its binary: {why}").into());
                }
            }
        };
        log!(INFO, "fetched program {program} ({} bytes)", program.len_bytes());
        Ok(path)
    }

    async fn download(&self, program: &Program) -> Result<PathBuf, Failure> {
        let (mut stream, _) = wire::dial(&self.config, &self.secret).await?;
        if let Welcome::Refused(reason) = introduce(&mut stream, &Hello::Download(*program)).await?
        {
            return Err(Failure::Refused(reason));
        }
        self.programs.store(program, &mut stream).await.map_err(|cause| match cause.kind() {
            std::io::ErrorKind::TimedOut => cause.into(),
            _ if wire::is_closed(&cause) => cause.into(),
            _ => Failure::Refused(cause.to_string()),
        })
    }
}
