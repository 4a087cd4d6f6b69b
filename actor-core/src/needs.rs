//! What an actor, a task or a bundle needs, and where it may go.

use std::collections::BTreeMap;
use std::sync::Arc;

use stayput_gpu_objects::{Device, Kind};
use stayput_scheduler::placement::Demand;
use stayput_scheduler::{Claim, Place};

use crate::PlacementGroup;
use crate::slot::Slot;

pub(crate) const CPU: &str = "cpu";
pub(crate) const MEMORY: &str = "memory";

/// The resources that a task or a bundle takes, and where a task may go. A [`Spawn`](crate::Spawn)
/// has the same options.
///
/// Resources only decide what runs where. None is a limit on what a process can use.
#[derive(Clone, Default)]
#[must_use]
pub struct Needs {
    pub(crate) resources: BTreeMap<String, f64>,
    pub(crate) accelerators: Vec<(String, f64)>,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) placement: Option<Placement>,
}

#[derive(Clone)]
pub(crate) enum Placement {
    Fixed(Place),
    Near(Arc<Slot>),
    Bundle(PlacementGroup, Option<usize>),
}

/// The options of [`Needs`], for a type that has a `needs_mut`.
macro_rules! needs_options {
    () => {
        /// Reserves CPUs. An actor reserves none by default, and a task one.
        pub fn cpus(self, amount: f64) -> Self {
            self.resource($crate::needs::CPU, amount)
        }

        /// Reserves host memory.
        pub fn memory_bytes(self, bytes: u64) -> Self {
            self.resource($crate::needs::MEMORY, bytes as f64)
        }

        /// Reserves some of a resource that nodes declare with `--resources`.
        pub fn resource(mut self, name: impl Into<String>, amount: f64) -> Self {
            self.needs_mut().resources.insert(name.into(), amount);
            self
        }

        /// Takes a whole number of GPUs, or a fraction of one that is shared with others.
        ///
        /// The process sees those alone, and the first is its
        /// [`Device::current`](stayput_gpu_objects::Device::current).
        pub fn gpus(self, amount: f64) -> Self {
            self.accelerator(stayput_gpu_objects::cuda::KIND, amount)
        }

        /// Like [`gpus`](Self::gpus), for any kind of device, by its name or its resource name.
        /// `cpu` asks for nothing, so a program can pass its user's choice on.
        pub fn accelerator(mut self, kind: impl Into<String>, amount: f64) -> Self {
            self.needs_mut().accelerators.push((kind.into(), amount));
            self
        }

        /// Allows only nodes that have this label, which they declare with `--labels`.
        pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
            self.needs_mut().labels.insert(key.into(), value.into());
            self
        }

        /// Allows only the node with this name. Of this and the options below, the last counts.
        pub fn on_node(self, name: impl Into<String>) -> Self {
            self.place($crate::needs::Placement::Fixed(stayput_scheduler::Place::OnNode(
                name.into(),
            )))
        }

        /// Prefers the nodes with the fewest others of this type, or this task, that asked for it.
        pub fn spread(self) -> Self {
            self.place($crate::needs::Placement::Fixed(stayput_scheduler::Place::Spread))
        }

        /// Waits for an object to be finished, and prefers the node that has it.
        pub fn near<T>(self, object: &$crate::ObjectRef<T>) -> Self {
            self.place($crate::needs::Placement::Near(object.slot.clone()))
        }

        /// Allows any node but an actor's.
        pub fn away_from(self, actor: &impl $crate::ActorHandle) -> Self {
            let process = actor.__raw().slot.keeper.id;
            self.place($crate::needs::Placement::Fixed(stayput_scheduler::Place::AwayFrom(process)))
        }

        /// Takes its resources from any bundle of a placement group.
        pub fn in_group(self, group: &$crate::PlacementGroup) -> Self {
            self.place($crate::needs::Placement::Bundle(group.clone(), None))
        }

        /// Takes its resources from the bundle at this position.
        pub fn in_bundle(self, group: &$crate::PlacementGroup, bundle: usize) -> Self {
            self.place($crate::needs::Placement::Bundle(group.clone(), Some(bundle)))
        }

        fn place(mut self, placement: $crate::needs::Placement) -> Self {
            self.needs_mut().placement = Some(placement);
            self
        }
    };
}

pub(crate) use needs_options;

impl Needs {
    /// Nothing, anywhere.
    pub fn new() -> Self {
        Self::default()
    }

    needs_options!();

    fn needs_mut(&mut self) -> &mut Self {
        self
    }

    /// Lets go of the object or the placement group that it is placed by.
    pub(crate) fn loosen(&mut self) {
        self.placement.take_if(|placement| !matches!(placement, Placement::Fixed(_)));
    }

    pub(crate) fn is_empty(&self) -> bool {
        let asks_for_nothing = self.resources.is_empty() && self.accelerators.is_empty();
        asks_for_nothing && self.labels.is_empty() && self.placement.is_none()
    }

    /// It has the one kind of accelerator that was asked for, with the last amount given for it.
    pub(crate) fn demand(&self) -> Result<Demand, String> {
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
            return Err(format!("it asked for both {a} and {b}; an actor has one kind of device"));
        }
        let demand =
            Demand { resources: self.resources.clone(), accelerator, labels: self.labels.clone() };
        demand.check().map(|()| demand)
    }

    pub(crate) async fn claim(&self, label: &str) -> Result<Claim, String> {
        let demand = self.demand()?;
        let kind = demand.accelerator.as_ref().and_then(|(kind, _)| Kind::find(kind).ok());
        let place = match &self.placement {
            None => Place::Any,
            Some(Placement::Fixed(place)) => place.clone(),
            Some(Placement::Near(slot)) => Place::Near(slot.home().await.1),
            Some(Placement::Bundle(group, bundle)) => Place::Bundle(group.id(), *bundle),
        };
        let visibility_variable = kind.map(|kind| kind.backend().visibility_variable().to_owned());
        Ok(Claim { label: label.to_owned(), demand, place, visibility_variable })
    }
}

impl std::fmt::Debug for Needs {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "Needs({})",
            self.demand().map_or_else(|fault| fault, |demand| demand.to_string())
        )
    }
}
