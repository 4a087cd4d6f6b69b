//! Amounts in fixed point: what is asked, and what is free in one node or bundle.
//!
//! A fraction is a share of one device, never of two. Nothing enforces it: it only decides who
//! shares with whom.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::Unavailable;

use super::types::{Capacity, Demand};
use crate::Refusal;

/// A count of ten-thousandths.
pub(super) type Parts = i128;

/// The parts of one unit. Amounts round down, so three thirds fit.
pub(super) const WHOLE: Parts = 10_000;
pub(crate) const CPU: &str = "cpu";
const AMOUNT_LIMIT: f64 = 1e18;
const NAME_LIMIT_BYTES: usize = 255;

fn to_parts(amount: f64) -> Parts {
    let amount = amount.clamp(0.0, AMOUNT_LIMIT);
    // The slack keeps a decimal such as 0.57, which a float holds as a little less, whole.
    amount as Parts * WHOLE + (amount.fract() * WHOLE as f64 + 1e-4) as Parts
}

pub(super) fn to_amount(parts: Parts) -> f64 {
    match parts % WHOLE {
        0 => (parts / WHOLE) as f64,
        _ => parts as f64 / WHOLE as f64,
    }
}

fn check_name(what: &str, name: &str) -> Result<(), Refusal> {
    if name.len() > NAME_LIMIT_BYTES {
        return Err(
            format!("a {what} has {} bytes; use at most {NAME_LIMIT_BYTES}", name.len()).into()
        );
    }
    if name.is_empty() || name.trim() != name || name.contains(char::is_control) {
        return Err(
            format!("{name:?} is no {what}: use printable text with no space at its ends").into()
        );
    }
    Ok(())
}

/// A fraction of one device, or a number of whole ones.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Share {
    pub kind: String,
    pub count: usize,
    pub parts_of_each: Parts,
}

impl Share {
    fn new(kind: &str, amount: f64) -> Result<Option<Self>, Refusal> {
        check_name("kind of device", kind)?;
        let (count, parts_of_each) = match amount {
            0.0 => return Ok(None),
            0.0..1.0 if to_parts(amount) > 0 => (1, to_parts(amount)),
            1.0.. if amount.fract() == 0.0 => (amount as usize, WHOLE),
            _ => {
                return Err(format!(
                    "{amount} is no amount of devices: ask for a whole number, or for 0.0001 to 1"
                )
                .into());
            }
        };
        Ok(Some(Self { kind: kind.to_owned(), count, parts_of_each }))
    }
}

/// A [`Demand`] that was checked, without its zeros.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Need {
    // The order of the fields makes devices count most when bundles are sorted by size.
    pub share: Option<Share>,
    pub resources: BTreeMap<String, Parts>,
    pub labels: BTreeMap<String, String>,
}

impl Need {
    pub fn new(demand: &Demand) -> Result<Self, Refusal> {
        let mut resources = BTreeMap::new();
        for (name, &amount) in &demand.resources {
            check_name("name of a resource", name)?;
            if amount == 0.0 {
                continue;
            }
            if to_parts(amount) == 0 || amount > AMOUNT_LIMIT {
                return Err(format!(
                    "{amount:?} is no amount of {name}: ask for 0, or for 0.0001 to {AMOUNT_LIMIT:e}"
                ).into());
            }
            resources.insert(name.clone(), to_parts(amount));
        }
        for (key, value) in &demand.labels {
            check_name("name of a label", key)?;
            if !value.is_empty() {
                check_name("value of a label", value)?;
            }
        }
        let share = match &demand.accelerator {
            Some((kind, amount)) => Share::new(kind, *amount)?,
            None => None,
        };
        Ok(Self { share, resources, labels: demand.labels.clone() })
    }

    pub fn to_demand(&self) -> Demand {
        let devices = |share: &Share| to_amount(share.count as Parts * share.parts_of_each);
        Demand {
            resources: self.resources.iter().map(|(k, v)| (k.clone(), to_amount(*v))).collect(),
            accelerator: self.share.as_ref().map(|share| (share.kind.clone(), devices(share))),
            labels: self.labels.clone(),
        }
    }

