//! Actor types that are written in Python.
//!
//! Such a type's key is its whole *outline*, so a worker can host it before it has run any Python.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use stayput_actor_core::driver::{ActorSpec, Arguments, LaneSpec, MethodSpec, spawn_as};
use stayput_actor_core::internal::PYTHON_WORKER;
use stayput_actor_core::{ActorHandle, Spawn};

/// The start of a key. Keys are stored with restartable actors, so it has a version.
const PREFIX: &str = "python-v1:";
/// The method by which a Python caller learns of an actor's others. It is never behind them.
const DESCRIBE: &str = "__describe__";

/// Starts an instance of a Python class, which is named as in `"package.module:Class"`.
///
/// `H` is the handle of a `#[stayput::interface]` that
/// lists the methods to be called. They run one at a time. `arguments` are the constructor's: a tuple by
/// position, a struct or a map by name, or `()`.
///
/// The worker is the `python3` on its `PATH`, which must have Stayput's package and find the module.
pub fn spawn<H: ActorHandle>(class: &str, arguments: impl Serialize) -> Spawn<H> {
    let methods =
        H::__spec().parts().flat_map(|part| part.methods).filter(|it| !it.name.is_empty());
    let methods = methods.map(|method| (method.name.to_owned(), 0)).collect();
    let outline =
        Outline::of_actor(H::__spec().name.into(), vec![("default".into(), 1, 1)], methods);
    let arguments = Arguments::default().with::<String>(class).with(arguments);
    spawn_as(outline.spec(), arguments, H::__from_raw).env(PYTHON_WORKER, "1")
}

/// A class's, or a function's, lanes and methods.
#[doc(hidden)]
#[derive(Serialize, Deserialize)]
pub struct Outline {
    name: String,
    /// Each with how many calls it runs at once, and on how many threads. The first is the main thread.
    lanes: Vec<(String, usize, usize)>,
    /// Each signature with its lane's position.
    methods: Vec<(String, usize)>,
    retries: u32,
    pub is_actor: bool,
    /// Whether the end of its job waits for it to stop.
    pub has_stop_hook: bool,
}

impl Outline {
    /// `methods` has names. Each takes any arguments.
    pub fn of_actor(
        name: String,
        mut lanes: Vec<(String, usize, usize)>,
        mut methods: Vec<(String, usize)>,
    ) -> Self {
        methods.push((DESCRIBE.into(), lanes.len()));
        lanes.push((DESCRIBE.into(), 1, 1));
        methods.iter_mut().for_each(|method| method.0 += "(*)");
        Self { name, lanes, methods, retries: 0, is_actor: true, has_stop_hook: false }
    }

    pub fn of_task(name: String, retries: u32) -> Self {
        Self { name, ..Self::of_call("run(*)", retries) }
    }

    /// All that a caller needs to know to call one method of any actor.
    pub fn of_call(signature: &str, retries: u32) -> Self {
        let (lanes, methods) = (vec![("default".into(), 1, 1)], vec![(signature.into(), 0)]);
        Self { name: String::new(), lanes, methods, retries, is_actor: false, has_stop_hook: false }
    }

    pub fn from_key(key: &str) -> Option<Self> {
        let outline: Self = serde_json::from_str(key.strip_prefix(PREFIX)?).ok()?;
        let has_lanes = outline.methods.iter().all(|method| method.1 < outline.lanes.len());
        (has_lanes && !outline.lanes.is_empty()).then_some(outline)
    }

    /// Equal outlines give the same one, which is never freed.
    pub fn spec(self) -> &'static ActorSpec {
        static MADE: Mutex<BTreeMap<String, &ActorSpec>> = Mutex::new(BTreeMap::new());
        let key = PREFIX.to_owned() + &serde_json::to_string(&self).expect("it is plain data");
        let Self { name, lanes, methods, retries, has_stop_hook, .. } = self;
        let lane = |(name, limit, threads): (String, _, _)| LaneSpec {
            name: name.leak(),
            limit,
            threads,
            ordered: true,
        };
        let method = |(signature, lane): (String, _)| {
            let signature = &*signature.leak();
            let name = signature.split('(').next().unwrap_or_default();
            MethodSpec {
                name,
                signature,
                lane,
                exclusive: false,
                retries,
                rebuilds: retries > 0,
                ..MethodSpec::CONSTRUCTOR
            }
        };
        MADE.lock().entry(key).or_insert_with_key(|key| {
            Box::leak(Box::new(ActorSpec {
                key: key.clone().leak(),
                name: name.leak(),
                constructor_id: 0,
                lanes: Vec::from_iter(lanes.into_iter().map(lane)).leak(),
                methods: Vec::from_iter(methods.into_iter().map(method)).leak(),
                interfaces: &[],
                has_stop_hook,
            }))
        })
    }
}
