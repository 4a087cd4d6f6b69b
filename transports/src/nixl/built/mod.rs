//! The transport itself, in a build with the `nixl` feature.
//!
//! A description names registrations by id. One that the producer has yet to make, or whose key the
//! consumer lacks, costs a round trip to `prepare`. So a key travels when it is first needed, and
//! nothing depends on a description having arrived.

mod agent;
mod counts;
mod devices;
mod engine;
mod exit;
mod hardware;
mod library;
mod plan;
mod producer;
mod read;
mod registry;

use std::sync::Arc;

use async_trait::async_trait;
pub use counts::NixlCounts;
use devices::UcxDevices;
use engine::{Engine, Job};
use hardware::Hardware;
use parking_lot::Mutex;
use plan::Piece;
use producer::{Keys, Producer};
use read::Read;
use registry::Claimed;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{BoxError, Device, ProcessId, Region, RegionMut, cuda};
use tokio::task::block_in_place;

use super::{NAME, NixlStatus};
use crate::error::TransportError;
use crate::transport::{decode_description, encode_description};
use crate::trust::Withheld;
use crate::{NetDevices, Remote, Setup, Transfer, TransferId, Transport};

pub fn start(setup: &Setup) -> Result<Arc<dyn Transport>, BoxError> {
    let engine = Engine::start(setup.process(), UcxDevices::of(&setup.network)?)?;
    Ok(Arc::new(Nixl { engine, offered: Mutex::default(), producers: Mutex::default() }))
}

pub fn allows_unasked(setup: &Setup) -> Result<(), Withheld> {
    let named = &setup.network.net_devices;
    if Hardware::here().rdma_ports(named).map_err(Withheld::Useless)?.is_empty() {
        let reason = "it has no RDMA port to use, and without one it is slower than stream";
        return Err(Withheld::Useless(reason.to_owned().into()));
    }
    library::load().map_err(|cause| Withheld::Useless(cause.into()))?;
    named.is_named().then_some(()).ok_or_else(|| Withheld::Untrusted("nixl over RDMA".to_owned()))
}

pub fn status(net_devices: &NetDevices) -> Result<NixlStatus, TransportError> {
    let rdma_ports = Hardware::here().rdma_ports(net_devices)?;
    let _engine = Engine::start(ProcessId::random(), UcxDevices::for_a_trial(net_devices)?)?;
    let (path, ucx_modules) = (library::load()?, library::ucx_modules());
    Ok(NixlStatus {
        library: path.display().to_string(),
        version: library::wheel_version(path),
        ucx_version: library::ucx_version(),
        ucx_modules,
        rdma_ports,
    })
}

struct Nixl {
    engine: Engine,
    /// What keeps each described transfer's sources registered.
    offered: Mutex<FxHashMap<(ProcessId, TransferId), Claimed>>,
    producers: Mutex<FxHashMap<ProcessId, Arc<Producer>>>,
}

#[derive(Serialize, Deserialize)]
enum Description {
    Unregistered,
    /// The sources from end to end, and their keys if the description was prepared.
    Registered {
        pieces: Vec<Piece>,
        is_on_gpu: bool,
        keys: Option<Keys>,
    },
}

impl Description {
    fn encode(self) -> Result<Vec<u8>, BoxError> {
        encode_description(NAME, &[self])
    }

    fn decode(bytes: &[u8]) -> Result<Self, BoxError> {
        Ok(decode_description(NAME, bytes, 1)?.remove(0))
    }
}

fn own_copies(sources: &[Region]) -> Result<Vec<Region>, BoxError> {
    let Some(bytes) = sources.iter().map(Region::as_host).collect::<Option<Vec<_>>>() else {
        return cuda::own_copies(sources);
    };
    let copy = |bytes: &[u8]| {
        let mut copy = RegionMut::allocate(Device::CPU, bytes.len())?;
        copy.write(0, bytes)?;
        Ok(copy.freeze())
    };
    bytes.into_iter().map(copy).collect()
}

impl Nixl {
    fn producer(&self, transfer: &Transfer) -> Result<Arc<Producer>, BoxError> {
        let producer = self.producers.lock().get(&transfer.remote().process()).cloned();
        Ok(producer.ok_or("the producer is gone")?)
    }

