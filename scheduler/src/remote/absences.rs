//! The head's questions to beacons, which spare it the detection time when a member is gone.

use std::net::SocketAddr;
use std::time::Duration;

use futures::future::join_all;
use stayput_gpu_objects::ProcessId;
use tokio::time::{Instant, sleep, sleep_until};

use super::beacon::{Finding, ask};
use crate::agent::after;
use crate::hub::Hub;
use crate::membership::Presence;
use crate::{DeathCause, StartError};

/// How long an answer is waited for, and the longest time between two questions.
const PATIENCE: Duration = Duration::from_millis(500);
const INTRODUCTION_TRIES: u32 = 10;
/// How long a node waits for its name before it is told why, and asks again.
const NAME_WAIT: Duration = Duration::from_secs(5);
const NAME_POLL: Duration = Duration::from_millis(20);

/// The address of an entrant's beacon, if that answers there. It is asked before the entrant joins,
/// so that even the earliest exit is noticed at once.
pub(super) async fn proven(id: ProcessId, beacon: Option<SocketAddr>) -> Option<SocketAddr> {
    let address = beacon?;
    (ask(address, id, PATIENCE).await == Finding::There).then_some(address)
}

/// Notes the address of a beacon that is not known yet, once it has answered there.
pub(super) async fn meet_beacon(hub: Hub, id: ProcessId, address: SocketAddr) {
    if hub.with(|roll| roll.beacon(id)) == Some(address) {
        return;
    }
    for _ in 0..INTRODUCTION_TRIES {
        match ask(address, id, 4 * PATIENCE).await {
            Finding::There => return hub.with(|roll| roll.handle_beacon(id, address)),
            Finding::Gone => return,
            Finding::Unknown => sleep(PATIENCE).await,
        }
    }
}

/// Asks a member's beacon, and ends the membership if that is gone.
async fn check(hub: &Hub, id: ProcessId) -> Finding {
    let Some(address) = hub.with(|roll| roll.beacon(id)) else { return Finding::Unknown };
    let finding = ask(address, id, PATIENCE).await;
    if finding == Finding::Gone {
        hub.take_exit(id, DeathCause::Crashed("its process has ended".into()));
    }
    finding
}

/// Follows a member that has no connection, until it has one, or is gone, or `time` has passed.
pub(super) async fn follow(hub: Hub, id: ProcessId, time: Duration) {
    // A dying process closes its sockets one after the other.
    let (end, mut delay) = (after(time), Duration::from_millis(1));
    while Instant::now() < end && !hub.with(|roll| roll.is_connected(id)) {
        let next = after(delay);
        if check(&hub, id).await == Finding::Gone {
            return;
        }
        sleep_until(next).await;
        delay = PATIENCE.min(2 * delay);
    }
}

/// Returns once each node that would keep a new one from this name has shown that it lives, or is
/// gone. It may be what is left of the new one, after a power cut.
pub(super) async fn settle_name(
    hub: &Hub,
    name: &str,
    former: Option<ProcessId>,
) -> Result<(), StartError> {
    let namesakes = || hub.with(|roll| roll.namesakes(name));
    let (end, mut doubted) = (after(NAME_WAIT), namesakes());
    doubted.retain(|it| Some(it.id) != former);
    loop {
        let doubt =
            async |it: &Presence| (check(hub, it.id).await == Finding::Unknown).then_some(*it);
        doubted = join_all(doubted.iter().map(doubt)).await.into_iter().flatten().collect();
        let now = namesakes();
        doubted.retain(|it| now.contains(it));
        if doubted.is_empty() {
            return Ok(());
        } else if Instant::now() > end {
            return Err(format!(
                "a silent node has the name {name:?}; this one joins once that answers or is given up"
            ).into());
        }
        sleep(NAME_POLL).await;
    }
}
