//! The caller's side of actors and tasks: starting them, and making calls.
//!
//! A Python callee takes any arguments. A Python caller's first is a *header*, which says what the others
//! are. A call with none is from Rust, and has only positional arguments.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use stayput::Yield;
use stayput_actor_core::driver::{self, ActorSpec, AnyActor, Arguments, RawHandle};
use stayput_library::python::Outline;

use crate::cluster::Needs;
use crate::errors::OrRaise;
use crate::refs::ObjectRef;
use crate::sending::{Reader, Sent};
use crate::streams::Stream;
use crate::value::Value;
use crate::waiting::wait_for;

/// A header is a list of this and the rest.
pub const HEADER: &str = "\0call";

type Objects<'py> = Vec<Bound<'py, PyAny>>;

/// With no header they are for a Rust actor.
fn arguments(
    header: Option<&Bound<'_, PyAny>>,
    objects: &[Bound<'_, PyAny>],
) -> PyResult<Arguments> {
    let (mut arguments, mut reader) = (Arguments::default(), Reader::Rust);
    if let Some(header) = header {
        reader = Reader::Python;
        let header = [Sent::Carried(Value::Text(HEADER.into())), Sent::new(header, reader)?];
        arguments = arguments.with::<Vec<Sent>>(&header);
    }
    objects.iter().try_fold(arguments, |arguments, object| {
        Ok(match object.cast_exact::<ObjectRef>() {
            Ok(object) => arguments.with::<Value>(object.get().claim()),
            Err(_) => arguments.with::<Sent>(Sent::new(object, reader)?),
        })
    })
}

/// A ref, or for a generator a stream, whose other end is the call's last argument.
fn submit<'py>(
    py: Python<'py>,
    arguments: Arguments,
    is_stream: bool,
    call: impl FnOnce(Arguments) -> stayput::ObjectRef<Value>,
) -> PyResult<Bound<'py, PyAny>> {
    let sent = |call| driver::overflow(&call).map_or(Ok(call), Err).or_raise();
    if !is_stream {
        return ObjectRef::of_call(sent(call(arguments))?).into_bound_py_any(py);
    }
    let (items, call) =
        driver::stream(|end| call(arguments.with::<Yield<Value>>(end))).or_raise()?;
    Stream::new(py, items, ObjectRef::new(sent(call)?))?.into_bound_py_any(py)
}

/// What a caller knows of one method.
#[pyclass(frozen, module = "stayput._native")]
pub struct Method {
    spec: &'static ActorSpec,
    /// Whether a call holds up later ones also while a ref among its arguments is unfinished.
    is_ordered: bool,
}

#[pymethods]
impl Method {
    /// `signature` is the name and the parameters' names, as in `add(amount,times)`.
    #[new]
    fn new(signature: &str, retries: u32, is_ordered: bool) -> Self {
        Self { spec: Outline::of_call(signature, retries).spec(), is_ordered }
    }
}

/// A function that runs on any worker.
#[pyclass(frozen, module = "stayput._native")]
pub struct Task(&'static ActorSpec);

#[pymethods]
impl Task {
    #[new]
    fn new(name: String, retries: u32) -> Self {
        Self(Outline::of_task(name, retries).spec())
    }

    fn call<'py>(
        &self,
        needs: &Needs,
        header: &Bound<'py, PyAny>,
        objects: Objects<'py>,
        is_stream: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let call = |arguments| driver::run_task(self.0, needs.0.clone(), arguments);
        submit(header.py(), arguments(Some(header), &objects)?, is_stream, call)
    }
}

/// The options of a spawn, as attributes.
#[derive(FromPyObject)]
struct Options<'py> {
    type_name: String,
    /// Each with its limit and its threads.
    lanes: Vec<(String, usize, usize)>,
    /// Each with its lane's position.
    methods: Vec<(String, usize)>,
    needs: Bound<'py, Needs>,
    env: Vec<(String, String)>,
    name: Option<String>,
    namespace: Option<String>,
    get_if_exists: bool,
    is_detached: bool,
    max_restarts: u32,
    mailbox_limit: usize,
    has_stop_hook: bool,
}

