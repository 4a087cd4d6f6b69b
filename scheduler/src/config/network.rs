//! Turns the settings that name hosts into addresses. A look-up of a name blocks.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};

use super::load::Config;
use super::table::HEAD_PORT;
use crate::ConfigError;

/// Addresses for documentation, to which only a default route leads. Nothing is sent to them.
const FAR_AWAY: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1)),
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1)),
];

/// IPv4's, unless this machine has only IPv6's.
pub(crate) fn loopback() -> IpAddr {
    let all = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    all.into_iter().find(|&ip| UdpSocket::bind((ip, 0)).is_ok()).unwrap_or(all[0])
}

/// What the choice of addresses asks of the machine.
trait Network {
    /// The addresses of the interfaces that are up, without link-local ones.
    fn interfaces(&self) -> io::Result<Vec<(String, IpAddr)>>;
    fn look_up(&self, name: &str) -> io::Result<Vec<IpAddr>>;
    /// The local address from which packets to `peer` leave.
    fn route(&self, peer: IpAddr) -> io::Result<IpAddr>;
}

struct System;

impl Network for System {
    fn interfaces(&self) -> io::Result<Vec<(String, IpAddr)>> {
        let all = if_addrs::get_if_addrs()?.into_iter();
        let usable = all.filter(|it| it.is_loopback() || it.is_oper_up() && !it.is_link_local());
        Ok(usable.map(|interface| (interface.name.clone(), interface.ip())).collect())
    }

    fn look_up(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        Ok((name, 0).to_socket_addrs()?.map(|address| address.ip()).collect())
    }

    fn route(&self, peer: IpAddr) -> io::Result<IpAddr> {
        let any: IpAddr = if peer.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        // Connecting a UDP socket picks a route and sends nothing.
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect((peer, HEAD_PORT))?;
        Ok(socket.local_addr()?.ip())
    }
}

impl Config {
    /// The network of a process that binds `host`, and that others reach at `advertised`.
    pub(crate) fn network(&self, host: IpAddr, advertised: IpAddr) -> stayput_transports::Network {
        let (ports, net_devices) = (self.ports.clone(), self.net_devices.clone());
        stayput_transports::Network { host, advertised, ports, encrypt: self.encrypt, net_devices }
    }

    /// The addresses of the head, in the resolver's order. An error if `address` is not set.
    pub fn resolve_address(&self) -> Result<Vec<SocketAddr>, ConfigError> {
        let address = (self.address.as_deref())
            .ok_or("no head is named; set address (STAYPUT_ADDRESS) to its HOST:PORT")?;
        let found = address.to_socket_addrs().map_err(|error| {
            format!("address is {address:?}, which does not resolve ({error}); check the name")
        })?;
        Ok(found.collect())
    }

    /// The address to bind and the one to advertise, given that of the head if it is elsewhere.
    ///
    /// With no `host` it binds the local end of the route to the head, or loopback with no head.
    pub fn resolve_host(&self, toward: Option<IpAddr>) -> Result<(IpAddr, IpAddr), ConfigError> {
        let (host, advertise) = (self.host.as_deref(), self.advertise.as_deref());
        choose(host, advertise, toward.map(|head| head.to_canonical()), &System)
    }
}

