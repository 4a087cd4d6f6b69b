//! The `nixl` transport: the consumer reads the producer's memory through NIXL and UCX.
//!
//! One thread owns the agent and makes every call into the library, since a call can block for a
//! whole copy. Other threads hand it jobs, and share only tables with it.

#[cfg(feature = "nixl")]
mod built;

#[cfg(feature = "nixl")]
pub use built::NixlCounts;
#[cfg(feature = "nixl")]
use built::{allows_unasked, start, status};
#[cfg(not(feature = "nixl"))]
use not_built::{allows_unasked, start, status};
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{Device, cuda};

use crate::error::TransportError;
use crate::trust::Guard;
use crate::{NetDevices, TransportSpec};

const NAME: &str = "nixl";

pub(crate) const SPEC: TransportSpec = TransportSpec {
    guard: Some(Guard {
        allows_unasked,
        check: |setup| status(&setup.network.net_devices).map(drop),
    }),
    ..TransportSpec::one_sided(NAME, start)
        .rank(70)
        .carries(|source, target| is_known(source) && is_known(target))
        .remote_memory()
};

fn is_known(kind: &str) -> bool {
    kind == Device::CPU.kind() || kind == cuda::KIND
}

/// A NIXL that works.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NixlStatus {
    /// The file that was loaded.
    pub library: String,
    /// Its version, if it came in a wheel.
    pub version: Option<String>,
    /// The version of the UCX under it.
    pub ucx_version: Option<String>,
    /// What that has besides TCP, such as `cma`, `cuda` and `ib`.
    pub ucx_modules: Vec<String>,
    /// The usable ports of RDMA cards: those among the named devices, or all if none is named. With
    /// none it has only TCP between machines.
    pub rdma_ports: Vec<String>,
}

/// What NIXL would run on in this process, or else why it cannot be used.
///
/// It starts an agent with no network device and stops it again, which blocks for about half a second.
pub fn nixl_status(net_devices: &NetDevices) -> Result<NixlStatus, TransportError> {
    status(net_devices)
}

#[cfg(not(feature = "nixl"))]
mod not_built {
    use std::sync::Arc;

    use stayput_gpu_objects::BoxError;

    use crate::trust::Withheld;
    use crate::{Setup, Transport, TransportError};

    const REASON: &str = "this program has no NIXL support; build it with `--features nixl`";

    pub fn start(_: &Setup) -> Result<Arc<dyn Transport>, BoxError> {
        Err(REASON.into())
    }

    pub fn allows_unasked(_: &Setup) -> Result<(), Withheld> {
        Err(Withheld::Useless(REASON.into()))
    }

    pub fn status(_: &crate::NetDevices) -> Result<super::NixlStatus, TransportError> {
        Err(REASON.into())
    }
}
