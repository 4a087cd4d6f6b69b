//! One transfer's read, as the agent's thread drives it.
//!
//! Invariant: the targets are neither returned nor freed while the library may write to them. NIXL
//! cannot cancel a request, and one that has failed may have parts under way. So a read that nobody
//! awaits still runs to the end of its posted requests, and one that fails on a connection that
//! lives on keeps its targets for good.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;

use nixl_sys::XferRequest;
use stayput_gpu_objects::RegionMut;
use tokio::sync::oneshot;

use super::agent::Agent;
use super::plan::{Move, RegistrationId};
use super::producer::{Connection, Key, Producer};
use super::registry::Claimed;
use crate::{Transfer, TransportError};

/// With one request behind the other, the network is not idle between them.
const POSTED_LIMIT: usize = 2;

pub struct Read {
    pub transfer: Transfer,
    pub producer: Arc<Producer>,
    pub keys: BTreeMap<RegistrationId, Key>,
    pub is_from_gpu: bool,
    pub batches: VecDeque<Vec<Move>>,
    pub claimed: Claimed,
    pub targets: Vec<RegionMut>,
}

/// The targets, unless they are kept, and how the read ended.
pub type Reply = oneshot::Sender<(Vec<RegionMut>, Result<(), TransportError>)>;

pub struct Reading {
    posted: VecDeque<XferRequest>,
    connection: Arc<Connection>,
    read: Read,
    reply: Reply,
}

pub enum Step {
    Waits,
    Advanced,
    Ended(Result<(), TransportError>),
}

impl Reading {
    pub fn begin(agent: &Agent, read: Read, reply: Reply) -> Option<Self> {
        match read.producer.connect(agent, &read.keys) {
            Ok(connection) => Some(Self { posted: VecDeque::new(), connection, read, reply }),
            Err(cause) => {
                let _ = reply.send((read.targets, Err(cause)));
                None
            }
        }
    }

    pub fn step(&mut self, agent: &Agent) -> Step {
        self.try_step(agent).unwrap_or_else(|cause| Step::Ended(Err(cause)))
    }

    fn try_step(&mut self, agent: &Agent) -> Result<Step, TransportError> {
        let read = &mut self.read;
        if self.reply.is_closed() {
            read.batches.clear();
        }
        if let Some(oldest) = self.posted.front()
            && agent.is_done(oldest)?
        {
            self.posted.pop_front();
            read.transfer.report_progress();
            return Ok(Step::Advanced);
        }
        if self.posted.len() < POSTED_LIMIT
            && let Some(batch) = read.batches.pop_front()
        {
            let places = (read.is_from_gpu, read.claimed.is_on_gpu);
            self.posted.push_back(agent.request(read.producer.process, &batch, places)?);
            agent.post(&self.posted[self.posted.len() - 1])?;
            return Ok(Step::Advanced);
        }
        Ok(if self.posted.is_empty() { Step::Ended(Ok(())) } else { Step::Waits })
    }

    pub fn end(self, agent: &Agent, result: Result<(), TransportError>) {
        let Self { posted, connection, read, reply } = self;
        let Read { producer, claimed, mut targets, .. } = read;
        if !posted.is_empty() && !producer.has_lost(agent, &connection) {
            mem::forget((claimed, mem::take(&mut targets)));
        }
        drop(posted);
        let _ = reply.send((targets, result));
    }
}
