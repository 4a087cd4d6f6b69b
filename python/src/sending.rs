//! Python's objects as [`Value`]s, and back.
//!
//! A tree of lists, dicts, numbers, text, bytes, refs and PyTorch's tensors is the same in Rust. Any
//! other object is pickled, with its tensors, refs and handles beside the pickle. For a Rust actor it is
//! made such a tree instead.

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use rustc_hash::{FxHashMap, FxHashSet};
use stayput_gpu_objects::TensorKey;

use crate::actors::Handle;
use crate::errors::OrRaise;
use crate::hooks::Hook;
use crate::refs::ObjectRef;
use crate::tensors::Tensor;
use crate::value::{Value, recast};

/// The one key of a map that stands for a pickled object. No other key starts with a zero byte.
const PICKLED: &str = "\0Python";
/// The codec's limit is a little higher.
const DEPTH_LIMIT: usize = 100;

static DUMP: Hook = Hook::named("dump");
static LOAD: Hook = Hook::named("load");
static IS_TENSOR: Hook = Hook::named("is_plain_tensor");
static FOR_RUST: Hook = Hook::named("for_rust");
static FROM_TENSOR: Hook = Hook::named("from_tensor");
static FROM_HANDLE: Hook = Hook::named("from_handle");
static PUBLISH: Hook = Hook::named("publish_tensors");

/// A value of Rust's that Python only carries.
#[pyclass(frozen, module = "stayput._native")]
pub struct Opaque(pub Value);

/// Who reads a value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    Python,
    Rust,
}

pub fn to_value(object: &Bound<'_, PyAny>, reader: Reader) -> PyResult<Value> {
    let mut walk = Walk { reader, containers: FxHashSet::default(), tensors: Vec::new() };
    let Some(mut value) = walk.value(object, 0)? else { return pickled(object) };
    if !walk.tensors.is_empty() {
        // Only now that the whole is known to be plain is any tensor copied.
        let published: Vec<Bound<'_, Tensor>> =
            PUBLISH.get(object.py())?.call1((walk.tensors,))?.extract()?;
        fill_in(&mut value, &mut published.iter().map(|tensor| tensor.get().0.clone()));
    }
    Ok(value)
}

fn pickled(object: &Bound<'_, PyAny>) -> PyResult<Value> {
    let (pickle, beside): (Bound<'_, PyBytes>, Vec<Bound<'_, PyAny>>) =
        DUMP.get(object.py())?.call1((object,))?.extract()?;
    let mut parts = vec![Value::Bytes(pickle.as_bytes().into())];
    for native in beside {
        parts.push(of_native(&native)?.ok_or_else(|| PyValueError::new_err("it is not native"))?);
    }
    Ok(Value::Map(vec![(Value::Text(PICKLED.into()), Value::List(parts))]))
}

fn of_native(object: &Bound<'_, PyAny>) -> PyResult<Option<Value>> {
    Ok(if let Ok(object) = object.cast_exact::<ObjectRef>() {
        Some(Value::Ref(object.get().claim().clone()))
    } else if let Ok(tensor) = object.cast_exact::<Tensor>() {
        Some(Value::Tensor(tensor.get().0.clone().into()))
    } else if let Ok(handle) = object.cast_exact::<Handle>() {
        Some(recast(&handle.get().0).or_raise()?)
    } else {
        object.cast_exact::<Opaque>().ok().map(|opaque| opaque.get().0.clone())
    })
}

struct Walk<'py> {
    reader: Reader,
    /// One that comes twice must be pickled to stay one.
    containers: FxHashSet<usize>,
    /// An empty tuple stands for each.
    tensors: Vec<Bound<'py, PyAny>>,
}

fn fill_in(value: &mut Value, tensors: &mut impl Iterator<Item = stayput::Tensor>) {
    match value {
        Value::Tuple(_) => {
            *value = tensors.next().map_or(Value::None, |it| Value::Tensor(it.into()))
        }
        Value::List(items) => items.iter_mut().for_each(|item| fill_in(item, tensors)),
        Value::Map(entries) => entries.iter_mut().for_each(|entry| fill_in(&mut entry.1, tensors)),
        _ => {}
    }
}

fn scalar(object: &Bound<'_, PyAny>) -> Option<Value> {
    if object.is_none() {
        Some(Value::None)
    } else if object.is_exact_instance_of::<PyInt>() {
        object.extract().map(Value::Int).or_else(|_| object.extract().map(Value::Unsigned)).ok()
    } else if let Ok(text) = object.cast_exact::<PyString>() {
        text.to_str()
            .ok()
            .filter(|text| !text.starts_with('\0'))
            .map(|text| Value::Text(text.into()))
    } else if let Ok(float) = object.cast_exact::<PyFloat>() {
        Some(Value::Float(float.value()))
    } else if let Ok(truth) = object.cast_exact::<PyBool>() {
        Some(Value::Bool(truth.is_true()))
    } else {
        object.cast_exact::<PyBytes>().ok().map(|bytes| Value::Bytes(bytes.as_bytes().into()))
    }
}

