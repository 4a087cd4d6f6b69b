//! A call's arguments, on their way out and on their way in.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;
use stayput_gpu_objects::Envelope;

use crate::shell::calls::Source;
use crate::shell::runtime::Runtime;
use crate::shell::slot::Slot;
use crate::{ObjectRef, Result};

/// What can be passed for a parameter of type `T`: a `T`, a `&T`, or an [`ObjectRef<T>`], finished
/// or not, whose value the actor fetches before the method runs.
///
/// A `&str` also stands for a `String`, a `&Path` for a `PathBuf`, and a borrowed slice or array for
/// a `Vec`. The trait is sealed.
#[diagnostic::on_unimplemented(
    message = "this parameter takes a `{T}`, not a `{Self}`",
    label = "expected a `{T}`, a `&{T}` or an `ObjectRef<{T}>`"
)]
pub trait Arg<T> {
    #[doc(hidden)]
    fn into_argument(self) -> Result<Argument>;
}

/// One argument. It cannot be named outside this crate, which seals [`Arg`].
pub struct Argument(pub(crate) Source);

fn by_value<T: Serialize + ?Sized>(value: &T) -> Result<Argument> {
    Envelope::encode(value).map(|envelope| Argument(Source::Value(Arc::new(envelope))))
}

macro_rules! by_value {
    ($([$($generics:tt)*] $given:ty => $parameter:ty;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Arg<$parameter> for $given {
            fn into_argument(self) -> Result<Argument> {
                by_value(&self)
            }
        }
    )*};
}

by_value! {
    [T: Serialize] T => T;
    [T: Serialize] &T => T;
    [T: Serialize] &[T] => Vec<T>;
    [] &str => String;
    [] &Path => PathBuf;
}

#[diagnostic::do_not_recommend]
impl<T: Serialize, const N: usize> Arg<Vec<T>> for &[T; N] {
    fn into_argument(self) -> Result<Argument> {
        // serde writes an array as a tuple, with no length.
        by_value(self.as_slice())
    }
}

#[diagnostic::do_not_recommend]
impl<T> Arg<T> for ObjectRef<T> {
    fn into_argument(self) -> Result<Argument> {
        Ok(Argument(Source::Object(self.slot)))
    }
}

#[diagnostic::do_not_recommend]
impl<T> Arg<T> for &ObjectRef<T> {
    fn into_argument(self) -> Result<Argument> {
        Ok(Argument(Source::Object(self.slot.clone())))
    }
}

/// The arguments of a call being made, or the first error among them.
pub struct Arguments(Result<Vec<Source>>);

impl Default for Arguments {
    fn default() -> Self {
        Self(Ok(Vec::new()))
    }
}

impl Arguments {
    /// Adds the next argument.
    pub fn with<T>(self, argument: impl Arg<T>) -> Self {
        Self(self.0.and_then(|mut sources| {
            sources.push(argument.into_argument()?.0);
            Ok(sources)
        }))
    }

    /// Leaves each argument in the form in which it travels: a small value inline, even if it was
    /// given by ref, and any other as an object.
    pub(crate) fn prepare(self, runtime: &Runtime) -> Result<Vec<Source>> {
        let prepare = |source| match source {
            Source::Value(envelope) => {
                Slot::check_refs_in(&envelope, runtime)?;
                if envelope.as_inline().is_some() {
                    return Ok(Source::Value(envelope));
                }
                let envelope = Arc::into_inner(envelope).expect("it was just encoded");
                Ok(Source::Object(Slot::publish(runtime, Ok(envelope))))
            }
            Source::Object(slot) => {
                slot.check_runtime(runtime)?;
                let small =
                    slot.known().transpose()?.filter(|envelope| envelope.as_inline().is_some());
                Ok(small.map_or(Source::Object(slot), Source::Value))
            }
        };
        self.0?.into_iter().map(prepare).collect()
    }
}
