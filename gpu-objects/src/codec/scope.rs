//! The scope in which tensors and holds serialize, as indices into an envelope's tables.
//!
//! serde passes no context to a value, so the tables are kept by the thread. A scope nests, in
//! case a user's `Serialize` makes a call.
//!
//! Each is a struct with one field, so that it can be what a variant with a `tag` contains.

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;

use serde::ser::SerializeStruct;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::CodecError;
use crate::envelope::Tables;
use crate::{DType, Hold, Tensor};

/// How many tensors, and how many refs and handles, one value may contain.
const ENTRIES_LIMIT: usize = 250_000;

/// The name of a tensor's field, and of the newtype in it by which the encoder knows the index.
pub const TENSOR: &str = "\0Tensor";
/// The same for a hold.
pub const HOLD: &str = "\0Hold";

const TENSOR_OUTSIDE: &str =
    "a Tensor only serializes in a call, a result or put(); use safetensors::save to store one";
const HOLD_OUTSIDE: &str = "a ref or handle only serializes in a call, a result or put(): \
                            anywhere else it would not be counted, and its object could be freed";

#[derive(Default)]
enum Scope {
    #[default]
    Outside,
    Encoding(Tables),
    Decoding(Option<Arc<Tables>>),
    /// A value of [stand-ins](stand_in) is written as JSON, to find their paths.
    Naming,
}

thread_local! {
    static SCOPE: RefCell<Scope> = const { RefCell::new(Scope::Outside) };
}

/// Puts the enclosing scope back, also after a panic.
struct Enclosing(Scope);

impl Drop for Enclosing {
    fn drop(&mut self) {
        SCOPE.replace(std::mem::take(&mut self.0));
    }
}

pub(super) fn encoding<R>(encode: impl FnOnce() -> R) -> (R, Tables) {
    let _enclosing = Enclosing(SCOPE.replace(Scope::Encoding(Tables::default())));
    let result = encode();
    let Scope::Encoding(tables) = SCOPE.take() else { unreachable!("inner scopes have ended") };
    (result, tables)
}

pub(super) fn decoding<R>(tables: Option<Arc<Tables>>, decode: impl FnOnce() -> R) -> R {
    let _enclosing = Enclosing(SCOPE.replace(Scope::Decoding(tables)));
    decode()
}

pub(crate) fn naming<R>(write: impl FnOnce() -> R) -> R {
    let _enclosing = Enclosing(SCOPE.replace(Scope::Naming));
    write()
}

fn is_naming() -> bool {
    SCOPE.with_borrow(|scope| matches!(scope, Scope::Naming))
}

/// While [`naming`], a stand-in is written as this and its position.
pub(crate) const STAND_IN: &str = "\0tensor ";

/// An empty tensor that stands for the one at `position`.
pub(crate) fn stand_in(position: usize) -> Tensor {
    Tensor::zeros(DType::U8, &[0, position]).expect("nothing is allocated")
}

/// Fails if the encoder has not met every entry. A user's own format, nested inside ours, has it.
pub(super) fn check_met(tables: &Tables, tensors: usize, holds: usize) -> Result<(), CodecError> {
    match (tables.tensors.len() == tensors, tables.holds.len() == holds) {
        (true, true) => Ok(()),
        (false, _) => Err(CodecError::new(TENSOR_OUTSIDE)),
        (_, false) => Err(CodecError::new(HOLD_OUTSIDE)),
    }
}

/// An index is read as a newtype around these bytes, which no other variant of an untagged enum
/// takes for a number or for text.
pub(super) fn disguise(index: u64) -> [u8; 9] {
    let mut bytes = [0xff; 9];
    bytes[1..].copy_from_slice(&index.to_le_bytes());
    bytes
}

/// What stands for an entry, under the name of its kind.
struct Index(&'static str, usize);

impl Serialize for Index {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_newtype_struct(self.0, &self.1)
    }
}

/// Finds that: in the struct, then in the newtype, then in the bytes.
#[derive(Clone, Copy)]
struct FindIndex(&'static str);

impl<'de> de::DeserializeSeed<'de> for FindIndex {
    type Value = usize;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<usize, D::Error> {
        deserializer.deserialize_newtype_struct(self.0, self)
    }
}

impl<'de> de::Visitor<'de> for FindIndex {
    type Value = usize;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0 == TENSOR { "a tensor" } else { "a ref or a handle" })
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<usize, A::Error> {
        match map.next_key::<&str>()? {
            Some(key) if key == self.0 => map.next_value_seed(self),
            _ => Err(de::Error::invalid_type(de::Unexpected::Map, &self)),
        }
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, inner: D) -> Result<usize, D::Error> {
        inner.deserialize_bytes(self)
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<usize, E> {
        let index = bytes.strip_prefix(&[0xff]).and_then(|index| index.try_into().ok());
        index.map(|index| u64::from_le_bytes(index) as usize).ok_or_else(|| E::custom("no index"))
    }
}

fn write<T: Clone, S: Serializer>(
    entry: &T,
    table: fn(&mut Tables) -> &mut Vec<T>,
    kind: &'static str,
    outside: &str,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let index = SCOPE.with_borrow_mut(|scope| match scope {
        Scope::Encoding(tables) => {
            table(tables).push(entry.clone());
            Some(table(tables).len() - 1)
        }
        _ => None,
    });
    match index {
        None => Err(ser::Error::custom(outside)),
        Some(ENTRIES_LIMIT..) => Err(ser::Error::custom(format!(
            "one value holds more than {ENTRIES_LIMIT} of them; send it in parts"
        ))),
        Some(index) => {
            let mut fields = serializer.serialize_struct(kind, 1)?;
            fields.serialize_field(kind, &Index(kind, index))?;
            fields.end()
        }
    }
}

fn read<'de, T, D: Deserializer<'de>>(
    entry: fn(&Tables, usize) -> Option<T>,
    kind: &'static str,
    outside: &str,
    deserializer: D,
) -> Result<T, D::Error> {
    let tables = SCOPE.with_borrow(|scope| match scope {
        Scope::Decoding(tables) => Some(tables.clone()),
        _ => None,
    });
    let tables = tables.ok_or_else(|| de::Error::custom(outside))?;
    let index = match deserializer.is_human_readable() {
        true => deserializer.deserialize_map(FindIndex(kind))?,
        // It was stored in version 1.
        false => usize::deserialize(deserializer)?,
    };
    tables
        .and_then(|tables| entry(&tables, index))
        .ok_or_else(|| de::Error::custom("its index is not in the value's table"))
}

impl Serialize for Tensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if is_naming() {
            let position = self.shape().last().unwrap_or(&usize::MAX);
            return serializer.collect_str(&format_args!("{STAND_IN}{position}"));
        }
        write(self, |tables| &mut tables.tensors, TENSOR, TENSOR_OUTSIDE, serializer)
    }
}

impl<'de> Deserialize<'de> for Tensor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let entry = |t: &Tables, i: usize| t.tensors.get(i.checked_sub(t.first_tensor)?).cloned();
        read(entry, TENSOR, TENSOR_OUTSIDE, deserializer)
    }
}

impl Serialize for Hold {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if is_naming() {
            return serializer.serialize_unit();
        }
        write(self, |tables| &mut tables.holds, HOLD, HOLD_OUTSIDE, serializer)
    }
}

impl<'de> Deserialize<'de> for Hold {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let entry = |t: &Tables, i: usize| t.holds.get(i.checked_sub(t.first_hold)?).cloned();
        read(entry, HOLD, HOLD_OUTSIDE, deserializer)
    }
}
