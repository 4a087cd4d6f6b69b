//! One transport towards one peer, with its panics and stalls turned into errors.

use std::future::Future;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::FutureExt;
use stayput_gpu_objects::{BoxError, Hold, ProcessId, Region, RegionMut};

use crate::transport::Mapper;
use crate::{Remote, Transfer, TransferId, Transport, TransportError, TransportSpec};

const DESCRIPTION_LIMIT_BYTES: usize = 64 << 20;
const PANICKED: &str = "the transport panicked";

/// A transport that has been started.
#[derive(Clone)]
pub struct Instance {
    /// The transport.
    pub transport: Arc<dyn Transport>,
    /// The same, if it can map.
    pub mapper: Option<Arc<dyn Mapper>>,
}

impl Instance {
    pub(super) fn contact(&self) -> Result<Vec<u8>, TransportError> {
        metadata(|| Ok(self.transport.contact()))
    }

    pub(super) fn forget(&self, process: ProcessId) {
        let _ = catch_unwind(AssertUnwindSafe(|| self.transport.forget(process)));
    }
}

/// Runs a method whose result must fit in a message.
fn metadata(make: impl FnOnce() -> Result<Vec<u8>, BoxError>) -> Result<Vec<u8>, TransportError> {
    match catch_unwind(AssertUnwindSafe(make)).map_err(|_| PANICKED)? {
        Ok(bytes) if bytes.len() > DESCRIPTION_LIMIT_BYTES => {
            Err(format!("its metadata is over the limit of {DESCRIPTION_LIMIT_BYTES} bytes").into())
        }
        made => made.map_err(TransportError::from),
    }
}

pub(super) async fn caught<T>(
    work: impl Future<Output = Result<T, BoxError>>,
) -> Result<T, TransportError> {
    Ok(AssertUnwindSafe(work).catch_unwind().await.map_err(|_| PANICKED)??)
}

/// A started and probed transport, and the peer at its other end.
#[derive(Clone)]
pub struct Path {
    pub(super) spec: TransportSpec,
    pub(super) instance: Instance,
    pub(super) remote: Arc<Remote>,
    pub(super) stall_timeout: Duration,
}

impl Path {
    /// The transport's name.
    pub fn name(&self) -> &'static str {
        self.spec.name
    }

    /// Whether the producer must [`send`](Self::send).
    pub fn is_two_sided(&self) -> bool {
        self.spec.two_sided
    }

    /// Whether what was received counts only once the producer is known to have outlived the read.
    pub fn needs_live_producer(&self) -> bool {
        self.spec.remote_memory
    }

    /// Whether the consumer can [`map`](Self::map).
    pub fn can_map(&self) -> bool {
        self.instance.mapper.is_some()
    }

    fn transfer(&self, id: TransferId) -> Transfer {
        Transfer { id, remote: self.remote.clone() }
    }

    /// See [`Transport::describe`].
    pub fn describe(&self, id: TransferId, sources: &[Region]) -> Result<Vec<u8>, TransportError> {
        metadata(|| self.instance.transport.describe(&self.transfer(id), sources))
    }

    /// Whether the consumer must have the producer [`prepare`](Self::prepare) another description.
    pub fn must_prepare(&self, id: TransferId, description: &[u8]) -> bool {
        let ask = || self.instance.transport.must_prepare(&self.transfer(id), description);
        catch_unwind(AssertUnwindSafe(ask)).unwrap_or(false)
    }

    /// Describes the sources again, after any slow work. This must run on the transfer threads.
    pub async fn prepare(
        &self,
        id: TransferId,
        sources: &[Region],
    ) -> Result<Vec<u8>, TransportError> {
        let transfer = self.transfer(id);
        let prepared = self.unless_stalled(self.instance.transport.prepare(&transfer, sources));
        let description = prepared.await?;
        metadata(|| Ok(description))
    }

    /// See [`Transport::send`].
    pub async fn send(&self, id: TransferId, sources: &[Region]) -> Result<(), TransportError> {
        caught(self.instance.transport.send(&self.transfer(id), sources)).await
    }

    /// See [`Transport::release`].
    pub fn release(&self, id: TransferId) {
        let _ =
            catch_unwind(AssertUnwindSafe(|| self.instance.transport.release(&self.transfer(id))));
    }

    /// See [`Transport::receive`]. Once this ends or is dropped, nothing writes to the targets.
    pub async fn receive(
        &self,
        id: TransferId,
        description: &[u8],
        targets: &mut [RegionMut],
    ) -> Result<(), TransportError> {
        self.unless_stalled(self.instance.transport.receive(
            &self.transfer(id),
            description,
            targets,
        ))
        .await
    }

    /// Views the described sources, given each one's size and the hold that keeps it unchanged.
    pub async fn map(
        &self,
        id: TransferId,
        description: &[u8],
        sources: Vec<(usize, Hold)>,
    ) -> Result<Vec<Region>, TransportError> {
        let mapper = self.instance.mapper.as_ref().ok_or("the transport cannot map")?;
        self.unless_stalled(mapper.map(&self.transfer(id), description, sources)).await
    }

    async fn unless_stalled<T>(
        &self,
        work: impl Future<Output = Result<T, BoxError>>,
    ) -> Result<T, TransportError> {
        let stalled = async {
            loop {
                let before = self.remote.progress.load(Ordering::Relaxed);
                tokio::time::sleep(self.stall_timeout).await;
                if self.remote.progress.load(Ordering::Relaxed) == before {
                    return Err(format!("no byte arrived for {:?}", self.stall_timeout).into());
                }
            }
        };
        tokio::select! {
            biased;
            result = caught(work) => result,
            result = stalled => result,
        }
    }
}
