//! Where a process listens, and what it tells others of that.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::random_bytes;

/// The variable that lists the network devices that NIXL and NCCL may use.
pub const NET_DEVICES: &str = "STAYPUT_NET_DEVICES";

/// The names in a value of [`NET_DEVICES`].
pub fn net_device_names(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|name| !name.is_empty())
}

/// The network settings of one process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Network {
    /// The address that its listeners bind to.
    pub host: IpAddr,
    /// The address at which others reach them.
    pub advertised: IpAddr,
    /// The ports that they may take. With none, any.
    pub ports: Option<RangeInclusive<u16>>,
    /// Whether tensor streams between hosts are encrypted.
    pub encrypt: bool,
}

impl Network {
    /// For a process that only its own host can reach.
    pub const LOOPBACK: Self = Self {
        host: IpAddr::V4(Ipv4Addr::LOCALHOST),
        advertised: IpAddr::V4(Ipv4Addr::LOCALHOST),
        ports: None,
        encrypt: true,
    };

    /// Binds a listener to a free port among those allowed.
    pub fn bind<T>(&self, bind: impl Fn(SocketAddr) -> io::Result<T>) -> io::Result<T> {
        let host = self.host;
        let failed = |cause: &dyn std::fmt::Display| {
            io::Error::other(format!("cannot listen on {host}: {cause}"))
        };
        let Some(range) = &self.ports else {
            return bind((host, 0).into()).map_err(|e| failed(&e));
        };
        // From a random start, so that processes that start together seldom meet.
        let skipped = usize::from(u16::from_le_bytes(random_bytes())) % range.len().max(1);
        for port in range.clone().cycle().skip(skipped).take(range.len()) {
            match bind((host, port).into()) {
                Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {}
                bound => return bound.map_err(|cause| failed(&cause)),
            }
        }
        let (first, last) = (range.start(), range.end());
        Err(failed(&format!("ports {first}-{last} are all in use; widen the setting `ports`")))
    }

    /// The name of the interface that has the bound address. `None` if listeners bind to all.
    pub fn interface(&self) -> Option<String> {
        if self.host.is_loopback() {
            return Some("lo".to_owned());
        }
        let all = if_addrs::get_if_addrs().ok()?;
        let label = all.into_iter().find(|interface| interface.ip() == self.host)?.name;
        // A second address may have a label, such as `eth0:1`.
        label.split(':').next().map(str::to_owned)
    }

    /// The address to give others for a listener.
    pub fn advertise(&self, bound: SocketAddr) -> SocketAddr {
        (self.advertised, bound.port()).into()
    }
}
