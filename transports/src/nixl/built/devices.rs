//! Which network devices and ports UCX may use.

use std::env;
use std::ops::RangeInclusive;
use std::path::Path;

use crate::Network;

/// UCX's own setting, which stands unless ours is set.
const UCX_VARIABLE: &str = "UCX_NET_DEVICES";
/// UCX's own setting, which stands if it is set.
const UCX_PORTS_VARIABLE: &str = "UCX_TCP_PORT_RANGE";
const CLASSES: &str = "/sys/class";

#[derive(Clone, Debug)]
pub struct NetDevices {
    /// The devices by UCX's names for them. With none, UCX chooses.
    names: Vec<String>,
    ports: Option<RangeInclusive<u16>>,
}

impl NetDevices {
    /// The user's choice; without one, what goes with the address that listeners bind to.
    pub fn of(network: &Network) -> Result<Self, String> {
        let present = present(Path::new(CLASSES));
        let mut names = choose(&network.net_devices, &present)?;
        if !network.net_devices.is_named() && ucx_setting().is_none() {
            names = by_default(network.interface(), &present);
        }
        let ports = network.ports.clone().filter(|_| env::var_os(UCX_PORTS_VARIABLE).is_none());
        Ok(Self { names, ports })
    }

    /// What to add to the back end's `engine_config`.
    pub fn port_setting(&self) -> String {
        let setting =
            |all: &RangeInclusive<u16>| format!(",TCP_PORT_RANGE={}-{}", all.start(), all.end());
        self.ports.as_ref().map(setting).unwrap_or_default()
    }

    /// The value of the back end's `device_list`.
    pub fn parameter(&self) -> Option<String> {
        // NIXL takes this for one device and appends `:1`. The comma leaves that on its own, where
        // it matches nothing.
        (!self.names.is_empty()).then(|| self.names.join(",") + ",")
    }
}

fn ucx_setting() -> Option<String> {
    env::var(UCX_VARIABLE).ok().filter(|value| !value.is_empty())
}

fn is_rdma(name: &str) -> bool {
    name.contains(':')
}

/// The ports of this machine's RDMA cards that UCX may use between machines.
pub fn rdma_ports(named: &crate::NetDevices) -> Vec<String> {
    let present = present(Path::new(CLASSES));
    let list = Some(named.clone()).filter(|named| named.is_named());
    // UCX's own setting may be no plain list.
    let list = list.or_else(|| ucx_setting()?.parse().ok());
    let chosen = list.and_then(|list| choose(&list, &present).ok()).unwrap_or(present);
    chosen.into_iter().filter(|name| is_rdma(name)).collect()
}

/// TCP stays on the bound interface. RDMA cards need have no address, so all of them count, unless
/// only this host is to reach the process.
fn by_default(interface: Option<String>, present: &[String]) -> Vec<String> {
    let Some(interface) = interface else { return Vec::new() };
    let cards = present.iter().filter(|name| is_rdma(name) && interface != "lo");
    cards.chain([&interface]).cloned().collect()
}

/// A card's name alone stands for all its ports.
fn choose(named: &crate::NetDevices, present: &[String]) -> Result<Vec<String>, String> {
    if *named == crate::NetDevices::All {
        return Ok(present.to_vec());
    }
    let mut chosen = Vec::new();
    for name in named.names() {
        let is_meant = |known: &&String| *known == name || known.split(':').next() == Some(name);
        let before = chosen.len();
        chosen.extend(present.iter().filter(is_meant).cloned());
        if chosen.len() == before {
            let present = present.join(", ");
            return Err(format!("net_devices names {name:?}, which is not among {present}"));
        }
    }
    Ok(chosen)
}

/// Every network interface, and every port of an RDMA card.
fn present(classes: &Path) -> Vec<String> {
    let folders = |parent: &Path| {
        let entries = parent.read_dir().into_iter().flatten().flatten();
        let folders = entries.filter(|entry| entry.path().is_dir());
        Vec::from_iter(folders.filter_map(|entry| entry.file_name().into_string().ok()))
    };
    let (mut names, cards) = (folders(&classes.join("net")), classes.join("infiniband"));
    for card in folders(&cards) {
        let ports = folders(&cards.join(&card).join("ports"));
        names.extend(ports.iter().map(|port| format!("{card}:{port}")));
    }
    names.sort();
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tcp_stays_on_the_bound_interface() {
        let present = ["eth0", "eth1", "lo", "mlx5_0:1"].map(str::to_owned);
        assert_eq!(by_default(Some("eth1".into()), &present), ["mlx5_0:1", "eth1"]);
        assert_eq!(by_default(Some("lo".into()), &present), ["lo"]);
        assert!(by_default(None, &present).is_empty());
    }

    #[test]
    fn interfaces_and_ports_are_chosen_by_name() {
        let classes = tempfile::tempdir().unwrap();
        for folder in ["net/lo", "net/eth0", "infiniband/mlx5_0/ports/2"] {
            std::fs::create_dir_all(classes.path().join(folder)).unwrap();
        }
        let present = present(classes.path());
        let parse = |list: &str, present| choose(&list.parse().unwrap(), present);
        assert_eq!(parse("all", &present).unwrap(), present);
        assert_eq!(parse(" mlx5_0:2, eth0,", &present).unwrap(), ["mlx5_0:2", "eth0"]);
        assert_eq!(parse("mlx5_0", &present).unwrap(), ["mlx5_0:2"]);
        assert_eq!(parse("", &present), Ok(Vec::new()));
        assert_eq!(
            parse("eth0,mlx5_0:1", &present).unwrap_err(),
            r#"net_devices names "mlx5_0:1", which is not among eth0, lo, mlx5_0:2"#
        );
    }
}
