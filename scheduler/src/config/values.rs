//! Turns the text of a setting into its value. An error is the fix, such as "set it to ...".

use std::net::{IpAddr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::ConfigError;
use crate::placement::Demand;

pub(super) fn positive(text: &str) -> Result<u64, ConfigError> {
    match text.parse() {
        Ok(number @ 1..) => Ok(number),
        _ => Err("set it to a whole number above zero, with no unit".into()),
    }
}

pub(super) fn millis(text: &str) -> Result<Duration, ConfigError> {
    positive(text).map(Duration::from_millis)
}

pub(super) fn amount(text: &str) -> Result<f64, ConfigError> {
    let is_valid = |amount: &f64| {
        Demand { resources: [("cpu".into(), *amount)].into(), ..Demand::default() }.check().is_ok()
    };
    let amount = text.parse().ok().filter(is_valid);
    amount.ok_or_else(|| "set it to 0 or a number above it, such as 4 or 0.5, with no unit".into())
}

pub(super) fn switch(text: &str) -> Result<bool, ConfigError> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err("set it to true or false".into()),
    }
}

pub(super) fn is_quic(text: &str) -> Result<bool, ConfigError> {
    match text.to_ascii_lowercase().as_str() {
        "quic" => Ok(true),
        "auto" => Ok(false),
        _ => Err("set it to auto or quic".into()),
    }
}

pub(super) fn name(text: &str) -> Result<String, ConfigError> {
    if text.is_empty() || text.len() > 255 || text.contains(char::is_control) {
        return Err("use a name of 1 to 255 bytes, with no control characters".into());
    }
    Ok(text.to_owned())
}

pub(super) fn port(text: &str) -> Result<u16, ConfigError> {
    text.parse().map_err(|_| "set it to a port from 1 to 65535, or to 0 for any".into())
}

pub(super) fn ports(text: &str) -> Result<RangeInclusive<u16>, ConfigError> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first @ 1..), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("set it to a range within 1-65535, lowest first, such as 20000-20999".into()),
    }
}

/// An address without its brackets, or the name of a host.
pub(super) fn host(text: &str) -> Result<String, ConfigError> {
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    if bare.is_some_and(|bare| bare.parse::<Ipv6Addr>().is_ok()) || text.parse::<IpAddr>().is_ok() {
        return Ok(bare.unwrap_or(text).to_owned());
    }
    // The resolver would read a name of digits and dots, such as 7463 or 10.1, as an address.
    let is_name = text.len() <= 255
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        && text.contains(|c: char| !c.is_ascii_digit() && c != '.');
    is_name.then(|| text.to_owned()).ok_or_else(|| {
        "set it to an address or a name with no port, such as 10.0.0.5 or node-1".into()
    })
}

/// `HOST:PORT`, always with the port, and with brackets around an IPv6 address.
pub(super) fn endpoint(text: &str, default_port: u16) -> Result<String, ConfigError> {
    let with_port = || {
        let (name, port) = text.rsplit_once(':')?;
        let is_ambiguous = name.contains(':') && !name.starts_with('[');
        Some((host(name).ok().filter(|_| !is_ambiguous)?, port.parse().ok()?))
    };
    match host(text).ok().map(|host| (host, default_port)).or_else(with_port) {
        Some((host, port)) if host.contains(':') => Ok(format!("[{host}]:{port}")),
        Some((host, port)) => Ok(format!("{host}:{port}")),
        None => Err(format!(
            "set it to HOST:PORT, such as node-1:{default_port} or [fd00::5]:{default_port}"
        )
        .into()),
    }
}
