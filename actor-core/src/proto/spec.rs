//! What callers and hosts know of an actor type: its lanes and its methods.
//!
//! A call names its method, since the caller may be another build. An actor's methods and user lanes
//! are numbered from its own on through those of each of its interfaces.

use std::iter::once;
use std::time::Duration;

use stayput_scheduler::Refusal;
use stayput_transports::link::Peer;

/// The method number of a constructor. Its result is the object that handles hold.
pub const CONSTRUCTOR: u32 = u32::MAX;

/// As a type's name it stands for any type, and as a method's one parameter for any arguments.
pub const ANY: &str = "*";

/// An actor type, or a trait that is the interface of some.
pub struct ActorSpec {
    /// Unique in the program.
    pub key: &'static str,
    /// The type's name.
    pub name: &'static str,
    /// A hash of its constructor's signature.
    pub constructor_id: u32,
    /// The default lane, then the user's.
    pub lanes: &'static [LaneSpec],
    /// Its own methods, by number.
    pub methods: &'static [MethodSpec],
    /// The traits that it serves.
    pub interfaces: &'static [fn() -> &'static ActorSpec],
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
pub struct MethodSpec {
    /// Its name. It is empty if `#[cfg]` leaves the method out.
    pub name: &'static str,
    /// That and its parameters' names, as in `add(amount,times)`.
    pub signature: &'static str,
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
    /// How many calls it takes at once, and for how long it waits for them.
    pub batch: Option<(usize, Duration)>,
}

impl MethodSpec {
    pub const CONSTRUCTOR: Self = Self {
        name: "new",
        signature: "",
        lane: 0,
        exclusive: true,
        transport: None,
        retries: 0,
        rebuilds: false,
        batch: None,
    };
}

/// A method of an actor's own, or of one of its interfaces.
#[derive(Clone, Copy)]
pub struct Method {
    pub number: u32,
    /// Among all the actor's lanes.
    pub lane: usize,
    pub spec: &'static MethodSpec,
}

impl Method {
    pub const CONSTRUCTOR: Self =
        Self { number: CONSTRUCTOR, lane: 0, spec: &MethodSpec::CONSTRUCTOR };
}

/// For each of a method's parameters, the position of its argument.
pub type Reordering = Option<Vec<usize>>;

impl ActorSpec {
    /// The name of this task's actor on a worker.
    pub fn task_name(&self, worker: &Peer) -> String {
        format!("{}@{}", self.name, worker.name)
    }

    /// Itself, then its interfaces.
    pub fn parts(&self) -> impl Iterator<Item = &Self> {
        once(self).chain(self.interfaces.iter().map(|spec| -> &Self { spec() }))
    }

    pub fn all_lanes(&self) -> impl Iterator<Item = &'static LaneSpec> {
        once(&self.lanes[0]).chain(self.parts().flat_map(|part| &part.lanes[1..]))
    }

    pub fn lane(&self, lane: usize) -> &'static LaneSpec {
        self.lanes.get(lane).or_else(|| self.all_lanes().nth(lane)).expect("a method has a lane")
    }

    fn find_by(&self, is_it: impl Fn(&MethodSpec) -> bool) -> Option<Method> {
        let (mut methods, mut lanes) = (0, 0);
        self.parts().find_map(|part| {
            let found = part.methods.iter().zip(methods..).find(|(spec, _)| is_it(spec));
            let lane = |spec: &MethodSpec| if spec.lane == 0 { 0 } else { lanes + spec.lane };
            let found = found.map(|(spec, number)| Method { number, lane: lane(spec), spec });
            (methods, lanes) = (methods + part.methods.len() as u32, lanes + part.lanes.len() - 1);
            found
        })
    }

    /// The method that a caller means. Parameters match by name, and those that only one side has a
    /// name for by position.
    pub fn find(&self, signature: &str) -> Result<(Method, Reordering), Refusal> {
        if let Some(method) = self.find_by(|method| method.signature == signature) {
            return Ok((method, None));
        }
        let (name, theirs) = parse(signature);
        let method = self.find_by(|method| method.name == name);
        let method = method.ok_or_else(|| format!("has no method `{name}` in its build"))?;
        let (_, ours) = parse(method.spec.signature);
        if ours == [ANY] {
            return Ok((method, None));
        }
        let place = |(at, name)| theirs.iter().position(|other| other == name).unwrap_or(at);
        let order = Vec::from_iter(ours.iter().enumerate().map(place));
        if ours.len() == theirs.len() && (0..order.len()).all(|at| order.contains(&at)) {
            return Ok((method, Some(order)));
        }
        Err(format!("has `{}` where the caller has `{signature}`", method.spec.signature).into())
    }

    /// Calls name no trait, so a name must stand for one method.
    pub fn check_names(&self) -> Result<(), Refusal> {
        let methods =
            || self.parts().flat_map(|part| part.methods).filter(|it| !it.name.is_empty());
        let is_twice =
            |it: &&MethodSpec| methods().filter(|other| other.name == it.name).count() > 1;
        match methods().filter(|_| !self.interfaces.is_empty()).find(is_twice) {
            Some(it) => Err(format!("it has two methods `{}`; rename one", it.name).into()),
            None => Ok(()),
        }
    }
}

/// The name of a method, and those of its parameters.
pub fn parse(signature: &str) -> (&str, Vec<&str>) {
    let mut names = signature.split(['(', ',', ')']).filter(|name| !name.is_empty());
    (names.next().unwrap_or_default(), names.collect())
}
