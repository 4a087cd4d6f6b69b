//! What the transport set knows of each peer: which transports reach it, and which to use.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{Device, ProcessId};
use tokio::sync::OnceCell;

use super::path::caught;
use super::{Entry, Path, TransportSet};
use crate::{Candidate, Pick, Remote, TransportError, TransportSpec, Trial, pick};

/// How long a failed probe stands, and how long a transport that failed a transfer is avoided for
/// that peer and kind of device. The cause may have passed by then.
const SUSPICION: Duration = Duration::from_secs(60);

/// The transport last picked for one producer and one kind of device, and why.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PathChoice {
    /// The producer's name.
    pub producer: String,
    /// The kind of device that the tensors were on.
    pub device_kind: String,
    /// The transport's name.
    pub transport: String,
    /// Why it was picked, with what was wrong with any better one.
    pub reason: String,
}

/// When a probe ended, and what came of it.
type Probe = OnceCell<(Instant, Result<Arc<Remote>, TransportError>)>;

/// A transport's position, and whether it passed its guard by being asked for. What works for a
/// fetch that names it does not thereby become the automatic choice.
type ProbeKey = (usize, bool);

/// What is known about one peer. Transports are named by their position.
#[derive(Default)]
pub(super) struct Known {
    /// The peer as a producer.
    probes: FxHashMap<ProbeKey, Arc<Probe>>,
    /// The peer as a consumer.
    consumers: FxHashMap<usize, Arc<Remote>>,
    failures: FxHashMap<(usize, String), (Instant, String)>,
    choices: BTreeMap<String, (usize, String)>,
}

impl TransportSet {
    fn probe_key(&self, index: usize, is_asked: bool) -> ProbeKey {
        (index, is_asked && self.entries[index].spec.guard.is_some())
    }

