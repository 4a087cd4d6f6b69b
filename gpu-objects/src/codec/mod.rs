//! Users' values as bytes: postcard's encoding, with the checks that postcard leaves out.
//!
//! postcard writes no field names, so a type whose `Serialize` and `Deserialize` disagree would be
//! misread in silence. Here a struct starts with its field count, and a variant travels by name,
//! because `#[serde(skip)]` on one shifts the others' indices on one side only. Nesting is limited,
//! and an error keeps its message and the type that it arose in.

mod decode;
mod encode;
mod scope;
mod structure;

use std::any::type_name;
use std::fmt::{self, Display};

pub(crate) use decode::decode;
pub(crate) use encode::encode;
pub(crate) use scope::{STAND_IN, naming, stand_in};
use serde::{Deserialize, Serialize};
pub(crate) use structure::{Mark, Name};
pub use structure::{Structure, serialize_as_member};

/// How deeply a value may nest. Decoding recurses, so this bounds its stack.
const DEPTH_LIMIT: usize = 128;

const NEEDS_NAMES: &str = "which the wire format cannot carry; use a plain struct or enum, or \
                           send the value as a JSON string";

/// A value could not be encoded or decoded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CodecError(Box<Details>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Details {
    type_name: String,
    reason: String,
}

impl CodecError {
    pub(crate) fn new(reason: impl Display) -> Self {
        Self(Box::new(Details { type_name: String::new(), reason: reason.to_string() }))
    }

    #[cold]
    fn of_leaf(error: postcard::Error) -> Self {
        Self::new(format!("it does not read what it wrote ({error})"))
    }

    /// Names `T` as the type at fault, unless one inside it has been named.
    #[cold]
    pub(crate) fn within<T: ?Sized>(mut self) -> Self {
        if self.0.type_name.is_empty() {
            // serde decodes a field of type `T` through the seed `PhantomData<T>`.
            let name = type_name::<T>().trim_start_matches('&');
            let seeded =
                name.strip_prefix("core::marker::PhantomData<").and_then(|n| n.strip_suffix('>'));
            self.0.type_name = seeded.unwrap_or(name).to_owned();
        }
        self
    }

    /// The innermost type in which the error arose.
    pub fn type_name(&self) -> &str {
        &self.0.type_name
    }

    /// What is wrong with it.
    pub fn reason(&self) -> &str {
        &self.0.reason
    }
}

impl Display for CodecError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a `{}` cannot travel between actors: {}", self.type_name(), self.reason())
    }
}

impl std::error::Error for CodecError {}

impl serde::ser::Error for CodecError {
    fn custom<T: Display>(reason: T) -> Self {
        Self::new(reason)
    }
}

impl serde::de::Error for CodecError {
    fn custom<T: Display>(reason: T) -> Self {
        Self::new(reason)
    }
}
