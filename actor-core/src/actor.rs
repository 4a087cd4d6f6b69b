//! What `#[stayput::actor]` tells the runtime about a type, and how the runtime runs its methods.

use std::error::Error as StdError;
use std::future::Future;
use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::Arc;

use futures::future::LocalBoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;
use stayput_gpu_objects::{BoxError, Envelope};
use stayput_transports::link::Peer;
use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::Error;
use crate::argument::Inputs;
use crate::protocol::CONSTRUCTOR;

/// An actor type's entry in the link-time registry.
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
    /// [`local`] or [`shared`].
    pub construct: fn(Inputs) -> LocalBoxFuture<'static, Result<Constructed, Failure>>,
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
    pub(crate) const CONSTRUCTOR: Self = Self {
        name: "new",
        lane: 0,
        exclusive: true,
        transport: None,
        retries: 0,
        rebuilds: false,
    };
}

/// The program's actor types.
#[linkme::distributed_slice]
pub static STAYPUT_ACTORS: [&'static ActorSpec];

impl ActorSpec {
    /// The name of this task's actor on a worker.
    pub(crate) fn task_name(&self, worker: &Peer) -> String {
        format!("{}@{}", self.name, worker.name)
    }

    pub(crate) fn find(key: &str) -> Option<&'static Self> {
        STAYPUT_ACTORS.iter().copied().find(|spec| spec.key == key)
    }

    /// The first difference from another program's idea of this actor, if there is one.
    pub(crate) fn compare(&self, interface: &str) -> Result<(), String> {
        let (ours, theirs) =
            (self.interface.lines().chain(["no more"]), interface.lines().chain(["no more"]));
        match ours.zip(theirs).find(|(ours, theirs)| ours != theirs) {
            Some((ours, theirs)) => Err(format!("it has `{ours}` where the caller has `{theirs}`")),
            None => Ok(()),
        }
    }

    pub(crate) fn method(&self, number: u32) -> Option<MethodSpec> {
        match number {
            CONSTRUCTOR => Some(MethodSpec::CONSTRUCTOR),
            _ => self.methods.get(number as usize).copied(),
        }
    }
}

/// Why a method gave no value.
pub enum Failure {
    /// It returned `Err`, with this text.
    Returned(String),
    /// Its arguments or its result could not be carried.
    Runtime(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Runtime(error)
    }
}

/// A method's `Result`.
pub trait Fallible {
    /// What the caller gets.
    type Value;
}

impl<T, E> Fallible for Result<T, E> {
    type Value = T;
}

/// A method's error. `IS_BOXED` is inferred, and only keeps the two implementations apart.
#[diagnostic::on_unimplemented(
    message = "an actor cannot return the error `{Self}`",
    note = "it must convert to `Box<dyn Error>`, as `String`, `anyhow::Error` and every `std::error::Error` do"
)]
pub trait Cause<const IS_BOXED: bool> {
    fn boxed(self) -> Box<dyn StdError>;
}

#[diagnostic::do_not_recommend]
impl<E: Into<Box<dyn StdError>>> Cause<false> for E {
    fn boxed(self) -> Box<dyn StdError> {
        self.into()
    }
}

#[diagnostic::do_not_recommend]
impl Cause<true> for BoxError {
    fn boxed(self) -> Box<dyn StdError> {
        self
    }
}

/// The value, or the error's text with that of its sources.
pub fn into_value<T, E: Cause<IS_BOXED>, const IS_BOXED: bool>(
    result: Result<T, E>,
) -> Result<T, Failure> {
    result.map_err(|error| {
        let error = error.boxed();
        let chain = std::iter::successors(Some(&*error), |&error| error.source());
        Failure::Returned(chain.map(ToString::to_string).collect::<Vec<_>>().join(": "))
    })
}

/// Tells at compile time whether a type is a `Result` under another name, which the macro cannot
/// see: the inherent constant hides the one of [`NotResult`].
pub struct Probe<T>(PhantomData<T>);

impl<T, E> Probe<Result<T, E>> {
    /// True.
    pub const IS_RESULT: bool = true;
}

/// See [`Probe`].
pub trait NotResult {
    /// False.
    const IS_RESULT: bool = false;
}

impl<T> NotResult for Probe<T> {}

/// A method's result. It must decode too, so that a type that cannot is a compile error.
#[diagnostic::on_unimplemented(
    message = "an actor cannot return `{Self}`",
    label = "this must be a serde type that borrows nothing",
    note = "add `#[derive(Serialize, Deserialize)]` to it"
)]
pub trait Returnable: Serialize {}

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned> Returnable for T {}

/// Publishes a method's result.
pub fn publish<T: Returnable>(value: T) -> Result<Envelope, Failure> {
    Ok(Envelope::encode::<T, Error>(&value)?)
}

/// An actor's state. The mailbox starts only calls that may overlap, so the lock is never waited for.
pub struct State<A>(RwLock<A>);

impl<A> State<A> {
    /// For a `&self` method.
    pub fn read(&self) -> RwLockReadGuard<'_, A> {
        self.0.try_read().expect("no &mut self method is running")
    }

    /// For a `&mut self` method.
    pub fn write(&self) -> RwLockWriteGuard<'_, A> {
        self.0.try_write().expect("no other method is running")
    }
}

/// Implemented by the macro.
pub trait Dispatch: Sized + 'static {
    /// Runs the constructor.
    fn construct(inputs: Inputs) -> impl Future<Output = Result<Self, Failure>>;

    /// Runs a method.
    fn dispatch(
        state: &State<Self>,
        method: u32,
        inputs: Inputs,
    ) -> impl Future<Output = Result<Envelope, Failure>>;

    /// Runs the `on_stop` hook.
    fn stop(state: &State<Self>) -> impl Future<Output = Result<(), Failure>>;
}

/// An actor of any type.
pub trait Instance {
    /// Runs a method.
    fn run(&self, method: u32, inputs: Inputs) -> LocalBoxFuture<'_, Result<Envelope, Failure>>;

    /// Runs the `on_stop` hook.
    fn stop(&self) -> LocalBoxFuture<'_, Result<(), Failure>>;
}

impl<A: Dispatch> Instance for State<A> {
    fn stop(&self) -> LocalBoxFuture<'_, Result<(), Failure>> {
        Box::pin(A::stop(self))
    }

    fn run(&self, method: u32, inputs: Inputs) -> LocalBoxFuture<'_, Result<Envelope, Failure>> {
        Box::pin(A::dispatch(self, method, inputs))
    }
}

/// An actor that has been constructed.
#[derive(Clone)]
pub enum Constructed {
    /// It stays on the default lane's thread, so it need not be `Send`.
    Local(Rc<dyn Instance>),
    /// User lanes share it.
    Shared(Arc<dyn Instance + Send + Sync>),
}

impl Constructed {
    pub(crate) fn instance(&self) -> &dyn Instance {
        match self {
            Self::Local(instance) => &**instance,
            Self::Shared(instance) => &**instance,
        }
    }
}

/// Constructs an actor with no user lanes.
pub fn local<A: Dispatch>(inputs: Inputs) -> LocalBoxFuture<'static, Result<Constructed, Failure>> {
    Box::pin(async {
        Ok(Constructed::Local(Rc::new(State(RwLock::new(A::construct(inputs).await?)))))
    })
}

/// Constructs an actor with user lanes.
pub fn shared<A: Dispatch + Send + Sync>(
    inputs: Inputs,
) -> LocalBoxFuture<'static, Result<Constructed, Failure>> {
    Box::pin(async {
        Ok(Constructed::Shared(Arc::new(State(RwLock::new(A::construct(inputs).await?)))))
    })
}
