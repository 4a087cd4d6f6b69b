//! Python's objects, made straight from the serde form that [`sending`](crate::sending) describes.

use std::fmt;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString};
use rustc_hash::FxHashMap;
use serde::de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use stayput_gpu_objects::{Envelope, HOLD_KEY, TENSOR_KEY, TensorKey};

use crate::carried::{HANDLE, PICKLED, parts_of_handle, to_native};
use crate::errors::OrRaise;
use crate::hooks::Hook;
use crate::sending::{Reader, Sent};
use crate::value::{Value, entry, recast};

/// How many keys of one value's dicts are made once, however often they come.
const KEYS_KEPT: usize = 1024;
/// The garbage collector pauses for a value this large. It would walk the growing value again and
/// again, and find nothing.
const UNCOLLECTED_FROM_BYTES: u64 = 256 << 10;

static LOAD: Hook = Hook::named("load");
static FROM_TENSOR: Hook = Hook::named("from_tensor");
static FROM_HANDLE: Hook = Hook::named("from_handle");

pub fn to_object<'py>(py: Python<'py>, envelope: &Envelope) -> PyResult<Bound<'py, PyAny>> {
    let make = || envelope.decode::<Received>().or_raise()?.bind(py);
    if envelope.len_bytes() < UNCOLLECTED_FROM_BYTES {
        return make();
    }
    let collector = py.import("gc")?;
    if !collector.call_method0("isenabled")?.is_truthy()? {
        return make();
    }
    collector.call_method0("disable")?;
    let made = make();
    collector.call_method0("enable").and(made)
}

/// An object, or the first exception in making it.
pub struct Received(PyResult<Py<PyAny>>);

impl Received {
    pub fn bind(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        Ok(self.0?.into_bound(py))
    }
}

impl<'de> Deserialize<'de> for Received {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Python::attach(|py| {
            let (tensors, keys, special_key, exception) = Default::default();
            let mut maker = Maker { py, tensors, keys, special_key, exception };
            let object = Make(&mut maker, Role::Whole).deserialize(from)?;
            Ok(Self(maker.exception.map_or(Ok(object.unbind()), Err)))
        })
    }
}

struct Maker<'py> {
    py: Python<'py>,
    /// Tensors that are tied become one object.
    tensors: FxHashMap<TensorKey, Bound<'py, PyAny>>,
    keys: FxHashMap<Box<str>, Bound<'py, PyAny>>,
    /// The last key, if it says that its map is no dict.
    special_key: Option<&'static str>,
    exception: Option<PyErr>,
}

