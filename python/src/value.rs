//! Any value, as serde sees it, for what Python carries without reading it.

use std::fmt;

use serde::de::value::{BorrowedStrDeserializer, MapAccessDeserializer};
use serde::de::{DeserializeOwned, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use stayput::{Error, ObjectRef, Tensor};
use stayput_gpu_objects::{ANY_FLOAT_NAME, Envelope, HOLD_KEY, TENSOR_KEY};

/// A tuple that can be split has at most so many parts.
const PARTS_LIMIT: usize = 8;

#[derive(Clone, Debug)]
pub enum Value {
    None,
    Bool(bool),
    Int(i64),
    /// One that is too large for that.
    Unsigned(u64),
    Float(f64),
    Text(String),
    Bytes(Vec<u8>),
    List(Vec<Value>),
    Map(Vec<(Value, Value)>),
    Tensor(Box<Tensor>),
    Ref(ObjectRef<Value>),
}

/// One type's value as another's, by their serde forms.
pub fn recast<T: DeserializeOwned>(value: &(impl Serialize + ?Sized)) -> Result<T, Error> {
    Ok(Envelope::encode::<_, Error>(value)?.decode()?)
}

/// How many results go into each part of a tuple of so many.
pub fn part_len(count: usize) -> usize {
    count.div_ceil(PARTS_LIMIT)
}

pub fn split(whole: ObjectRef<Value>, count: usize) -> Vec<ObjectRef<Value>> {
    if count == 1 {
        return vec![whole];
    }
    let len = part_len(count);
    let parts = stayput_actor_core::driver::parts(&whole, count.div_ceil(len)).into_iter();
    parts
        .zip((0..count).step_by(len))
        .flat_map(|(part, at)| split(part, len.min(count - at)))
        .collect()
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::None => to.serialize_unit(),
            Self::Bool(it) => it.serialize(to),
            Self::Int(it) => it.serialize(to),
            Self::Unsigned(it) => it.serialize(to),
            Self::Float(it) => to.serialize_newtype_struct(ANY_FLOAT_NAME, it),
            Self::Text(it) => it.serialize(to),
            Self::Bytes(it) => to.serialize_bytes(it),
            Self::List(it) => it.serialize(to),
            Self::Map(entries) => to.collect_map(entries.iter().map(|(key, value)| (key, value))),
            Self::Tensor(it) => it.serialize(to),
            Self::Ref(it) => it.serialize(to),
        }
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(AnyValue)
    }
}

struct AnyValue;

macro_rules! visit {
    ($($method:ident($($it:ident: $type:ty)?) => $value:expr;)*) => {$(
        fn $method<E>(self $(, $it: $type)?) -> Result<Value, E> {
            Ok($value)
        }
    )*};
}

impl<'de> Visitor<'de> for AnyValue {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value that Python has")
    }

    visit! {
        visit_unit() => Value::None;
        visit_none() => Value::None;
        visit_bool(it: bool) => Value::Bool(it);
        visit_i64(it: i64) => Value::Int(it);
        visit_u64(it: u64) => i64::try_from(it).map_or(Value::Unsigned(it), Value::Int);
        visit_f64(it: f64) => Value::Float(it);
        visit_str(it: &str) => Value::Text(it.into());
        visit_bytes(it: &[u8]) => Value::Bytes(it.into());
    }

    fn visit_some<D: Deserializer<'de>>(self, inner: D) -> Result<Value, D::Error> {
        Value::deserialize(inner)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let mut entries = Vec::new();
        while let Some(key) = map.next_key()? {
            match &key {
                Value::Text(text) if text == TENSOR_KEY => return entry(TENSOR_KEY, map),
                Value::Text(text) if text == HOLD_KEY => return entry(HOLD_KEY, map),
                _ => entries.push((key, map.next_value()?)),
            }
        }
        Ok(Value::Map(entries))
    }
}

/// The tensor or the ref that a map stands for, whose one key has been read.
pub fn entry<'de, A: MapAccess<'de>>(key: &'static str, map: A) -> Result<Value, A::Error> {
    let again = MapAccessDeserializer::new(KeyAgain(Some(key), map));
    match key {
        TENSOR_KEY => Deserialize::deserialize(again).map(Value::Tensor),
        _ => Deserialize::deserialize(again).map(Value::Ref),
    }
}

/// A map whose first key has been read.
struct KeyAgain<A>(Option<&'static str>, A);

impl<'de, A: MapAccess<'de>> MapAccess<'de> for KeyAgain<A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, A::Error> {
        self.0.take().map(|key| seed.deserialize(BorrowedStrDeserializer::new(key))).transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, A::Error> {
        self.1.next_value_seed(seed)
    }
}