    /// The best path from `producer` for tensors on a `kind` of device, or else the name of the
    /// transport to [probe](Self::probe) first. With `for_many`, other members of a group want the
    /// same object. `failed` lists what this fetch has tried in vain.
    pub fn choose(
        &self,
        producer: ProcessId,
        kind: &str,
        forced: Option<&str>,
        for_many: bool,
        failed: &[(&str, String)],
    ) -> Result<Result<Path, &'static str>, TransportError> {
        let target = Device::arrival(kind).kind();
        let mut peers = self.peers.lock();
        let known = peers.get_mut(&producer).ok_or("the producer is gone")?;
        let has_lapsed =
            |(at, result): &(Instant, Result<_, _>)| result.is_err() && at.elapsed() >= SUSPICION;
        known.probes.retain(|_, probe| !probe.get().is_some_and(has_lapsed));
        let probed =
            |index| Some(&known.probes.get(&self.probe_key(index, forced.is_some()))?.get()?.1);
        let trial = |index: usize, spec: &TransportSpec| {
            if !(spec.carries)(kind, target) {
                return Trial::Unsuited { from: kind, to: target };
            }
            if let Some((_, reason)) = failed.iter().find(|(name, _)| *name == spec.name) {
                return Trial::Fails(reason.clone());
            }
            if let Err(reason) = (spec.reaches)(&self.setup, producer) {
                return Trial::Fails(reason.into());
            }
            let mut failures = known.failures.iter();
            let lately = failures
                .find(|((i, k), (at, _))| *i == index && k == kind && at.elapsed() < SUSPICION);
            match (probed(index), lately) {
                (None, _) => Trial::Untried,
                (Some(Err(reason)), _) => Trial::Fails(reason.clone().into()),
                (Some(Ok(_)), Some((_, (_, reason)))) => Trial::Suspect(reason.clone()),
                (Some(Ok(_)), None) => Trial::Works,
            }
        };
        let candidate = |(index, Entry { spec, .. }): (usize, &Entry)| Candidate {
            name: spec.name,
            rank: spec.rank_for_many.filter(|_| for_many).unwrap_or(spec.rank),
            trial: trial(index, spec),
        };
        match pick(&self.entries.iter().enumerate().map(candidate).collect::<Vec<_>>(), forced) {
            Pick::Nothing(reason) => Err(reason.into()),
            Pick::Probe(index) => Ok(Err(self.entries[index].spec.name)),
            Pick::Use(index, reason) => {
                let remote = probed(index).cloned().expect("only a probed transport is picked")?;
                known.choices.insert(kind.to_owned(), (index, reason));
                self.path(index, remote).map(Ok)
            }
        }
    }

    /// The kinds of device that tensors from `producer` have been on.
    pub fn kinds_seen(&self, producer: ProcessId) -> Vec<String> {
        self.peers
            .lock()
            .get(&producer)
            .map_or_else(Vec::new, |known| known.choices.keys().cloned().collect())
    }

    /// Probes a transport, unless that has been done. With `is_asked`, the user has named it.
    /// `exchange` takes this end's contact to the producer and returns its. The result is what the
    /// user should hear. This must run on the transfer [threads](Self::threads).
    pub async fn probe<F>(
        &self,
        producer: ProcessId,
        name: &str,
        is_asked: bool,
        exchange: impl FnOnce(Vec<u8>) -> F,
    ) -> Option<String>
    where
        F: Future<Output = Result<Vec<u8>, TransportError>>,
    {
        let index = self.position(name).ok()?;
        let key = self.probe_key(index, is_asked);
        let cell = self.peers.lock().get_mut(&producer)?.probes.entry(key).or_default().clone();
        let mut advice = None;
        let probe = async {
            if !is_asked && let Err(withheld) = self.allows_unasked(index).await {
                advice = withheld.advice();
                return Err(withheld.reason().into());
            }
            let instance = self.start(index).await.map_err(|cause| format!("here: {cause}"))?;
            let contact = exchange(instance.contact()?)
                .await
                .map_err(|cause| format!("at the producer: {cause}"))?;
            let remote = Remote::new(producer, contact);
            let probed = tokio::time::timeout(
                self.setup.stall_timeout,
                caught(instance.transport.probe(&remote)),
            );
            probed.await.map_err(|_| "its probe timed out".to_owned())??;
            Ok(remote)
        };
        let dated = || async {
            let result = probe.await;
            (Instant::now(), result)
        };
        cell.get_or_init(dated).await;
        advice
    }

    /// The producer's half of a probe: records the consumer's contact and returns this end's. This
    /// must run on the transfer [threads](Self::threads).
    pub async fn answer_probe(
        &self,
        consumer: ProcessId,
        name: &str,
        is_asked: bool,
        contact: Vec<u8>,
    ) -> Result<Vec<u8>, TransportError> {
        let index = self.position(name)?;
        if !is_asked {
            self.allows_unasked(index).await.map_err(|withheld| withheld.reason())?;
        }
        let instance = self.start(index).await?;
        if let Some(known) = self.peers.lock().get_mut(&consumer) {
            known.consumers.insert(index, Remote::new(consumer, contact));
        }
        instance.contact()
    }

    /// The producer's end of a path that `consumer` has probed.
    pub fn path_to(&self, consumer: ProcessId, name: &str) -> Result<Path, TransportError> {
        let index = self.position(name)?;
        let remote =
            self.peers.lock().get(&consumer).and_then(|known| known.consumers.get(&index).cloned());
        self.path(index, remote.ok_or("the transport has not been probed")?)
    }

    fn path(&self, index: usize, remote: Arc<Remote>) -> Result<Path, TransportError> {
        let Entry { spec, instance } = &self.entries[index];
        let instance = instance.get().expect("a probe starts the transport").clone()?;
        Ok(Path { spec: *spec, instance, remote, stall_timeout: self.setup.stall_timeout })
    }

    /// Makes a transport the last resort for a while. True if it was in good standing.
    pub fn suspect(&self, path: &Path, kind: &str, reason: String) -> bool {
        let Ok(index) = self.position(path.name()) else { return false };
        let mut peers = self.peers.lock();
        let Some(known) = peers.get_mut(&path.remote.process) else { return false };
        let earlier = known.failures.insert((index, kind.to_owned()), (Instant::now(), reason));
        earlier.is_none_or(|(at, _)| at.elapsed() >= SUSPICION)
    }

    /// Forgets what failed with a peer that could not be reached meanwhile.
    pub fn forgive(&self, process: ProcessId) {
        if let Some(known) = self.peers.lock().get_mut(&process) {
            known.failures.clear();
            known.probes.retain(|_, probe| !probe.get().is_some_and(|(_, result)| result.is_err()));
        }
    }

    /// The latest choices for one producer, which is called `name`.
    pub fn choices(&self, producer: ProcessId, name: &str) -> Vec<PathChoice> {
        let choice = |(kind, (index, reason)): (&String, &(usize, String))| PathChoice {
            producer: name.to_owned(),
            device_kind: kind.clone(),
            transport: self.entries[*index].spec.name.to_owned(),
            reason: reason.clone(),
        };
        self.peers
            .lock()
            .get(&producer)
            .map_or_else(Vec::new, |known| known.choices.iter().map(choice).collect())
    }
}
