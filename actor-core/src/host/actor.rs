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
use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::proto::spec::ActorSpec;
use crate::shell::calls::Source;
use crate::{Error, Result};

/// An actor type that a worker can run.
#[derive(Clone, Copy)]
pub struct ActorType {
    /// What its callers know of it.
    pub spec: &'static ActorSpec,
    /// For the macro's types, [`local`] or [`shared`].
    pub construct: &'static Constructor,
}

/// Makes an actor, on the main thread.
pub type Constructor =
    dyn Fn(Inputs) -> LocalBoxFuture<'static, Result<Constructed, Failure>> + Sync;

/// Finds a program's actor type by its key. The same key must give the same type.
pub type Catalogue = Box<dyn Fn(&str) -> Option<ActorType> + Send>;

/// The fetched arguments of a call that is about to run.
pub struct Inputs {
    sources: std::vec::IntoIter<Source>,
    /// One for each source that is an object.
    fetched: std::vec::IntoIter<Arc<Envelope>>,
}

impl Inputs {
    pub(crate) fn new(sources: Vec<Source>, fetched: Vec<Arc<Envelope>>) -> Self {
        Self { sources: sources.into_iter(), fetched: fetched.into_iter() }
    }

    /// Decodes the next argument, and lets go of its object.
    pub fn take<T: DeserializeOwned>(&mut self) -> Result<T> {
        let envelope = match self.sources.next().expect("both ends have one interface") {
            Source::Value(envelope) => envelope,
            Source::Object(slot) => {
                // It may have been revoked since.
                slot.known().transpose()?;
                self.fetched.next().expect("a call starts when it has its arguments")
            }
        };
        Ok(envelope.decode()?)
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