fn choose(
    host: Option<&str>,
    advertise: Option<&str>,
    toward: Option<IpAddr>,
    network: &impl Network,
) -> Result<(IpAddr, IpAddr), ConfigError> {
    let route = |head: IpAddr| match head {
        IpAddr::V4(head) if head.is_loopback() => Ok(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(head) if head.is_loopback() => Ok(Ipv6Addr::LOCALHOST.into()),
        _ => (network.route(head))
            .map_err(|error| format!("this machine has no route to the head at {head}: {error}")),
    };
    let bind = match host {
        Some(host) => find("host", host, toward.is_some_and(|head| head.is_ipv6()), network)?,
        None => route(toward.unwrap_or(Ipv4Addr::LOCALHOST.into()))?,
    };
    if let (Some(host), Some(head)) = (host, toward) {
        let is_same_family = bind.is_ipv4() == head.is_ipv4() || bind == Ipv6Addr::UNSPECIFIED;
        let is_stranded = || bind.is_loopback() && !head.is_loopback() && route(head) != Ok(head);
        if !is_same_family || is_stranded() {
            return Err(format!(
                "host is {host:?}, and {bind} cannot reach the head at {head}; \
                 unset host, or set it to an address on the head's network"
            )
            .into());
        }
    }
    let advertised = match (advertise, toward) {
        (Some(name), _) => Some(find("advertise", name, bind.is_ipv6(), network)?)
            .filter(|address| !address.is_unspecified())
            .ok_or(format!("advertise is {name:?}; set it to an address that others can reach"))?,
        _ if !bind.is_unspecified() => bind,
        (None, Some(head)) => route(head)?,
        (None, None) => outer_address(bind, network)?,
    };
    Ok((bind, advertised))
}

fn interfaces(network: &impl Network) -> Result<Vec<(String, IpAddr)>, ConfigError> {
    network
        .interfaces()
        .map_err(|error| format!("cannot list the network interfaces: {error}").into())
}

fn list(interfaces: &[(String, IpAddr)]) -> String {
    let entries = interfaces.iter().map(|(name, address)| format!("{address} ({name})"));
    entries.collect::<Vec<_>>().join(", ")
}

/// An address as it is, or one of an interface or a name, of the wanted family if it has one.
fn find(
    key: &str,
    text: &str,
    wants_ipv6: bool,
    network: &impl Network,
) -> Result<IpAddr, ConfigError> {
    if let Ok(address) = text.parse() {
        return Ok(address);
    }
    let interfaces = interfaces(network)?;
    let named: Vec<_> = interfaces.iter().filter(|it| it.0 == text).map(|it| it.1).collect();
    let found = if named.is_empty() { network.look_up(text) } else { Ok(named) };
    let best = found.and_then(|all| {
        let best = all.into_iter().min_by_key(|ip| (ip.is_ipv6() != wants_ipv6, ip.is_loopback()));
        best.ok_or(io::ErrorKind::NotFound.into())
    });
    Ok(best.map_err(|error| {
        format!(
            "{key} is {text:?}, which is no interface that is up and does not resolve ({error}); \
             this machine has {}",
            list(&interfaces)
        )
    })?)
}

/// The one that the default route leaves from, or with no such route the only one.
fn outer_address(bind: IpAddr, network: &impl Network) -> Result<IpAddr, ConfigError> {
    let mut outer = interfaces(network)?;
    outer.retain(|(_, ip)| !ip.is_loopback() && (ip.is_ipv4() || bind.is_ipv6()));
    let mut routed = FAR_AWAY.iter().filter_map(|&far| network.route(far).ok());
    if let Some(address) = routed.find(|address| outer.iter().any(|(_, ip)| ip == address)) {
        return Ok(address);
    }
    match outer[..] {
        [] if bind.is_ipv4() => Ok(Ipv4Addr::LOCALHOST.into()),
        [] => Ok(Ipv6Addr::LOCALHOST.into()),
        [(_, only)] => Ok(only),
        _ => Err(format!(
            "host is {bind} and this machine has several addresses and no default route; \
             set advertise to the one that others reach: {}",
            list(&outer)
        )
        .into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A machine with these interfaces, whose routes all leave by the last. It has a default route if
    /// that one is `wan`.
    struct Machine(&'static [(&'static str, &'static str)]);

    const TWO_NETWORKS: Machine = Machine(&[
        ("lo", "127.0.0.1"),
        ("eth0", "fd00::5"),
        ("eth0", "10.0.0.5"),
        ("ib0", "10.1.0.5"),
    ]);

    impl Network for Machine {
        fn interfaces(&self) -> io::Result<Vec<(String, IpAddr)>> {
            Ok(self.0.iter().map(|(name, ip)| (name.to_string(), ip.parse().unwrap())).collect())
        }

        fn look_up(&self, name: &str) -> io::Result<Vec<IpAddr>> {
            (name == "outside")
                .then(|| vec![[192, 0, 2, 9].into()])
                .ok_or(io::Error::other("unknown"))
        }

        fn route(&self, peer: IpAddr) -> io::Result<IpAddr> {
            let (name, address) = self.interfaces()?.pop().unwrap();
            let is_routed = name == "wan" || !FAR_AWAY.contains(&peer);
            is_routed.then_some(address).ok_or(io::ErrorKind::NetworkUnreachable.into())
        }
    }

    fn chosen(machine: &Machine, [host, advertise, toward]: [&str; 3]) -> String {
        let set = |text| Some(text).filter(|text: &&str| !text.is_empty());
        let chosen = choose(set(host), set(advertise), toward.parse().ok(), machine);
        chosen
            .map_or_else(|why| why, |(bind, advertised)| format!("{bind} as {advertised}").into())
            .into()
    }

    #[test]
    fn the_host_follows_the_settings_and_the_route_to_the_head() {
        for (settings, expected) in [
            (["", "", ""], "127.0.0.1 as 127.0.0.1"),
            (["", "", "::1"], "::1 as ::1"),
            (["", "", "10.1.0.1"], "10.1.0.5 as 10.1.0.5"),
            (["0.0.0.0", "", "10.1.0.1"], "0.0.0.0 as 10.1.0.5"),
            (["eth0", "", ""], "10.0.0.5 as 10.0.0.5"),
            (["eth0", "", "fd00::1"], "fd00::5 as fd00::5"),
            (["ib0", "outside", ""], "10.1.0.5 as 192.0.2.9"),
        ] {
            assert_eq!(chosen(&TWO_NETWORKS, settings), expected);
        }
        let one_network = Machine(&TWO_NETWORKS.0[..3]);
        assert_eq!(chosen(&one_network, ["0.0.0.0", "", ""]), "0.0.0.0 as 10.0.0.5");
        let with_docker = Machine(&[("docker0", "172.17.0.1"), ("wan", "10.0.0.5")]);
        assert_eq!(chosen(&with_docker, ["0.0.0.0", "", ""]), "0.0.0.0 as 10.0.0.5");
    }

    #[test]
    fn a_host_that_cannot_work_is_an_error_with_the_fix() {
        for (settings, expected) in [
            (
                ["0.0.0.0", "", ""],
                "advertise to the one that others reach: 10.0.0.5 (eth0), 10.1.0.5",
            ),
            (["eht0", "", ""], "this machine has 127.0.0.1 (lo), fd00::5 (eth0)"),
            (["lo", "", "10.1.0.1"], "cannot reach the head"),
            (["ib0", "", "fd00::1"], "cannot reach the head"),
            (["ib0", "0.0.0.0", ""], "that others can reach"),
        ] {
            let why = chosen(&TWO_NETWORKS, settings);
            assert!(why.contains(expected), "{why}");
        }
    }
}
