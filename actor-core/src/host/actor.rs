//! What `#[stayput::actor]` tells the runtime about a type, and how the runtime runs its methods.

use std::rc::Rc;
use std::sync::Arc;

use futures::future::LocalBoxFuture;
use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::failure::{Failure, Returned};
use super::inputs::Inputs;
use crate::proto::spec::ActorSpec;

/// An actor type that a worker can run.
#[derive(Clone, Copy)]
pub struct ActorType {
    /// What its callers know of it.
    pub spec: &'static ActorSpec,
    /// For the macro's types, [`construct`].
    pub construct: &'static Constructor,
}

/// Makes an actor, on the main thread.
pub type Constructor =
    dyn Fn(Inputs) -> LocalBoxFuture<'static, Result<Constructed, Failure>> + Sync;

/// Finds a program's actor type by its key. The same key must give the same type.
pub type Catalogue = Box<dyn Fn(&str) -> Option<ActorType> + Send>;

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
    /// If it has user lanes, how to give it to them.
    fn sharing() -> Option<Share<Self>>;

    /// Runs the constructor.
    fn construct(inputs: Inputs) -> impl Future<Output = Result<Self, Failure>>;

    /// Runs a method.
    fn dispatch(state: &State<Self>, method: u32, inputs: Inputs)
    -> impl Future<Output = Returned>;

    /// Runs the `on_stop` hook.
    fn stop(state: &State<Self>) -> impl Future<Output = Result<(), Failure>>;
}

/// Implemented by the macro for a trait's handle, with `A` any actor that has the trait.
#[diagnostic::on_unimplemented(message = "`{A}` does not implement the trait of `{Self}`")]
pub trait Serves<A> {
    /// As for [`Dispatch`].
    fn sharing() -> Option<Share<A>>;

    /// Runs one of the trait's methods.
    fn dispatch(state: &State<A>, method: u32, inputs: Inputs) -> impl Future<Output = Returned>;
}

/// It is [`shared`].
pub type Share<A> = fn(A) -> Constructed;

/// An actor of any type.
pub trait Instance {
    /// Runs a method.
    fn run(&self, method: u32, inputs: Inputs) -> LocalBoxFuture<'_, Returned>;

    /// Runs the `on_stop` hook.
    fn stop(&self) -> LocalBoxFuture<'_, Result<(), Failure>>;
}

impl<A: Dispatch> Instance for State<A> {
    fn stop(&self) -> LocalBoxFuture<'_, Result<(), Failure>> {
        Box::pin(A::stop(self))
    }

    fn run(&self, method: u32, inputs: Inputs) -> LocalBoxFuture<'_, Returned> {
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

/// Constructs an actor.
pub fn construct<A: Dispatch>(
    inputs: Inputs,
) -> LocalBoxFuture<'static, Result<Constructed, Failure>> {
    let local = |actor| Constructed::Local(Rc::new(State(RwLock::new(actor))));
    Box::pin(async move { Ok(A::sharing().unwrap_or(local)(A::construct(inputs).await?)) })
}

/// Gives an actor to user lanes.
pub fn shared<A: Dispatch + Send + Sync>(actor: A) -> Constructed {
    Constructed::Shared(Arc::new(State(RwLock::new(actor))))
}
