//! Which spans are registered, and for whom. Any thread looks them up; the agent's thread adds them.
//!
//! Invariants:
//! 1. A span stays registered while a claim on it lives, and pinned for longer than that.
//! 2. The table has a claim of its own on each span of this process's arenas, until the pool wants
//!    the memory. It has none on a view, so that is deregistered with its last transfer.
//! 3. The pools' locks are never taken under the table's.

use std::ops::Range;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use stayput_gpu_objects::{BoxError, Pinned, Region, Span, SpanId};

use super::agent::{Agent, Registration};
use super::engine::Job;
use super::plan::{self, Piece, RegistrationId};
use super::producer::{Key, Keys};
use crate::TransportError;

/// Keeps one span registered.
pub struct Claim {
    id: RegistrationId,
    key: Key,
    jobs: Sender<Job>,
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = self.jobs.send(Job::Deregister(self.id));
    }
}

/// One end of a transfer, registered.
#[derive(Default)]
pub struct Claimed {
    pub pieces: Vec<Piece>,
    pub is_on_gpu: bool,
    claims: FxHashMap<RegistrationId, Arc<Claim>>,
    _copies: Vec<Region>,
}

impl Claimed {
    pub fn push(&mut self, span: &Span, share: Range<u64>, claim: Arc<Claim>) {
        let (address, len_bytes) = (share.start, share.end - share.start);
        plan::append(&mut self.pieces, Piece { within: claim.id, address, len_bytes });
        self.is_on_gpu = span.is_on_gpu();
        self.claims.insert(claim.id, claim);
    }

    /// Keeps the regions that were claimed, if no lease does.
    pub fn keeping(self, copies: Vec<Region>) -> Self {
        Self { _copies: copies, ..self }
    }
}

/// The spans of the regions, in order, each with a region's share of it.
pub fn cover(regions: &[&Region]) -> Result<Vec<(Span, Range<u64>)>, BoxError> {
    let mut spans = Vec::with_capacity(regions.len());
    for region in regions {
        spans.extend(Span::cover(region)?);
    }
    Ok(spans)
}

#[derive(Default)]
pub struct Registry(Mutex<Table>);

#[derive(Default)]
struct Table {
    entries: FxHashMap<SpanId, Entry>,
    newest: RegistrationId,
}

struct Entry {
    id: RegistrationId,
    claim: Weak<Claim>,
    own_claim: Option<Arc<Claim>>,
    last_used: Instant,
}

impl Registry {
    /// Claims a span if it is registered. The caller must have a live region in it, so that the pool
    /// has yet to ask for it for the last time.
    pub fn find(&self, span: &Span) -> Option<Arc<Claim>> {
        let mut table = self.0.lock();
        let entry = table.entries.get_mut(&span.id())?;
        let claim = entry.claim.upgrade()?;
        entry.own_claim = (!span.is_view()).then(|| claim.clone());
        entry.last_used = Instant::now();
        Some(claim)
    }

    /// What a consumer needs in order to read `claimed`.
    pub fn keys(&self, claimed: &Claimed) -> Keys {
        let table = self.0.lock();
        Keys {
            needed: claimed.claims.iter().map(|(&id, claim)| (id, claim.key.clone())).collect(),
            live: table.entries.values().map(|entry| entry.id).collect(),
            newest: table.newest,
        }
    }

    fn give_up(&self, span: &SpanId, unused: Duration) {
        if let Some(entry) = self.0.lock().entries.get_mut(span) {
            entry.own_claim.take_if(|_| entry.last_used.elapsed() >= unused);
        }
    }
}

/// The agent's side of the registry.
pub struct Registrar {
    registry: Arc<Registry>,
    jobs: Sender<Job>,
    /// A tuple's fields drop in order (invariant 1).
    held: FxHashMap<RegistrationId, (SpanId, Registration, Pinned)>,
}

impl Registrar {
    pub fn new(registry: Arc<Registry>, jobs: Sender<Job>) -> Self {
        Self { registry, jobs, held: FxHashMap::default() }
    }

    /// The span stays registered beyond this claim only if it is then [found](Registry::find).
    pub fn register(&mut self, agent: &Agent, span: &Span) -> Result<Arc<Claim>, TransportError> {
        let known = self.registry.0.lock().entries.get(&span.id()).map(|each| each.claim.upgrade());
        if let Some(claim) = known.flatten() {
            return Ok(claim);
        }
        agent.check(span)?;
        let (registry, span_id) = (Arc::downgrade(&self.registry), span.id());
        let wanted = move |unused| {
            if let Some(registry) = registry.upgrade() {
                registry.give_up(&span_id, unused);
            }
        };
        let pinned = span.pin(Box::new(wanted)).map_err(|cause| cause.to_string())?;
        let id = RegistrationId(self.registry.0.lock().newest.0 + 1);
        let (registration, key) = agent.register(id, span)?;
        self.held.insert(id, (span.id(), registration, pinned));

        let claim = Arc::new(Claim { id, key: key.into(), jobs: self.jobs.clone() });
        let (weak, last_used) = (Arc::downgrade(&claim), Instant::now());
        let entry = Entry { id, claim: weak, own_claim: None, last_used };
        let mut table = self.registry.0.lock();
        table.newest = id;
        table.entries.insert(span.id(), entry);
        Ok(claim)
    }

    pub fn deregister(&mut self, id: RegistrationId) {
        let Some((span, ..)) = &self.held.remove(&id) else { return };
        let entries = &mut self.registry.0.lock().entries;
        if entries.get(span).is_some_and(|entry| entry.id == id) {
            entries.remove(span);
        }
    }
}
