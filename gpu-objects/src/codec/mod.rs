//! Users' values as bytes, in a [format] that describes itself. So every serde type works, and between
//! builds fields and variants match by name.
//!
//! It is MessagePack, written and read here. A library's takes up to three times as long over long lists,
//! takes `Some(None)` for `None`, and cannot tell where tensors lie.
//!
//! It calls itself human readable, as serde's buffer for `flatten`, `tag` and `untagged` always does.
//! A type would otherwise be written in one form there, and read in another.

mod decode;
mod encode;
mod format;
mod reader;
mod scope;
mod structure;
pub(crate) mod version_1;
mod writer;

use std::any::type_name;
use std::fmt::{self, Display};

pub(crate) use decode::{decode, decode_stored};
pub(crate) use encode::encode;
pub use format::ANY_FLOAT_NAME;
pub use scope::{HOLD as HOLD_KEY, TENSOR as TENSOR_KEY};
pub(crate) use scope::{STAND_IN, naming, stand_in};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub(crate) use structure::{Mark, Name};
pub use structure::{Structure, serialize_as_member};

/// How deeply a value may nest. Decoding recurses, so this bounds its stack.
const DEPTH_LIMIT: usize = 128;
/// How many characters of a name an error has. A map's key may be any text.
const NAME_SHOWN: usize = 64;

/// A value with no tensor, ref or handle, as bytes.
pub fn to_plain<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>, CodecError> {
    let (bytes, tables, _) = encode(value)?;
    match tables.tensors.is_empty() && tables.holds.is_empty() {
        true => Ok(bytes),
        false => Err(CodecError::new("it has a tensor, a ref or a handle").within::<T>()),
    }
}

/// The value that [`to_plain`] was given.
pub fn from_plain<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, CodecError> {
    decode(bytes, None)
}

/// A value could not be encoded or decoded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CodecError(Box<Details>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Details {
    type_name: String,
    field: String,
    reason: String,
}

impl CodecError {
    #[cold]
    pub(crate) fn new(reason: impl Display) -> Self {
        let (type_name, field) = Default::default();
        Self(Box::new(Details { type_name, field, reason: reason.to_string() }))
    }

    /// Says that it arose inside this field, variant or parameter.
    #[cold]
    #[doc(hidden)]
    pub fn in_field(mut self, name: &str) -> Self {
        if !name.starts_with('\0') {
            let dot = if self.0.field.is_empty() { "" } else { "." };
            self.0.field = format!("{name:.NAME_SHOWN$}{dot}{}", self.0.field);
        }
        self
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

    /// The parameter, fields and variants that lead to it, joined by dots. It may be empty.
    pub fn field(&self) -> &str {
        &self.0.field
    }

    /// What is wrong with it.
    pub fn reason(&self) -> &str {
        &self.0.reason
    }
}

impl Display for CodecError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { type_name, field, reason } = &*self.0;
        let place = if field.is_empty() { String::new() } else { format!(" in `{field}`") };
        write!(f, "a `{type_name}`{place} cannot travel between actors: {reason}")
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
