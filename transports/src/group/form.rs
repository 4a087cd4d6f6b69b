//! Forming a group: rank 0 learns what each member has, picks the backend, and all join it.

use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{BoxError, CollectiveBackend, Device};

use super::error::Result;
use super::library::Library;
use super::membership::{Membership, Wait};
use super::note::{Key, Word};
use super::{GroupError, Roster};
use crate::password::HostMark;
use crate::trust::Withheld;
use crate::{Consent, TransportError};

const HOST: &str = "host";
/// Loading a library and connecting its ranks may take longer than any operation should.
const LEAST_TIMEOUT: Duration = Duration::from_secs(120);

/// What runs a group's operations on device tensors, and why.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backend {
    /// A library's name, or `host`.
    pub name: String,
    /// Why.
    pub reason: String,
}

/// A member's library, or why it has none.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Ability(Result<Box<Equipment>, TransportError>);

#[derive(Clone, Serialize, Deserialize)]
struct Equipment {
    library: String,
    version: String,
    device_id: String,
    host: HostMark,
    is_network_named: bool,
    /// Whether the member's fetches must use the transport of the library's name.
    is_asked: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Terms {
    backend: Backend,
    /// For a library: one for the user's operations, and one for objects.
    rendezvous: Option<[Vec<u8>; 2]>,
}

fn library() -> Result<&'static dyn CollectiveBackend, TransportError> {
    let device = Device::current();
    let backend = device.backend().ok_or("it has no accelerator")?;
    backend
        .collective_backend()
        .ok_or_else(|| format!("{} has no such library", device.kind()).into())
}

impl Ability {
    /// The socket keeps its mark in place.
    fn here(consent: &Consent) -> Result<(Self, Option<UnixDatagram>), BoxError> {
        let (host, socket) = HostMark::place()?;
        let equipment = library().and_then(|library| {
            let name = library.name();
            Ok(Box::new(Equipment {
                library: name.to_owned(),
                version: library.version().map_err(|cause| format!("{name}: {cause}"))?,
                device_id: Device::current().info().map_or("", |info| info.id()).to_owned(),
                host,
                is_network_named: consent.is_network_named,
                is_asked: consent
                    .transport
                    .as_ref()
                    .is_some_and(|it| it.eq_ignore_ascii_case(name)),
            }))
        });
        Ok((Self(equipment), Some(socket)))
    }
}

/// Each rank's equipment, if all can use one library together.
fn common(abilities: &[Ability]) -> Result<Vec<&Equipment>, TransportError> {
    let (mut all, mut devices) = (Vec::<&Equipment>::new(), FxHashMap::default());
    for (rank, Ability(ability)) in abilities.iter().enumerate() {
        all.push(ability.as_ref().map_err(|why| format!("rank {rank}: {why}"))?);
        let Equipment { library: name_0, version: version_0, .. } = all[0];
        let Equipment { library: name, version, device_id, .. } = all[rank];
        if (name, version) != (name_0, version_0) {
            return Err(format!(
                "rank 0 has {name_0} {version_0}, and rank {rank} {name} {version}"
            )
            .into());
        }
        if let Some(other) = devices.insert(device_id, rank) {
            return Err(
                format!("ranks {other} and {rank} share a device, which {name} refuses").into()
            );
        }
    }
    Ok(all)
}

/// A library's traffic is unencrypted, so it leaves a host only if the user has said that it may.
fn is_allowed(ranks: &[&Equipment], roster: &Roster) -> bool {
    ranks.iter().any(|rank| rank.is_asked)
        || ranks.iter().all(|rank| rank.is_network_named)
        // Hosts may have the same private address, and two nodes of one host may advertise others.
        || (ranks.iter().all(|rank| rank.host.is_here()) && !roster.spans_hosts(0))
}

