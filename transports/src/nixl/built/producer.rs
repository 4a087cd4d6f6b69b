//! What a consumer knows of one producer: the keys to its memory, and the connection to its agent.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::ProcessId;

use super::agent::Agent;
use super::engine::Job;
use super::plan::{Piece, RegistrationId};
use crate::{Remote, TransportError};

/// NIXL drops a peer's keys only all at once, with the connection. That is done past this many that
/// are of no more use.
const STALE_KEYS_LIMIT: usize = 256;

/// NIXL's metadata for one registration.
pub type Key = Arc<[u8]>;

/// A producer's news of its registrations.
#[derive(Serialize, Deserialize)]
pub struct Keys {
    pub needed: BTreeMap<RegistrationId, Key>,
    /// Those up to `newest` that are left. So news that is overtaken drops no key that is good.
    pub live: FxHashSet<RegistrationId>,
    pub newest: RegistrationId,
}

/// It disconnects on drop, which is after the producer's death and the end of the last read.
pub struct Producer {
    pub process: ProcessId,
    contact: Vec<u8>,
    keys: Mutex<BTreeMap<RegistrationId, Key>>,
    /// Only the agent's thread takes this lock.
    connection: Mutex<Arc<Connection>>,
    jobs: Sender<Job>,
}

/// One connection. Each read that uses it has a clone.
#[derive(Default)]
pub struct Connection(Mutex<State>);

#[derive(Default)]
struct State {
    loaded: FxHashSet<RegistrationId>,
    /// NIXL also forgets a peer when a key does not load, and then its reads may go on.
    has_refused_a_key: bool,
}

impl Producer {
    pub fn new(remote: &Remote, jobs: Sender<Job>) -> Self {
        let (process, contact) = (remote.process(), remote.contact().to_vec());
        Self { process, contact, keys: Mutex::default(), connection: Mutex::default(), jobs }
    }

    pub fn learn(&self, Keys { needed, live, newest }: Keys) {
        let mut keys = self.keys.lock();
        keys.retain(|id, _| *id > newest || live.contains(id));
        keys.extend(needed);
    }

    /// `None` if one is unknown.
    pub fn keys_of(&self, pieces: &[Piece]) -> Option<BTreeMap<RegistrationId, Key>> {
        let keys = self.keys.lock();
        pieces.iter().map(|piece| Some((piece.within, keys.get(&piece.within)?.clone()))).collect()
    }

    /// A connection that has the keys.
    pub fn connect(
        &self,
        agent: &Agent,
        keys: &BTreeMap<RegistrationId, Key>,
    ) -> Result<Arc<Connection>, TransportError> {
        let mut connection = self.connection.lock();
        let is_worn = |state: &State| {
            state.has_refused_a_key
                || state.loaded.len() > self.keys.lock().len() + STALE_KEYS_LIMIT
        };
        if Arc::strong_count(&connection) == 1 && is_worn(&connection.0.lock()) {
            agent.disconnect(self.process);
        }
        if !agent.is_connected(self.process) {
            *connection = Arc::default();
            agent.connect(&self.contact)?;
        }
        let mut state = connection.0.lock();
        for (&id, key) in keys {
            if state.loaded.insert(id) {
                agent.load_key(key).inspect_err(|_| state.has_refused_a_key = true)?;
            }
        }
        Ok(connection.clone())
    }

    /// Whether `connection` is known to have failed. If so, the next read makes a new one.
    pub fn has_lost(&self, agent: &Agent, connection: &Arc<Connection>) -> bool {
        if connection.0.lock().has_refused_a_key {
            return false;
        }
        if Arc::ptr_eq(connection, &self.connection.lock()) {
            if !agent.has_failed(self.process) {
                return false;
            }
            agent.disconnect(self.process);
        }
        true
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        let _ = self.jobs.send(Job::Disconnect(self.process));
    }
}
