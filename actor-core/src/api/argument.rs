//! A call's arguments, on their way out and on their way in.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;
use stayput_gpu_objects::Envelope;

use crate::proto::message::Several;
use crate::shell::calls::Source;
use crate::shell::runtime::Runtime;
use crate::shell::slot::Slot;
use crate::{Error, ObjectRef, Result};

/// As for the refs inside a value.
const REFS_LIMIT: usize = 250_000;

/// What can be passed for a parameter of type `T`: a `T`, a `&T`, or an [`ObjectRef<T>`], finished
/// or not, whose value the actor fetches before the method runs.
///
/// A `Vec` or a slice of refs stands for a `Vec` of their values, and an `Option` of a ref likewise.
/// A `&str` stands for a `String`, a `&Path` for a `PathBuf`, and a borrowed slice or array for
/// a `Vec`. The trait is sealed.
#[diagnostic::on_unimplemented(
    message = "this parameter takes a `{T}`, not a `{Self}`",
    label = "expected a `{T}`, a `&{T}` or an `ObjectRef<{T}>`"
)]
pub trait Arg<T> {
    #[doc(hidden)]
    fn add_to(self, sources: &mut Sources) -> Result<()>;
}

/// The arguments so far. It cannot be named outside this crate, which seals [`Arg`].
#[derive(Default)]
pub struct Sources(Vec<Source>);

#[doc(hidden)]
#[diagnostic::do_not_recommend]
impl<'a, T: 'a, A: Given<T>> Arg<T> for A
where
    dyn Guess<T, Any = ()>: Guess<A, Any = ()>,
    dyn Guess<&'a T, Any = ()>: Guess<A, Any = ()>,
{
    fn add_to(self, sources: &mut Sources) -> Result<()> {
        self.give(sources)
    }
}

/// Everything has this trait. A `None` or a `vec![]` could be of values or of refs, and the compiler
/// would ask which. But it tries a trait object's own parameter first, and so takes them for values.
pub trait Guess<A> {
    type Any;
}

impl<D: ?Sized, A> Guess<A> for D {
    type Any = ();
}

pub trait Given<T> {
    fn give(self, sources: &mut Sources) -> Result<()>;
}

impl Sources {
    fn value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        Envelope::encode(value).map(|envelope| self.0.push(Source::Value(Arc::new(envelope))))
    }

    fn object(&mut self, slot: Arc<Slot>) -> Result<()> {
        self.0.push(Source::Object(slot));
        Ok(())
    }

    fn list<T>(&mut self, refs: &[ObjectRef<T>]) -> Result<()> {
        if refs.len() > REFS_LIMIT {
            let reason = format!("an argument has over {REFS_LIMIT} refs; send it in parts");
            return Err(Error::usage(reason));
        }
        self.0.push(Source::Several(Several::List(refs.len())));
        refs.iter().try_for_each(|each| self.object(each.slot.clone()))
    }

    fn option<T>(&mut self, object: Option<&ObjectRef<T>>) -> Result<()> {
        let Some(object) = object else { return self.value(&None::<()>) };
        self.0.push(Source::Several(Several::Some));
        self.object(object.slot.clone())
    }
}

macro_rules! given {
    ($it:ident; $([$($generics:tt)*] $given:ty => $parameter:ty: $add:ident($what:expr);)*) => {$(
        impl<$($generics)*> Given<$parameter> for $given {
            fn give($it, sources: &mut Sources) -> Result<()> {
                sources.$add($what)
            }
        }
    )*};
}

given! {
    self;
    [T: Serialize] T => T: value(&self);
    [T: Serialize] &T => T: value(self);
    [T: Serialize] &[T] => Vec<T>: value(self);
    [T: Serialize, const N: usize] &[T; N] => Vec<T>: value(self.as_slice());
    [] &str => String: value(self);
    [] &Path => PathBuf: value(self);
    [T] ObjectRef<T> => T: object(self.slot);
    [T] &ObjectRef<T> => T: object(self.slot.clone());
    [T] Vec<ObjectRef<T>> => Vec<T>: list(&self);
    [T] &Vec<ObjectRef<T>> => Vec<T>: list(self);
    [T] &[ObjectRef<T>] => Vec<T>: list(self);
    [T] Option<ObjectRef<T>> => Option<T>: option(self.as_ref());
    [T] Option<&ObjectRef<T>> => Option<T>: option(self);
}

/// The arguments of a call being made, or the first error among them.
pub struct Arguments(Result<Sources>);

impl Default for Arguments {
    fn default() -> Self {
        Self(Ok(Sources::default()))
    }
}

impl Arguments {
    /// Adds the next argument.
    pub fn with<T>(self, argument: impl Arg<T>) -> Self {
        Self(self.0.and_then(|mut sources| argument.add_to(&mut sources).map(|()| sources)))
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
            several @ Source::Several(_) => Ok(several),
        };
        self.0?.0.into_iter().map(prepare).collect()
    }
}
