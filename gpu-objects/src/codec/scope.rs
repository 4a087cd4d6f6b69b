//! The scope in which tensors and holds serialize, as indices into an envelope's tables.
//!
//! serde passes no context to a value, so the tables are kept by the thread. A scope nests, in
//! case a user's `Serialize` makes a call.

use std::cell::RefCell;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use crate::envelope::Tables;
use crate::{DType, Hold, Tensor};

/// How many tensors, and how many refs and handles, one value may contain.
const ENTRIES_LIMIT: usize = 250_000;

/// The name of the newtype by which the encoder knows a tensor.
pub(super) const TENSOR: &str = "\0Tensor";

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

fn is_naming<S: Serializer>(serializer: &S) -> bool {
    serializer.is_human_readable() && SCOPE.with_borrow(|scope| matches!(scope, Scope::Naming))
}

/// While [`naming`], a stand-in is written as this and its position.
pub(crate) const STAND_IN: &str = "\0tensor ";

/// An empty tensor that stands for the one at `position`.
pub(crate) fn stand_in(position: usize) -> Tensor {
    Tensor::zeros(DType::U8, &[0, position]).expect("nothing is allocated")
}

/// How many tensors and holds have been encoded so far.
pub(super) fn counts() -> (usize, usize) {
    SCOPE.with_borrow(|scope| match scope {
        Scope::Encoding(tables) => (tables.tensors.len(), tables.holds.len()),
        _ => (0, 0),
    })
}

fn write<T: Clone, S: Serializer>(
    entry: &T,
    table: fn(&mut Tables) -> &mut Vec<T>,
    kind: &'static str,
    outside: &str,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let index = SCOPE.with_borrow_mut(|scope| match scope {
        // A readable format here is a user's own, nested inside ours.
        Scope::Encoding(tables) if !serializer.is_human_readable() => {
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
        Some(index) => serializer.serialize_newtype_struct(kind, &index),
    }
}

fn read<'de, T, D: Deserializer<'de>>(
    entry: fn(&Tables, usize) -> Option<T>,
    outside: &str,
    deserializer: D,
) -> Result<T, D::Error> {
    let tables = SCOPE.with_borrow(|scope| match scope {
        Scope::Decoding(tables) if !deserializer.is_human_readable() => tables.clone(),
        _ => None,
    });
    let tables = tables.ok_or_else(|| de::Error::custom(outside))?;
    entry(&tables, usize::deserialize(deserializer)?)
        .ok_or_else(|| de::Error::custom("its index is not in the value's table"))
}

impl Serialize for Tensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if is_naming(&serializer) {
            let position = self.shape().last().unwrap_or(&usize::MAX);
            return serializer.collect_str(&format_args!("{STAND_IN}{position}"));
        }
        write(self, |tables| &mut tables.tensors, TENSOR, TENSOR_OUTSIDE, serializer)
    }
}

impl<'de> Deserialize<'de> for Tensor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let entry = |t: &Tables, i: usize| t.tensors.get(i.checked_sub(t.first_tensor)?).cloned();
        read(entry, TENSOR_OUTSIDE, deserializer)
    }
}

impl Serialize for Hold {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if is_naming(&serializer) {
            return serializer.serialize_unit();
        }
        write(self, |tables| &mut tables.holds, "Hold", HOLD_OUTSIDE, serializer)
    }
}

impl<'de> Deserialize<'de> for Hold {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let entry = |t: &Tables, i: usize| t.holds.get(i.checked_sub(t.first_hold)?).cloned();
        read(entry, HOLD_OUTSIDE, deserializer)
    }
}
