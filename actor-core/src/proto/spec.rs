//! What callers and hosts know of an actor type: its lanes and its methods.

use stayput_scheduler::Refusal;
use stayput_transports::link::Peer;

/// The method number of a constructor. Its result is the object that handles hold.
pub const CONSTRUCTOR: u32 = u32::MAX;

/// An actor type.
pub struct ActorSpec {
    /// Unique in the program.
    pub key: &'static str,
    /// The type's name.
    pub name: &'static str,
    /// A line for the type and its lanes, then one for each method with its types.
    pub interface: &'static str,
    /// A hash of that.
    pub interface_id: u32,
    /// The default lane, then the user's.
    pub lanes: &'static [LaneSpec],
    /// The methods, by number.
    pub methods: &'static [MethodSpec],
    /// Whether it has an `on_stop` hook.
    pub has_stop_hook: bool,
}

/// One lane of an actor type.
pub struct LaneSpec {
    /// Its name.
    pub name: &'static str,
    /// How many calls run at once.
    pub limit: usize,
    /// On at most how many threads.
    pub threads: usize,
    /// Whether each caller's calls start in order.
    pub ordered: bool,
}

/// One method of an actor type.
#[derive(Clone, Copy)]
pub struct MethodSpec {
    /// Its name.
    pub name: &'static str,
    /// Its lane's position.
    pub lane: usize,
    /// Whether it takes `&mut self`.
    pub exclusive: bool,
    /// The only transport for its arguments and its result.
    pub transport: Option<&'static str>,
    /// How often a call is sent again after its process's death.
    pub retries: u32,
    /// Whether it is run again for a result that is lost.
    pub rebuilds: bool,
}

impl MethodSpec {
    pub const CONSTRUCTOR: Self = Self {
        name: "new",
        lane: 0,
        exclusive: true,
        transport: None,
        retries: 0,
        rebuilds: false,
    };
}

impl ActorSpec {
    /// The name of this task's actor on a worker.
    pub fn task_name(&self, worker: &Peer) -> String {
        format!("{}@{}", self.name, worker.name)
    }

    /// The first difference from another program's idea of this actor, if there is one.
    pub fn compare(&self, interface: &str) -> Result<(), Refusal> {
        let (ours, theirs) =
            (self.interface.lines().chain(["no more"]), interface.lines().chain(["no more"]));
        match ours.zip(theirs).find(|(ours, theirs)| ours != theirs) {
            Some((ours, theirs)) => {
                Err(format!("it has `{ours}` where the caller has `{theirs}`").into())
            }
            None => Ok(()),
        }
    }

    pub fn method(&self, number: u32) -> Option<MethodSpec> {
        match number {
            CONSTRUCTOR => Some(MethodSpec::CONSTRUCTOR),
            _ => self.methods.get(number as usize).copied(),
        }
    }
}