/// The backend, and what the user should hear.
fn choose(
    abilities: &[Ability],
    roster: &Roster,
) -> Result<(Backend, Option<String>), TransportError> {
    let forced = roster.forced_backend.as_deref();
    let backend = |name: &str, reason: String| Backend { name: name.to_owned(), reason };
    let ranks = match (common(abilities), forced) {
        (_, Some(HOST)) => return Ok((backend(HOST, "forced".into()), None)),
        (Err(reason), None) => return Ok((backend(HOST, reason.into()), None)),
        (Err(reason), Some(forced)) => {
            return Err(format!("the backend {forced:?} cannot be used: {reason}").into());
        }
        (Ok(ranks), _) => ranks,
    };
    let Equipment { library: name, version, .. } = ranks[0];
    match forced {
        Some(forced) if name != forced => {
            Err(format!("there is no backend {forced:?}; these members have {HOST} and {name}")
                .into())
        }
        None if !is_allowed(&ranks, roster) => {
            let withheld = Withheld::Untrusted(name.clone());
            Ok((backend(HOST, withheld.reason()), withheld.advice()))
        }
        _ => Ok((backend(name, format!("every rank has {name} {version}")), None)),
    }
}

/// Every member's part. Rank 0's ends last.
pub(super) async fn join(group: &Arc<Membership>) -> Result<Backend> {
    let wait = Wait::new(&"forming the group", group.roster.timeout.max(LEAST_TIMEOUT));
    let forced = group.roster.forced_backend.as_deref();
    let consent = group.engine.consent.clone();
    let (ability, _mark) = match forced == Some(HOST) || Device::current().is_cpu() {
        true => (Ability(Err("it has no accelerator".into())), None),
        false => group.attend(&[], &wait, group.blocking(move || Ability::here(&consent))).await?,
    };

    let abilities = gather(group, 0, Word::Ability(ability), &wait).await?;
    if group.rank == 0 {
        let ability = |word| if let Word::Ability(ability) = word { Some(ability) } else { None };
        let abilities: Vec<_> = abilities.into_iter().filter_map(ability).collect();
        let (backend, advice) = choose(&abilities, &group.roster).map_err(GroupError::usage)?;
        if let Some(advice) = advice {
            group.engine.post.advise(advice);
        }
        let rendezvous = || {
            let (library, device) = (library()?, Device::current());
            Ok::<_, BoxError>([library.rendezvous(device)?, library.rendezvous(device)?])
        };
        let rendezvous = match backend.name == HOST {
            true => None,
            false => Some(group.attend(&[], &wait, group.blocking(rendezvous)).await?),
        };
        tell_all(group, 1, Word::Terms(Terms { backend, rendezvous }));
    }
    let Some(Word::Terms(plan)) =
        group.hear(&[0], Key::Forming(1), &wait).await?.pop().map(|h| h.word)
    else {
        unreachable!("rank 0 answers with a plan")
    };

    if let Some(rendezvous) = plan.rendezvous {
        let member = group.clone();
        let joined = group.blocking(move || Library::join(library()?, &member, &rendezvous));
        let library = group.attend(&[], &wait, joined).await?;
        group.library.get_or_init(|| library);
    }
    gather(group, 2, Word::Done, &wait).await?;
    if group.rank == 0 {
        tell_all(group, 3, Word::Done);
    }
    group.hear(&[0], Key::Forming(3), &wait).await?;

    group.backend.get_or_init(|| plan.backend.clone());
    if group.roster.is_default {
        let default = (group.roster.clone(), plan.backend.clone());
        let replaced = group.engine.table.lock().default.replace(default);
        if let Some(old) = replaced.and_then(|(roster, _)| group.engine.find(roster.id).ok()) {
            old.fail(GroupError::Destroyed);
        }
    }
    gather(group, 4, Word::Done, &wait).await?;
    Ok(plan.backend)
}

fn tell_all(group: &Membership, round: u8, word: Word) {
    group.say(&(0..group.size()).collect::<Vec<_>>(), Key::Forming(round), word);
}

/// Rank 0 gets every member's word, and the others get none.
async fn gather(group: &Membership, round: u8, word: Word, wait: &Wait<'_>) -> Result<Vec<Word>> {
    group.say(&[0], Key::Forming(round), word);
    let ranks: Vec<_> = (0..group.size()).filter(|_| group.rank == 0).collect();
    let heard = group.hear(&ranks, Key::Forming(round), wait).await?;
    Ok(heard.into_iter().map(|heard| heard.word).collect())
}
