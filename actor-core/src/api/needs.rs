//! What an actor, a task or a bundle needs, and where it may go.

use crate::shell::needs::Requirements;

/// The resources that a task or a bundle takes, and where a task may go. A [`Spawn`](crate::Spawn)
/// has the same options.
///
/// Resources only decide what runs where. None is a limit on what a process can use.
#[derive(Clone, Default)]
#[must_use]
pub struct Needs(pub(crate) Requirements);

/// The options of [`Needs`], for a type that has a `needs_mut`.
macro_rules! needs_options {
    () => {
        /// Reserves CPUs. An actor reserves none by default, and a task one.
        pub fn cpus(self, amount: f64) -> Self {
            self.resource($crate::shell::needs::CPU, amount)
        }

        /// Reserves host memory.
        pub fn memory_bytes(self, bytes: u64) -> Self {
            self.resource($crate::shell::needs::MEMORY, bytes as f64)
        }

        /// Reserves some of a resource that nodes declare with `--resources`.
        pub fn resource(mut self, name: impl Into<String>, amount: f64) -> Self {
            self.needs_mut().resources.push((name.into(), amount));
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
            self.place($crate::shell::needs::Placement::Fixed(stayput_scheduler::Place::OnNode(
                name.into(),
            )))
        }

        /// Prefers the nodes with the fewest others of this type, or this task, that asked for it.
        pub fn spread(self) -> Self {
            self.place($crate::shell::needs::Placement::Fixed(stayput_scheduler::Place::Spread))
        }

        /// Waits for an object to be finished, and prefers the node that has it.
        pub fn near<T>(self, object: &$crate::ObjectRef<T>) -> Self {
            self.place($crate::shell::needs::Placement::Near(object.slot.clone()))
        }

        /// Allows any node but an actor's.
        pub fn away_from(self, actor: &impl $crate::ActorHandle) -> Self {
            let process = actor.__raw().slot.keeper.id;
            self.place($crate::shell::needs::Placement::Fixed(stayput_scheduler::Place::AwayFrom(
                process,
            )))
        }

        /// Takes its resources from any bundle of a placement group.
        pub fn in_group(self, group: &$crate::PlacementGroup) -> Self {
            self.place($crate::shell::needs::Placement::Bundle(group.reservation(), None))
        }

        /// Takes its resources from the bundle at this position.
        pub fn in_bundle(self, group: &$crate::PlacementGroup, bundle: usize) -> Self {
            self.place($crate::shell::needs::Placement::Bundle(group.reservation(), Some(bundle)))
        }

        fn place(mut self, placement: $crate::shell::needs::Placement) -> Self {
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

    fn needs_mut(&mut self) -> &mut Requirements {
        &mut self.0
    }
}

impl std::fmt::Debug for Needs {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "Needs({})",
            self.0.demand().map_or_else(String::from, |demand| demand.to_string())
        )
    }
}
