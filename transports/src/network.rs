//! Where a process listens, and what it tells others of that.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::{fmt, io};

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::random_bytes;

/// The network devices that the user trusts with the traffic of NIXL and NCCL, which is neither
/// encrypted nor authenticated. It is the setting `net_devices`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum NetDevices {
    /// The user has named none.
    #[default]
    Unnamed,
    /// All of the machine's.
    All,
    /// These, of which there is at least one: interfaces such as `eth0`, RDMA cards such as
    /// `mlx5_0`, and their ports such as `mlx5_0:1`.
    Only(Vec<String>),
}

impl NetDevices {
    /// Whether the user has named any, or `all`.
    pub fn is_named(&self) -> bool {
        *self != Self::Unnamed
    }

    /// The names in the list. `all` has none.
    pub fn names(&self) -> &[String] {
        if let Self::Only(names) = self { names } else { &[] }
    }
}

/// Reads `all`, or names with commas between them. An error is the fix.
impl FromStr for NetDevices {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let names = Vec::from_iter(text.split(',').map(str::trim).filter(|name| !name.is_empty()));
        match names.iter().filter(|name| name.eq_ignore_ascii_case("all")).count() {
            _ if names.is_empty() => Ok(Self::Unnamed),
            0 => Ok(Self::Only(names.into_iter().map(str::to_owned).collect())),
            count if count == names.len() => Ok(Self::All),
            _ => Err("set it to all, or to names such as mlx5_0:1,eth0, but not to both".into()),
        }
    }
}

impl fmt::Display for NetDevices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.write_str("all"),
            _ => f.write_str(&self.names().join(",")),
        }
    }
}

/// Whether an address is one of this machine's, or of this container's.
pub(crate) fn is_on_this_host(address: IpAddr) -> bool {
    let is_listed = |all: Vec<if_addrs::Interface>| all.iter().any(|it| it.ip() == address);
    address.is_loopback() || if_addrs::get_if_addrs().is_ok_and(is_listed)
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
    /// The devices that NIXL and NCCL may use.
    pub net_devices: NetDevices,
}

impl Network {
    /// For a process that only its own host can reach.
    pub const LOOPBACK: Self = Self {
        host: IpAddr::V4(Ipv4Addr::LOCALHOST),
        advertised: IpAddr::V4(Ipv4Addr::LOCALHOST),
        ports: None,
        encrypt: true,
        net_devices: NetDevices::Unnamed,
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

    /// The addresses of the interfaces that `net_devices` names, besides the advertised one.
    pub(crate) fn other_addresses(&self) -> Vec<IpAddr> {
        let names = self.net_devices.names();
        let all = if names.is_empty() { None } else { if_addrs::get_if_addrs().ok() };
        let named =
            all.into_iter().flatten().filter(|it| names.contains(&it.name)).map(|it| it.ip());
        let is_other = |it: &IpAddr| ![self.host, self.advertised].contains(it);
        named.filter(|it| it.is_ipv4() == self.host.is_ipv4()).filter(is_other).collect()
    }

    /// The address to give others for a listener.
    pub fn advertise(&self, bound: SocketAddr) -> SocketAddr {
        (self.advertised, bound.port()).into()
    }
}
