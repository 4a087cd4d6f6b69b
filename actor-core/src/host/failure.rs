//! What a method returns, as the runtime takes it: a value to publish, or a failure.

use std::error::Error as StdError;
use std::marker::PhantomData;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use stayput_gpu_objects::{BoxError, Envelope};

use crate::proto::error::ErrorValue;
use crate::{Error, Result};

/// How a method has ended, short of a panic.
pub type Returned = Result<Arc<Envelope>, Failure>;

/// Why a method gave no value.
pub enum Failure {
    /// It returned `Err`, with this text and, if that can travel, this value.
    Returned(String, Option<ErrorValue>),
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

/// An error's text, with that of its sources.
pub fn failure<E: Cause<IS_BOXED>, const IS_BOXED: bool>(
    error: E,
    value: Option<ErrorValue>,
) -> Failure {
    let error = error.boxed();
    let chain = std::iter::successors(Some(&*error), |&error| error.source());
    Failure::Returned(chain.map(ToString::to_string).collect::<Vec<_>>().join(": "), value)
}

/// The failure of a call whose number is no method's.
pub fn left_out() -> Failure {
    Error::usage("the actor's build does not have this method").into()
}

/// Tells the macro what it cannot see of a type. Where one of its own items applies, that hides the
/// item of a trait such as [`NotResult`].
pub struct Probe<T>(PhantomData<T>);

impl<T> Probe<T> {
    /// For a type that cannot be named.
    pub fn of(_: &T) -> Self {
        Self(PhantomData)
    }
}

impl<E: Serialize + DeserializeOwned> Probe<E> {
    /// An error as it travels.
    pub fn error_value(&self, error: &E) -> Option<ErrorValue> {
        ErrorValue::of(error)
    }
}

/// See [`Probe`].
pub trait NotSerde<E> {
    /// None.
    fn error_value(&self, _: &E) -> Option<ErrorValue> {
        None
    }
}

impl<E> NotSerde<E> for Probe<E> {}

impl<T, E> Probe<Result<T, E>> {
    /// Whether it is a `Result` under another name.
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
pub fn publish<T: Returnable>(value: T) -> Returned {
    Ok(Arc::new(Envelope::encode::<T, Error>(&value)?))
}