/// Any actor, of Python's or of Rust's.
#[pyclass(frozen, eq, hash, module = "stayput._native")]
#[derive(PartialEq, Hash)]
pub struct Handle(pub RawHandle);

impl Handle {
    pub fn actor(&self) -> AnyActor {
        AnyActor(self.0.clone())
    }
}

#[pymethods]
impl Handle {
    /// It does not wait for the actor to be placed or constructed.
    #[staticmethod]
    fn spawn(
        options: Options<'_>,
        header: &Bound<'_, PyAny>,
        objects: Objects<'_>,
    ) -> PyResult<Self> {
        let Options { type_name, lanes, methods, needs, env, name, namespace, .. } = options;
        let mut outline = Outline::of_actor(type_name, lanes, methods);
        outline.has_stop_hook = options.has_stop_hook;
        let mut spawn =
            driver::spawn_as(outline.spec(), arguments(Some(header), &objects)?, |it| it);
        spawn = driver::at_once(spawn, needs.get().0.clone());
        spawn = spawn.max_restarts(options.max_restarts).mailbox_limit(options.mailbox_limit);
        spawn = env.into_iter().fold(spawn, |spawn, (name, value)| spawn.env(name, value));
        spawn = namespace.into_iter().fold(spawn, |spawn, namespace| spawn.namespace(namespace));
        spawn = match name {
            Some(name) if options.get_if_exists => spawn.get_or_create(name),
            Some(name) => spawn.name(name),
            None => spawn,
        };
        let spawn = if options.is_detached { spawn.detached() } else { spawn };
        wait_for(header.py(), spawn)?.map(Self).or_raise()
    }

    fn call<'py>(
        &self,
        py: Python<'py>,
        method: &Method,
        header: Option<&Bound<'py, PyAny>>,
        objects: Objects<'py>,
        is_stream: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let is_unfinished = |object: &Bound<'_, PyAny>| {
            object.cast_exact::<ObjectRef>().is_ok_and(|it| !it.get().is_finished())
        };
        let is_unordered = !method.is_ordered && objects.iter().any(is_unfinished);
        submit(py, arguments(header, &objects)?, is_stream, |all| {
            self.0.send(method.spec, 0, all, is_unordered)
        })
    }

    /// Ends its process. With `may_restart` that counts as a crash.
    fn kill(&self, py: Python<'_>, may_restart: bool) -> PyResult<()> {
        let actor = self.actor();
        match may_restart {
            // One that is not running has nothing to end.
            true => wait_for(py, stayput::chaos::Process::of(&actor).crash()).map(drop),
            false => wait_for(py, stayput::kill(&actor)),
        }
    }

    /// Has it stop once its calls have run, and does not wait.
    fn stop(&self) {
        driver::begin_to_stop(&self.0);
    }

    /// Its name in the commands and the dashboard.
    #[getter]
    fn name(&self) -> String {
        format!("{:?}", self.0)
    }

    #[getter]
    fn id(&self) -> String {
        driver::actor_id(&self.0).to_string()
    }
}

#[pyfunction]
pub fn actor_named(py: Python<'_>, namespace: &str, name: &str) -> PyResult<Option<Handle>> {
    let found = wait_for(py, stayput::named_in::<AnyActor>(namespace, name))?.or_raise()?;
    Ok(found.map(|actor| Handle(actor.0)))
}

/// Each with its namespace first.
#[pyfunction]
pub fn actor_names(py: Python<'_>) -> PyResult<Vec<(String, String)>> {
    wait_for(py, driver::names())?.or_raise()
}

#[pyfunction]
pub fn this_actor() -> PyResult<Handle> {
    stayput::this::<AnyActor>().map(|actor| Handle(actor.0)).or_raise()
}