    /// Whether an empty bundle of that size has room for this.
    pub fn is_within(&self, bundle: &Self) -> bool {
        let covers = |own: &Share, other: &Share| {
            own.kind == other.kind
                && own.count <= other.count
                && own.parts_of_each <= other.parts_of_each
        };
        self.resources.iter().all(|(name, parts)| bundle.resources.get(name) >= Some(parts))
            && (self.share.as_ref())
                .is_none_or(|own| bundle.share.as_ref().is_some_and(|other| covers(own, other)))
    }

    pub fn competes_with(&self, other: &Self) -> bool {
        self.resources.keys().any(|name| other.resources.contains_key(name))
            || matches!((&self.share, &other.share), (Some(a), Some(b)) if a.kind == b.kind)
    }
}

/// Amounts of resources, and of each device.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Room {
    pub resources: BTreeMap<String, Parts>,
    pub devices: BTreeMap<String, Vec<(String, Parts)>>,
}

impl Room {
    pub fn of_node(capacity: &Capacity) -> Self {
        let whole = |ids: &Result<Vec<String>, Unavailable>| {
            let mut seen = BTreeSet::new();
            let distinct = ids.iter().flatten().filter(|id| seen.insert(*id));
            distinct.map(|id| (id.clone(), WHOLE)).collect()
        };
        Self {
            resources: capacity.resources.iter().map(|(k, v)| (k.clone(), to_parts(*v))).collect(),
            devices: capacity.devices.iter().map(|(k, ids)| (k.clone(), whole(ids))).collect(),
        }
    }

    pub fn of_bundle(need: &Need, ids: &[String]) -> Self {
        let devices = need.share.iter().map(|share| {
            (share.kind.clone(), ids.iter().map(|id| (id.clone(), share.parts_of_each)).collect())
        });
        Self { resources: need.resources.clone(), devices: devices.collect() }
    }

    /// The devices that have room for their part of `share`.
    pub fn roomy(&self, share: &Share) -> impl Iterator<Item = &(String, Parts)> {
        let devices = self.devices.get(&share.kind).into_iter().flatten();
        devices.filter(|(_, free)| *free >= share.parts_of_each)
    }

    /// Labels are the node's matter, and are not looked at.
    pub fn fits(&self, need: &Need) -> bool {
        need.resources.iter().all(|(name, parts)| self.resources.get(name) >= Some(parts))
            && need.share.as_ref().is_none_or(|share| self.roomy(share).count() >= share.count)
    }

    /// Takes what fits, from the fullest devices that have room, which keeps others whole.
    pub fn take(&mut self, need: &Need) -> Vec<String> {
        debug_assert!(self.fits(need), "invariant 1");
        let ids = need.share.as_ref().map_or_else(Vec::new, |share| {
            let mut roomy: Vec<_> = self.roomy(share).collect();
            roomy.sort_by_key(|(_, free)| *free);
            roomy.iter().take(share.count).map(|(id, _)| id.clone()).collect()
        });
        self.charge(need, &ids);
        ids
    }

    /// Takes from these very devices, whether or not there is room.
    pub fn charge(&mut self, need: &Need, ids: &[String]) {
        self.add(need, ids, -1);
    }

    pub fn give_back(&mut self, need: &Need, ids: &[String]) {
        self.add(need, ids, 1);
    }

    pub fn add_cpu(&mut self, parts: Parts) {
        if let Some(free) = self.resources.get_mut(CPU) {
            *free += parts;
        }
    }

    fn add(&mut self, need: &Need, ids: &[String], sign: Parts) {
        for (name, parts) in &need.resources {
            if let Some(free) = self.resources.get_mut(name) {
                *free += sign * parts;
            }
        }
        let Some(share) = &need.share else { return };
        for (id, free) in self.devices.get_mut(&share.kind).into_iter().flatten() {
            if ids.contains(id) {
                *free += sign * share.parts_of_each;
            }
        }
    }
}
