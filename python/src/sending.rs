//! Python's objects in their serde form.
//!
//! A tree of lists, dicts, numbers, text, bytes, refs and PyTorch's tensors is *plain*, and is the same
//! in Rust. Any other object is pickled, with its tensors, refs and handles beside the pickle. For a Rust
//! actor it is made such a tree instead.
//!
//! A first walk finds whether an object is plain, and makes its *leaves*: all that is neither a
//! container nor a scalar. A second writes it, and runs no Python.

use std::cell::RefCell;
use std::slice;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use rustc_hash::FxHashSet;
use serde::ser::{Error, SerializeTuple};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use stayput_gpu_objects::ANY_FLOAT_NAME;

use crate::carried::{Opaque, PICKLED, of_native, parts_of_handle};
use crate::hooks::Hook;
use crate::tensors::Tensor;
use crate::value::{Value, part_len};

/// The codec's limit is a little higher.
const DEPTH_LIMIT: usize = 100;

static DUMP: Hook = Hook::named("dump");
static IS_TENSOR: Hook = Hook::named("is_plain_tensor");
static FOR_RUST: Hook = Hook::named("for_rust");
static PUBLISH: Hook = Hook::named("publish_tensors");

/// Who reads a value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    Python,
    Rust,
}

/// What is about to be sent. It may change until it has been serialized.
pub enum Sent {
    /// With each of its leaves, in order, and what stands for that.
    Plain(Py<PyAny>, Vec<(Py<PyAny>, Leaf)>),
    /// The pickle, and then what is beside it.
    Pickled(Vec<Sent>),
    Carried(Value),
    /// It can be split.
    Tuple(Vec<Sent>),
}

pub enum Leaf {
    Carried(Value),
    /// A plainer object, whose own leaves come next.
    Converted(Py<PyAny>),
}

impl Sent {
    pub fn new(object: &Bound<'_, PyAny>, reader: Reader) -> PyResult<Self> {
        let (containers, leaves, tensors) = Default::default();
        let mut walk = Walk { reader, containers, leaves, tensors };
        if !walk.is_plain(object, 0)? {
            return Self::pickled(object);
        }
        let Walk { mut leaves, tensors, .. } = walk;
        if !tensors.is_empty() {
            // Only now that the whole is known to be plain is any tensor copied.
            let given = Vec::from_iter(tensors.iter().map(|&at| leaves[at].0.bind(object.py())));
            let published: Vec<Bound<'_, Tensor>> =
                PUBLISH.get(object.py())?.call1((given,))?.extract()?;
            for (at, tensor) in tensors.into_iter().zip(published) {
                leaves[at].1 = Leaf::Carried(Value::Tensor(tensor.get().0.clone().into()));
            }
        }
        Ok(Self::Plain(object.clone().unbind(), leaves))
    }