impl<'py> Walk<'py> {
    /// `None` if it must be pickled.
    fn value(&mut self, object: &Bound<'py, PyAny>, depth: usize) -> PyResult<Option<Value>> {
        if let Some(value) = scalar(object) {
            return Ok(Some(value));
        }
        let (py, is_for_python) = (object.py(), self.reader == Reader::Python);
        if depth > DEPTH_LIMIT {
            let reason = format!("a value for a Rust actor nests at most {DEPTH_LIMIT} deep");
            return if is_for_python { Ok(None) } else { Err(PyValueError::new_err(reason)) };
        }
        let mut is_again = || is_for_python && !self.containers.insert(object.as_ptr().addr());
        if let Ok(list) = object.cast_exact::<PyList>() {
            if is_again() {
                return Ok(None);
            }
            let items = list.iter().map(|item| self.value(&item, depth + 1));
            return Ok(items.collect::<PyResult<Option<_>>>()?.map(Value::List));
        }
        if let Ok(dict) = object.cast_exact::<PyDict>() {
            if is_again() {
                return Ok(None);
            }
            let entry = |(key, value)| {
                let key = if is_for_python { scalar(&key) } else { self.value(&key, depth + 1)? };
                let Some(key) = key else { return Ok(None) };
                Ok(self.value(&value, depth + 1)?.map(|value| (key, value)))
            };
            let entries = dict.copy()?.iter().map(entry).collect::<PyResult<Option<_>>>()?;
            // One that would be taken for a handle is pickled.
            return Ok(entries.map(Value::Map).filter(|map| !(is_for_python && is_handle(map))));
        }
        if object.is_exact_instance_of::<Opaque>() && is_for_python {
            return Ok(None);
        }
        if let Some(value) = of_native(object)? {
            return Ok(Some(value));
        }
        if !(is_for_python && object.is_exact_instance_of::<PyTuple>())
            && IS_TENSOR.get(py)?.call1((object, !is_for_python))?.is_truthy()?
        {
            self.tensors.push(object.clone());
            return Ok(Some(Value::Tuple(Vec::new())));
        }
        if is_for_python {
            Ok(None)
        } else {
            self.value(&FOR_RUST.get(py)?.call1((object,))?, depth + 1)
        }
    }
}

pub fn to_object<'py>(py: Python<'py>, value: &Value) -> PyResult<Bound<'py, PyAny>> {
    build(py, value, &mut FxHashMap::default())
}

/// Tensors that are tied become one object.
fn build<'py>(
    py: Python<'py>,
    value: &Value,
    tensors: &mut FxHashMap<TensorKey, Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    match value {
        Value::None => Ok(py.None().into_bound(py)),
        Value::Bool(it) => it.into_bound_py_any(py),
        Value::Int(it) => it.into_bound_py_any(py),
        Value::Unsigned(it) => it.into_bound_py_any(py),
        Value::Float(it) => it.into_bound_py_any(py),
        Value::Text(it) => it.into_bound_py_any(py),
        Value::Bytes(it) => Ok(PyBytes::new(py, it).into_any()),
        Value::List(items) | Value::Tuple(items) => {
            let items = items.iter().map(|item| build(py, item, tensors));
            items.collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
        }
        Value::Ref(_) => to_native(py, value),
        Value::Tensor(tensor) => {
            if let Some(known) = tensors.get(&tensor.key()) {
                return Ok(known.clone());
            }
            let object = FROM_TENSOR.get(py)?.call1((to_native(py, value)?,))?;
            tensors.insert(tensor.key(), object.clone());
            Ok(object)
        }
        Value::Map(entries) => match &entries[..] {
            [(Value::Text(key), Value::List(parts))] if key == PICKLED => unpickled(py, parts),
            _ if is_handle(value) => FROM_HANDLE.get(py)?.call1((to_native(py, value)?,)),
            _ => {
                let dict = PyDict::new(py);
                for (key, value) in entries {
                    let key = build(py, key, tensors)?;
                    let key =
                        key.cast::<PyList>().map_or(key.clone(), |it| it.to_tuple().into_any());
                    dict.set_item(key, build(py, value, tensors)?)?;
                }
                Ok(dict.into_any())
            }
        },
    }
}

fn unpickled<'py>(py: Python<'py>, parts: &[Value]) -> PyResult<Bound<'py, PyAny>> {
    let [Value::Bytes(pickle), beside @ ..] = parts else {
        return Err(PyValueError::new_err("a pickled value has no pickle"));
    };
    let beside = beside.iter().map(|value| to_native(py, value)).collect::<PyResult<Vec<_>>>()?;
    LOAD.get(py)?.call1((PyBytes::new(py, pickle), beside))
}

fn is_handle(value: &Value) -> bool {
    let Value::Map(entries) = value else { return false };
    matches!(&entries[..], [(Value::Text(key), Value::List(parts))]
        if key == "handle" && matches!(parts[..], [Value::Ref(_), _, Value::Bool(_), _]))
}

fn to_native<'py>(py: Python<'py>, value: &Value) -> PyResult<Bound<'py, PyAny>> {
    match value {
        Value::Ref(object) => ObjectRef::new(object.clone()).into_bound_py_any(py),
        Value::Tensor(tensor) => Tensor(stayput::Tensor::clone(tensor)).into_bound_py_any(py),
        _ if is_handle(value) => Handle(recast(value).or_raise()?).into_bound_py_any(py),
        _ => Opaque(value.clone()).into_bound_py_any(py),
    }
}
