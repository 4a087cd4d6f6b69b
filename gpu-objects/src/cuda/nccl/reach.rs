//! Keeps NCCL on loopback, unless this process may use the network.
//!
//! NCCL always listens on TCP, with no encryption. It takes the interface from the environment at
//! its first use, and keeps it for as long as the process lives. A worker starts with its node's
//! interface there, for the sake of any other NCCL that it runs or starts.
//!
//! Invariants:
//! 1. The reach is decided once, by [`allow_network`] or else by the first [`confine`].
//! 2. The environment says loopback only while a [`Confined`] lives.

#![allow(unsafe_code)]

use std::env;
use std::ffi::{OsStr, OsString};

use parking_lot::Mutex;

use crate::Unavailable;

const INTERFACES: &str = "NCCL_SOCKET_IFNAME";
/// The sign asks for the whole name.
const LOOPBACK: &str = "=lo";
/// `NCCL_NET` would override the communicator's own choice of plain sockets.
const OVERRIDES: [(&str, &str); 2] = [(INTERFACES, LOOPBACK), ("NCCL_NET", "Socket")];
const NAME_THE_NETWORK: &str =
    "set net_devices to the network that you trust, as with `--net-devices all`";

static STATE: Mutex<State> = Mutex::new(State { reach: None, users: 0, saved: Vec::new() });

#[derive(Clone, Copy, PartialEq)]
enum Reach {
    Loopback,
    Network,
}

struct State {
    reach: Option<Reach>,
    /// How many [`Confined`] live, and what the variables were before the first.
    users: usize,
    saved: Vec<(&'static str, OsString)>,
}

/// While it lives, an NCCL that starts in this process takes loopback.
pub(super) struct Confined(());

fn is_loopback(interfaces: &OsStr) -> bool {
    interfaces == LOOPBACK || interfaces == "lo"
}

/// Lets NCCL use the process's own interfaces. An error says why it cannot reach another host.
pub(super) fn allow_network() -> Result<(), Unavailable> {
    if *STATE.lock().reach.get_or_insert(Reach::Network) == Reach::Loopback {
        return Err(format!(
            "NCCL has started on loopback in this process, and cannot change; {NAME_THE_NETWORK}, \
             or ask for .backend(\"nccl\") between hosts in the actor's first group"
        )
        .into());
    }
    match env::var_os(INTERFACES) {
        Some(interfaces) if is_loopback(&interfaces) => Err(format!(
            "NCCL has only loopback in this process ({INTERFACES}); {NAME_THE_NETWORK}"
        )
        .into()),
        _ => Ok(()),
    }
}

/// For a library that the program had loaded before: confining it would cut the program's own
/// communicators off from other hosts, or come too late.
pub(super) fn check_shared() -> Result<(), Unavailable> {
    let state = STATE.lock();
    let would_change = env::var_os(INTERFACES).is_some_and(|given| !is_loopback(&given));
    if state.reach.is_none() && would_change {
        return Err(format!(
            "the program has loaded it for its own use, so it cannot be kept on loopback; \
             {NAME_THE_NETWORK}"
        )
        .into());
    }
    Ok(())
}

/// To hold around each call that may start NCCL. `None` if it may use the network.
pub(super) fn confine() -> Option<Confined> {
    let mut state = STATE.lock();
    if *state.reach.get_or_insert(Reach::Loopback) == Reach::Network {
        return None;
    }
    if state.users == 0 {
        let replace = |(name, value): (_, &str)| Some((name, replace(name, value.as_ref())?));
        state.saved = OVERRIDES.into_iter().filter_map(replace).collect();
    }
    state.users += 1;
    Some(Confined(()))
}

impl Drop for Confined {
    fn drop(&mut self) {
        let mut state = STATE.lock();
        state.users -= 1;
        if state.users == 0 {
            state.saved.drain(..).for_each(|(name, value)| drop(replace(name, &value)));
        }
    }
}

/// Changes a variable only if it is set, as [`INTERFACES`] is in every worker. Gives the old value.
fn replace(name: &str, value: &OsStr) -> Option<OsString> {
    let old = env::var_os(name).filter(|old| old != value)?;
    // SAFETY: Rust's readers take a lock. For a variable that is set, glibc, which NCCL requires,
    // stores one pointer: it neither moves the table nor frees the old text. So a `getenv` on
    // another thread gets one whole value or the other.
    unsafe { env::set_var(name, value) };
    Some(old)
}