impl<'py> Maker<'py> {
    /// serde's errors cannot carry an exception. So the first is kept, and no Python runs after it.
    fn attempt(
        &mut self,
        make: impl FnOnce(&mut Self) -> PyResult<Bound<'py, PyAny>>,
    ) -> Bound<'py, PyAny> {
        if self.exception.is_none() {
            match make(self) {
                Ok(object) => return object,
                Err(exception) => self.exception = Some(exception),
            }
        }
        self.py.None().into_bound(self.py)
    }

    fn key(&mut self, text: &str) -> Bound<'py, PyAny> {
        if let Some(known) = self.keys.get(text) {
            return known.clone();
        }
        let key = PyString::new(self.py, text).into_any();
        if self.keys.len() < KEYS_KEPT {
            self.keys.insert(text.into(), key.clone());
        }
        key
    }

    fn of_entry(&mut self, entry: Value) -> PyResult<Bound<'py, PyAny>> {
        let Value::Tensor(tensor) = &entry else { return to_native(self.py, entry) };
        let key = tensor.key();
        if let Some(known) = self.tensors.get(&key) {
            return Ok(known.clone());
        }
        let object = FROM_TENSOR.get(self.py)?.call1((to_native(self.py, entry)?,))?;
        self.tensors.insert(key, object.clone());
        Ok(object)
    }

    fn unpickled(&self, Pickle(pickle, beside): Pickle<'_>) -> PyResult<Bound<'py, PyAny>> {
        let beside = beside.into_iter().map(|value| to_native(self.py, value));
        let beside = beside.collect::<PyResult<Vec<_>>>()?;
        LOAD.get(self.py)?.call1((PyBytes::new(self.py, pickle), beside))
    }

    fn of_dict(&self, dict: Bound<'py, PyDict>) -> PyResult<Bound<'py, PyAny>> {
        let Some(parts) = parts_of_handle(&dict) else { return Ok(dict.into_any()) };
        let parts = recast(&Sent::new(&parts, Reader::Rust)?).or_raise()?;
        let handle = to_native(self.py, Value::Map(vec![(Value::Text(HANDLE.into()), parts)]))?;
        FROM_HANDLE.get(self.py)?.call1((handle,))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Whole,
    Part,
    /// A key of the whole, which cannot come again.
    OuterKey,
    InnerKey,
}

struct Make<'a, 'py>(&'a mut Maker<'py>, Role);

impl<'de, 'py> DeserializeSeed<'de> for Make<'_, 'py> {
    type Value = Bound<'py, PyAny>;

    #[inline(always)]
    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Self::Value, D::Error> {
        from.deserialize_any(self)
    }
}

macro_rules! visit {
    ($($method:ident($type:ty))*) => {$(
        #[inline(always)]
        fn $method<E: Error>(self, scalar: $type) -> Result<Self::Value, E> {
            scalar.into_bound_py_any(self.0.py).map_err(E::custom)
        }
    )*};
}

impl<'de, 'py> Visitor<'de> for Make<'_, 'py> {
    type Value = Bound<'py, PyAny>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value that Python has")
    }

    visit! {
        visit_bool(bool) visit_i64(i64) visit_u64(u64) visit_i128(i128) visit_u128(u128)
        visit_f64(f64) visit_bytes(&[u8])
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(self.0.py.None().into_bound(self.0.py))
    }

    fn visit_some<D: Deserializer<'de>>(self, inner: D) -> Result<Self::Value, D::Error> {
        self.deserialize(inner)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self::Value, E> {
        let Self(maker, role) = self;
        if matches!(role, Role::OuterKey | Role::InnerKey) {
            maker.special_key = [TENSOR_KEY, HOLD_KEY, PICKLED].into_iter().find(|it| *it == text);
        }
        Ok(if role == Role::InnerKey {
            maker.key(text)
        } else {
            PyString::new(maker.py, text).into_any()
        })
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let (Self(maker, role), mut objects) = (self, Vec::new());
        while let Some(object) = items.next_element_seed(Make(maker, Role::Part))? {
            objects.push(object);
        }
        let list = PyList::new(maker.py, objects).map_err(A::Error::custom)?;
        Ok(match role {
            Role::OuterKey | Role::InnerKey => list.to_tuple().into_any(),
            Role::Whole | Role::Part => list.into_any(),
        })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let Self(maker, role) = self;
        let role = if role == Role::Whole { Role::OuterKey } else { Role::InnerKey };
        let dict = PyDict::new(maker.py);
        while let Some(key) = map.next_key_seed(Make(maker, role))? {
            match maker.special_key.take() {
                Some(PICKLED) => {
                    let pickle = map.next_value()?;
                    return Ok(maker.attempt(|maker| maker.unpickled(pickle)));
                }
                Some(key) => {
                    let entry = entry(key, map)?;
                    return Ok(maker.attempt(|maker| maker.of_entry(entry)));
                }
                None => {
                    let value = map.next_value_seed(Make(maker, Role::Part))?;
                    maker.attempt(|_| dict.set_item(key, &value).map(|()| value));
                }
            }
        }
        Ok(maker.attempt(|maker| maker.of_dict(dict)))
    }
}

/// A pickle, and what is beside it.
struct Pickle<'de>(&'de [u8], Vec<Value>);

impl<'de> Deserialize<'de> for Pickle<'de> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_seq(Self(&[], Vec::new()))
    }
}

impl<'de> Visitor<'de> for Pickle<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a pickle")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut parts: A) -> Result<Self, A::Error> {
        self.0 = parts.next_element()?.ok_or_else(|| A::Error::invalid_length(0, &self))?;
        while let Some(value) = parts.next_element()? {
            self.1.push(value);
        }
        Ok(self)
    }
}
