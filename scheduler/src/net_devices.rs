//! The user's choice of network devices, in NCCL's terms. It reads only its own variables.

use std::io;
use std::path::Path;

use stayput_transports::{NetDevices, Network};

const INTERFACES: &str = "NCCL_SOCKET_IFNAME";
const RAS: &str = "NCCL_RAS_ENABLE";

/// An error if this machine lacks one of the devices.
pub(crate) fn check(named: &NetDevices) -> io::Result<()> {
    sort(named).map(drop)
}

/// The RDMA adapters among them, and the interfaces.
fn sort(named: &NetDevices) -> io::Result<(Vec<&str>, Vec<&str>)> {
    let is_in = |class: &str, name: &str| {
        let entries = Path::new("/sys/class").join(class).read_dir().into_iter().flatten();
        entries.flatten().any(|entry| entry.file_name() == name)
    };
    let (mut adapters, mut interfaces) = (Vec::new(), Vec::new());
    for name in named.names().iter().map(String::as_str) {
        if is_in("infiniband", name.split_once(':').map_or(name, |(adapter, _port)| adapter)) {
            adapters.push(name);
        } else if is_in("net", name) {
            interfaces.push(name);
        } else {
            return Err(io::Error::other(format!(
                "net_devices names {name:?}, which is in neither /sys/class/infiniband nor /sys/class/net"
            )));
        }
    }
    Ok((adapters, interfaces))
}

/// The variables to set for a worker that has `env` on top of this process's.
pub(crate) fn for_nccl(
    env: &[(String, String)],
    network: &Network,
) -> io::Result<Vec<(&'static str, String)>> {
    let value = |wanted: &str| {
        let own = env.iter().rfind(|(name, _)| name == wanted).map(|(_, value)| value.clone());
        own.or_else(|| std::env::var(wanted).ok())
    };
    let (adapters, interfaces) = sort(&network.net_devices)?;
    // The sign asks for whole names, not prefixes.
    let exactly = |names: &[&str]| (!names.is_empty()).then(|| format!("={}", names.join(",")));
    let without_adapters = (adapters.is_empty() && !interfaces.is_empty()).then(|| "1".to_owned());
    // NCCL's listeners are unprotected, so they go no further than the node's own. The variable is
    // set even if it is empty, since the worker can change only one that is set to keep its groups
    // on loopback.
    let bound = || network.interface().map(|name| format!("={name}")).unwrap_or_default();
    let interfaces = exactly(&interfaces).or_else(|| value(INTERFACES)).unwrap_or_else(bound);
    let variables = [
        ("NCCL_IB_HCA", exactly(&adapters)),
        (INTERFACES, Some(interfaces)),
        // Its service for diagnostics would listen on two more ports, for anyone.
        (RAS, value(RAS).or_else(|| Some("0".to_owned()))),
        ("NCCL_IB_DISABLE", without_adapters),
    ];
    Ok(variables.into_iter().filter_map(|(name, value)| Some((name, value?))).collect())
}
