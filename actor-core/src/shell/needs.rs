//! What an actor, a task or a bundle needs, as the head is asked for it.

use std::collections::BTreeMap;
use std::sync::Arc;

use stayput_gpu_objects::{Device, Kind};
use stayput_scheduler::placement::{Demand, ReservationId};
use stayput_scheduler::{Claim, Place, Refusal};

use super::alike::{Last, share};
use super::slot::Slot;

pub const CPU: &str = "cpu";
pub const MEMORY: &str = "memory";

#[derive(Clone, Default, PartialEq)]
pub struct Requirements {
    /// The last amount of each counts.
    pub resources: Vec<(String, f64)>,
    pub accelerators: Vec<(String, f64)>,
    pub labels: BTreeMap<String, String>,
    pub placement: Option<Placement>,
    /// Whether a task leaves its thread free while it waits.
    pub is_async: bool,
    /// Whether a task may be its worker's last, which only the head then knows.
    pub may_be_last: bool,
}

#[derive(Clone)]
pub enum Placement {
    Fixed(Place),
    Near(Arc<Slot>),
    /// A placement group with its token, and perhaps one of its bundles.
    Bundle((ReservationId, Arc<Slot>), Option<usize>),
}

/// Those that hold an object are equal to none.
impl PartialEq for Placement {
    fn eq(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Fixed(a), Self::Fixed(b)) if a == b)
    }
}

impl Requirements {
    pub fn shared(self) -> Arc<Self> {
        thread_local!(static LAST: Last<Requirements> = Last::default());
        share(&LAST, self)
    }

    fn holds_object(&self) -> bool {
        matches!(self.placement, Some(Placement::Near(_) | Placement::Bundle(..)))
    }

    /// Lets go of the object or the placement group that it is placed by.
    pub fn loosen(self: &mut Arc<Self>) {
        if self.holds_object() {
            Arc::make_mut(self).placement = None;
        }
    }

    pub fn is_empty(&self) -> bool {
        let asks_for_nothing = self.resources.is_empty() && self.accelerators.is_empty();
        asks_for_nothing && self.labels.is_empty() && self.placement.is_none()
    }

    /// It has the one kind of accelerator that was asked for, with the last amount given for it.
    pub fn demand(&self) -> Result<Demand, Refusal> {
        let mut amounts = BTreeMap::new();
        for (name, amount) in &self.accelerators {
            Demand { accelerator: Some((name.clone(), *amount)), ..Demand::default() }.check()?;
            if !name.eq_ignore_ascii_case(Device::CPU.kind()) {
                amounts.insert(Kind::find(name)?.name().to_owned(), *amount);
            }
        }
        let mut needed = amounts.into_iter().filter(|(_, amount)| *amount != 0.0);
        let accelerator = needed.next();
        if let Some(((a, _), (b, _))) = accelerator.as_ref().zip(needed.next()) {
            return Err(
                format!("it asked for both {a} and {b}; an actor has one kind of device").into()
            );
        }
        let resources = self.resources.iter().cloned().collect();
        let demand = Demand { resources, accelerator, labels: self.labels.clone() };
        demand.check().map(|()| demand)
    }

    pub async fn claim(&self, label: &str) -> Result<Claim, Refusal> {
        let demand = self.demand()?;
        let kind = demand.accelerator.as_ref().and_then(|(kind, _)| Kind::find(kind).ok());
        let place = match &self.placement {
            None => Place::Any,
            Some(Placement::Fixed(place)) => place.clone(),
            Some(Placement::Near(slot)) => Place::Near(slot.home().await.1),
            Some(Placement::Bundle(group, bundle)) => Place::Bundle(group.0, *bundle),
        };
        let visibility_variable = kind.map(|kind| kind.backend().visibility_variable().to_owned());
        Ok(Claim { label: label.to_owned(), demand, place, visibility_variable })
    }
}
