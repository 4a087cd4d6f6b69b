//! What a launcher's job makes of this machine: rank 0 is the head, and the rest join it.

use std::net::{IpAddr, ToSocketAddrs, UdpSocket};

use anyhow::{Context, Result, bail};
use stayput_scheduler::config::{Config, Launcher};

use super::Options;

pub fn follow(launcher: &Launcher, options: &mut Options, config: &mut Config) -> Result<()> {
    let Launcher { name, rank, nodes, head_host, job, .. } = launcher;
    if let Some((job, port)) = job {
        config.launch = Some(job.clone());
        config.port = if config.is_given("port") { config.port } else { *port };
    }
    if config.port == 0 && *nodes > 1 {
        bail!(
            "under {name} the other nodes must know the head's port; set port to one that is not 0"
        );
    }
    if *rank > 0 {
        let host = if head_host.contains(':') { &format!("[{head_host}]") } else { head_host };
        config.address = Some(format!("{host}:{}", config.port));
        options.program.clear();
        return Ok(());
    }
    options.head = true;
    options.nodes.get_or_insert(*nodes);
    if config.host.is_none() && *nodes > 1 {
        let found = (head_host.as_str(), 0).to_socket_addrs().with_context(|| {
            format!("{name} puts the head on {head_host:?}, which does not resolve; set host")
        })?;
        let found: Vec<_> = found.map(|address| address.ip()).collect();
        let (host, advertise) = listen_at(head_host, &found, is_of_this_machine);
        config.host = Some(host.to_string());
        config.advertise = config.advertise.take().or(advertise.map(|ip| ip.to_string()));
    }
    Ok(())
}

pub fn is_of_this_machine(address: IpAddr) -> bool {
    UdpSocket::bind((address, 0)).is_ok()
}

/// What to bind, and to advertise, for others to reach the head as `name`, which here means `found`.
fn listen_at(
    name: &str,
    found: &[IpAddr],
    is_own: impl Fn(IpAddr) -> bool,
) -> (IpAddr, Option<IpAddr>) {
    // Many systems map their own name to loopback, though it means an outer address elsewhere.
    let means_loopback = name == "localhost" || name.parse::<IpAddr>().is_ok();
    let usable = found.iter().copied().filter(|ip| means_loopback || !ip.is_loopback());
    match usable.min_by_key(|&ip| (!is_own(ip), ip.is_ipv6())) {
        Some(ip) if is_own(ip) => (ip, None),
        Some(ip @ IpAddr::V6(_)) => ([0; 16].into(), Some(ip)),
        outer => ([0; 4].into(), outer),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_head_listens_where_the_other_ranks_look_for_it() {
        let ip = |text: &str| text.parse::<IpAddr>().unwrap();
        let is_own = |address: IpAddr| address.is_loopback() || address == ip("10.0.0.5");
        for (name, found, host, advertise) in [
            ("gpu01", &["fd00::9", "10.0.0.5"][..], "10.0.0.5", None),
            ("gpu01", &["127.0.1.1"], "0.0.0.0", None),
            ("gateway", &["192.0.2.9"], "0.0.0.0", Some("192.0.2.9")),
            ("fd00::9", &["fd00::9"], "::", Some("fd00::9")),
            ("localhost", &["::1", "127.0.0.1"], "127.0.0.1", None),
        ] {
            let found: Vec<_> = found.iter().map(|text| ip(text)).collect();
            assert_eq!(listen_at(name, &found, is_own), (ip(host), advertise.map(ip)), "{name}");
        }
    }
}
