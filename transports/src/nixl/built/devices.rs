//! Which network devices and ports UCX may use, and the settings that hold it to them.
//!
//! Over TCP, UCX copies to and from any address that a peer names. So it gets an interface only
//! where it has nothing else to reach another host with.

use std::env;
use std::ops::RangeInclusive;

use super::hardware::Hardware;
use crate::{NetDevices, Network, TransportError};

/// UCX's own settings. Each stands unless ours is set.
const UCX_DEVICES: &str = "UCX_NET_DEVICES";
const UCX_TRANSPORTS: &str = "UCX_TLS";
/// UCX's own setting, which stands if it is set.
const UCX_PORTS: &str = "UCX_TCP_PORT_RANGE";

/// NIXL takes only transports that report a dead peer. Shared memory has no connection to break, so
/// it does that by a periodic check, which is also what ends a read from such a peer.
const SHARED_MEMORY_ALONE: [&str; 2] = ["MM_ERROR_HANDLING=y", "KEEPALIVE_INTERVAL=5s"];

#[derive(Clone, Debug)]
pub struct UcxDevices {
    /// The devices by UCX's names for them. With `None`, UCX chooses.
    names: Option<Vec<String>>,
    ports: Option<RangeInclusive<u16>>,
}

impl UcxDevices {
    /// For an agent that only shows that it can start. It gets no device, unless the user has chosen
    /// UCX's transports, which may need one.
    pub fn for_a_trial(net_devices: &NetDevices) -> Result<Self, TransportError> {
        match is_set(UCX_TRANSPORTS) {
            true => Self::of(&Network { net_devices: net_devices.clone(), ..Network::LOOPBACK }),
            false => Ok(Self { names: Some(Vec::new()), ports: None }),
        }
    }

    /// For an agent that is about to carry tensors.
    pub fn of(network: &Network) -> Result<Self, TransportError> {
        let hardware = Hardware::here();
        let names = match &network.net_devices {
            NetDevices::Unnamed if is_set(UCX_DEVICES) => None,
            NetDevices::Unnamed => {
                by_address(network.interface(), &hardware, is_set(UCX_TRANSPORTS))
            }
            named => Some(by_name(named, &hardware)?),
        };
        Ok(Self { names, ports: network.ports.clone().filter(|_| !is_set(UCX_PORTS)) })
    }

    /// Whether UCX has only shared memory, and so reaches only processes of its own host and user.
    pub fn is_empty(&self) -> bool {
        self.names.as_ref().is_some_and(Vec::is_empty)
    }

    /// What to add to the back end's `engine_config`.
    pub fn settings(&self) -> Vec<String> {
        let mut settings = Vec::new();
        if self.is_empty() {
            settings.extend(SHARED_MEMORY_ALONE.map(str::to_owned));
        }
        if let Some(all) = &self.ports {
            settings.push(format!("TCP_PORT_RANGE={}-{}", all.start(), all.end()));
        }
        settings
    }

    /// The value of the back end's `device_list`.
    pub fn parameter(&self) -> Option<String> {
        // NIXL takes this for one device and appends `:1`. The comma leaves that on its own, where
        // it matches nothing.
        self.names.as_ref().map(|names| names.join(",") + ",")
    }
}

fn is_set(variable: &str) -> bool {
    env::var_os(variable).is_some_and(|value| !value.is_empty())
}

/// The RDMA ports among the named devices, or else their interfaces.
fn by_name(named: &NetDevices, hardware: &Hardware) -> Result<Vec<String>, TransportError> {
    let ports = hardware.rdma_ports(named)?;
    if ports.is_empty() { hardware.select(named) } else { Ok(ports) }
}

/// For a user who has asked for NIXL and named no network. TCP stays on the bound interface. RDMA
/// cards need have no address, so all of them count. On loopback every peer shares the host, and
/// no device is needed unless the user has chosen UCX's transports.
fn by_address(
    interface: Option<String>,
    hardware: &Hardware,
    are_transports_chosen: bool,
) -> Option<Vec<String>> {
    let interface = interface?;
    Some(match interface.as_str() {
        "lo" => Vec::from_iter(are_transports_chosen.then_some(interface)),
        _ => hardware.usable_ports.iter().cloned().chain([interface]).collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hardware() -> Hardware {
        let all = ["eth0", "eth1", "lo", "mlx5_0:1", "mlx5_1:1"].map(str::to_owned).into();
        Hardware { all, usable_ports: vec!["mlx5_0:1".into()] }
    }

    #[test]
    fn with_no_named_network_tcp_stays_on_the_bound_interface_and_off_loopback() {
        let bound = |name: &str, is_chosen| by_address(Some(name.into()), &hardware(), is_chosen);
        assert_eq!(bound("eth1", false).unwrap(), ["mlx5_0:1", "eth1"]);
        assert_eq!(bound("lo", false), Some(Vec::new()));
        assert_eq!(bound("lo", true).unwrap(), ["lo"]);
        assert_eq!(by_address(None, &hardware(), false), None);
    }

    #[test]
    fn a_named_network_with_rdma_gets_no_tcp() {
        let named = |list: &str| by_name(&list.parse().unwrap(), &hardware()).unwrap();
        assert_eq!(named("all"), ["mlx5_0:1"]);
        assert_eq!(named("eth0,mlx5_0"), ["mlx5_0:1"]);
        assert_eq!(named("eth0"), ["eth0"]);
    }
}