    /// Registers whatever of `regions` is not registered yet. Cancel safe.
    async fn claim(&self, transfer: &Transfer, regions: &[&Region]) -> Result<Claimed, BoxError> {
        let mut claimed = Claimed::default();
        for (span, share) in registry::cover(regions)? {
            let claim = match self.engine.registry.find(&span) {
                Some(claim) => claim,
                None => {
                    let job = |reply| Job::Register { span: span.clone(), reply };
                    let made = self.engine.ask(job).await??;
                    transfer.report_progress();
                    self.engine.registry.find(&span).unwrap_or(made)
                }
            };
            claimed.push(&span, share, claim);
        }
        Ok(claimed)
    }

    fn offer(
        &self,
        transfer: &Transfer,
        claimed: Claimed,
        keys: Option<Keys>,
    ) -> Result<Vec<u8>, BoxError> {
        let (pieces, is_on_gpu) = (claimed.pieces.clone(), claimed.is_on_gpu);
        self.offered.lock().insert((transfer.remote().process(), transfer.id()), claimed);
        Description::Registered { pieces, is_on_gpu, keys }.encode()
    }
}

#[async_trait]
impl Transport for Nixl {
    fn contact(&self) -> Vec<u8> {
        self.engine.contact.clone()
    }

    async fn probe(&self, remote: &Remote) -> Result<(), BoxError> {
        let new = || Arc::new(Producer::new(remote, self.engine.jobs.clone()));
        let producer = self.producers.lock().entry(remote.process()).or_insert_with(new).clone();
        Ok(self.engine.ask(|reply| Job::Connect { producer, reply }).await??)
    }

    fn describe(&self, transfer: &Transfer, sources: &[Region]) -> Result<Vec<u8>, BoxError> {
        let mut claimed = Claimed::default();
        for (span, share) in registry::cover(&Vec::from_iter(sources))? {
            let Some(claim) = self.engine.registry.find(&span) else {
                return Description::Unregistered.encode();
            };
            claimed.push(&span, share, claim);
        }
        self.offer(transfer, claimed, None)
    }

    fn must_prepare(&self, transfer: &Transfer, description: &[u8]) -> bool {
        match (Description::decode(description), self.producer(transfer)) {
            (Ok(Description::Unregistered), _) => true,
            (Ok(Description::Registered { pieces, .. }), Ok(producer)) => {
                producer.keys_of(&pieces).is_none()
            }
            _ => false,
        }
    }

    async fn prepare(&self, transfer: &Transfer, sources: &[Region]) -> Result<Vec<u8>, BoxError> {
        let claimed = match self.claim(transfer, &Vec::from_iter(sources)).await {
            // A network card or a GPU's driver may refuse a view, since its mapping is read-only.
            Err(_) if sources.iter().any(|source| source.borrowed().is_some()) => {
                let copies = block_in_place(|| own_copies(sources))?;
                self.claim(transfer, &Vec::from_iter(&copies)).await?.keeping(copies)
            }
            claimed => claimed?,
        };
        let keys = self.engine.registry.keys(&claimed);
        self.offer(transfer, claimed, Some(keys))
    }

    async fn receive(
        &self,
        transfer: &Transfer,
        description: &[u8],
        targets: &mut [RegionMut],
    ) -> Result<(), BoxError> {
        let Description::Registered { pieces, is_on_gpu, keys } = Description::decode(description)?
        else {
            return Err("the producer has not registered the sources".into());
        };
        let producer = self.producer(transfer)?;
        if let Some(keys) = keys {
            producer.learn(keys);
        }
        let keys = producer.keys_of(&pieces).ok_or("the producer has not sent a key")?;
        let regions: Vec<_> = targets.iter().map(RegionMut::as_region).collect();
        let claimed = self.claim(transfer, &regions).await?;
        let batches = plan::batches(&pieces, &claimed.pieces)?;

        let read = Read {
            transfer: transfer.clone(),
            producer,
            keys,
            is_from_gpu: is_on_gpu,
            batches,
            claimed,
            targets: targets.iter_mut().map(RegionMut::take).collect(),
        };
        let (returned, result) = self.engine.ask(|reply| Job::Read { read, reply }).await?;
        for (target, returned) in targets.iter_mut().zip(returned) {
            *target = returned;
        }
        Ok(result?)
    }

    fn release(&self, transfer: &Transfer) {
        self.offered.lock().remove(&(transfer.remote().process(), transfer.id()));
    }

    fn forget(&self, process: ProcessId) {
        self.producers.lock().remove(&process);
    }
}