    fn pickled(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (pickle, beside): (Py<PyAny>, Vec<Bound<'_, PyAny>>) =
            DUMP.get(object.py())?.call1((object,))?.extract()?;
        let mut parts = vec![Self::Plain(pickle, Vec::new())];
        for native in beside {
            let value = of_native(&native)?;
            parts.push(Self::Carried(
                value.ok_or_else(|| PyValueError::new_err("it is not native"))?,
            ));
        }
        Ok(Self::Pickled(parts))
    }

    /// The next `count` results of one call, which [`split`](crate::value::split) gives a ref each.
    pub fn of_several(results: &mut impl Iterator<Item = Self>, count: usize) -> Self {
        if count == 1 {
            return results.next().expect("they were counted");
        }
        let len = part_len(count);
        let part = |at| Self::of_several(results, len.min(count - at));
        Self::Tuple((0..count).step_by(len).map(part).collect())
    }
}

#[derive(Clone, Copy)]
enum Scalar<'a> {
    None,
    Bool(bool),
    Int(i64),
    /// One that is too large for that.
    Unsigned(u64),
    Float(f64),
    Text(&'a str),
    Bytes(&'a [u8]),
}

#[inline(always)]
fn scalar<'a>(object: &'a Bound<'_, PyAny>) -> Option<Scalar<'a>> {
    if object.is_exact_instance_of::<PyInt>() {
        let signed = object.extract().ok().map(Scalar::Int);
        signed.or_else(|| object.extract().ok().map(Scalar::Unsigned))
    } else if let Ok(float) = object.cast_exact::<PyFloat>() {
        Some(Scalar::Float(float.value()))
    } else if let Ok(text) = object.cast_exact::<PyString>() {
        text.to_str().ok().filter(|text| !text.starts_with('\0')).map(Scalar::Text)
    } else if object.is_none() {
        Some(Scalar::None)
    } else if let Ok(truth) = object.cast_exact::<PyBool>() {
        Some(Scalar::Bool(truth.is_true()))
    } else {
        object.cast_exact::<PyBytes>().ok().map(|bytes| Scalar::Bytes(bytes.as_bytes()))
    }
}

struct Walk {
    reader: Reader,
    /// One that comes twice must be pickled to stay one.
    containers: FxHashSet<usize>,
    leaves: Vec<(Py<PyAny>, Leaf)>,
    /// The positions of the leaves that are tensors, and yet to be published.
    tensors: Vec<usize>,
}

impl Walk {
    /// False if it must be pickled.
    #[inline(always)]
    fn is_plain(&mut self, object: &Bound<'_, PyAny>, depth: usize) -> PyResult<bool> {
        if scalar(object).is_some() { Ok(true) } else { self.has_plain_parts(object, depth) }
    }

    fn has_plain_parts(&mut self, object: &Bound<'_, PyAny>, depth: usize) -> PyResult<bool> {
        let is_for_python = self.reader == Reader::Python;
        if depth > DEPTH_LIMIT {
            let reason = format!("a value for a Rust actor nests at most {DEPTH_LIMIT} deep");
            return if is_for_python { Ok(false) } else { Err(PyValueError::new_err(reason)) };
        }
        let mut is_again = || is_for_python && !self.containers.insert(object.as_ptr().addr());
        if let Ok(list) = object.cast_exact::<PyList>() {
            if is_again() {
                return Ok(false);
            }
            for item in list {
                if !self.is_plain(&item, depth + 1)? {
                    return Ok(false);
                }
            }
        } else if let Ok(dict) = object.cast_exact::<PyDict>() {
            if is_again() || (is_for_python && parts_of_handle(dict).is_some()) {
                return Ok(false);
            }
            // A leaf's hook lets other threads run, which could change the dict itself.
            for (key, value) in dict.copy()? {
                let is_key = match self.reader {
                    Reader::Python => scalar(&key).is_some(),
                    Reader::Rust => self.is_plain(&key, depth + 1)?,
                };
                if !is_key || !self.is_plain(&value, depth + 1)? {
                    return Ok(false);
                }
            }
        } else {
            return self.is_plain_leaf(object, depth);
        }
        Ok(true)
    }

    fn is_plain_leaf(&mut self, object: &Bound<'_, PyAny>, depth: usize) -> PyResult<bool> {
        let (py, is_for_python) = (object.py(), self.reader == Reader::Python);
        let must_pickle =
            object.is_exact_instance_of::<Opaque>() || object.is_exact_instance_of::<PyTuple>();
        if is_for_python && must_pickle {
            return Ok(false);
        }
        let value = if let Some(value) = of_native(object)? {
            value
        } else if IS_TENSOR.get(py)?.call1((object, !is_for_python))?.is_truthy()? {
            self.tensors.push(self.leaves.len());
            Value::None
        } else if is_for_python {
            return Ok(false);
        } else {
            let plainer = FOR_RUST.get(py)?.call1((object,))?;
            self.leaves.push((object.clone().unbind(), Leaf::Converted(plainer.clone().unbind())));
            return self.is_plain(&plainer, depth + 1);
        };
        self.leaves.push((object.clone().unbind(), Leaf::Carried(value)));
        Ok(true)
    }
}

impl Serialize for Sent {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Plain(object, leaves) => Python::attach(|py| {
                Part(object.bind(py).clone(), &RefCell::new(leaves.iter())).serialize(to)
            }),
            Self::Pickled(parts) => to.collect_map([(PICKLED, parts)]),
            Self::Carried(value) => value.serialize(to),
            Self::Tuple(parts) => {
                let mut tuple = to.serialize_tuple(parts.len())?;
                parts.iter().try_for_each(|part| tuple.serialize_element(part))?;
                tuple.end()
            }
        }
    }
}

/// A result's type must be one that can be read, too.
impl<'de> Deserialize<'de> for Sent {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Value::deserialize(from).map(Self::Carried)
    }
}

/// A part of a plain object, and the leaves that are yet to be written.
struct Part<'a, 'b, 'py>(Bound<'py, PyAny>, &'a RefCell<slice::Iter<'b, (Py<PyAny>, Leaf)>>);

impl Serialize for Part<'_, '_, '_> {
    #[inline(always)]
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match scalar(&self.0) {
            Some(Scalar::None) => to.serialize_unit(),
            Some(Scalar::Bool(it)) => to.serialize_bool(it),
            Some(Scalar::Int(it)) => to.serialize_i64(it),
            Some(Scalar::Unsigned(it)) => to.serialize_u64(it),
            Some(Scalar::Float(it)) => to.serialize_newtype_struct(ANY_FLOAT_NAME, &it),
            Some(Scalar::Text(it)) => to.serialize_str(it),
            Some(Scalar::Bytes(it)) => to.serialize_bytes(it),
            None => self.serialize_compound(to),
        }
    }
}

impl Part<'_, '_, '_> {
    #[inline(never)]
    fn serialize_compound<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let Self(object, leaves) = self;
        let part = |object| Part(object, leaves);
        if let Ok(list) = object.cast_exact::<PyList>() {
            return to.collect_seq(list.iter().map(part));
        }
        if let Ok(dict) = object.cast_exact::<PyDict>() {
            return to.collect_map(dict.iter().map(|(key, value)| (part(key), part(value))));
        }
        let leaf = leaves.borrow_mut().next().filter(|leaf| object.is(&leaf.0));
        match leaf.map(|leaf| &leaf.1) {
            Some(Leaf::Carried(value)) => value.serialize(to),
            Some(Leaf::Converted(plainer)) => part(plainer.bind(object.py()).clone()).serialize(to),
            None => Err(S::Error::custom("another thread changed it while it was being sent")),
        }
    }
}
