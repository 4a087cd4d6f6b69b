//! What Python carries and does not look into: refs, tensors, handles and other values of Rust's.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyList};

use crate::actors::Handle;
use crate::errors::OrRaise;
use crate::refs::ObjectRef;
use crate::tensors::Tensor;
use crate::value::{Value, recast};

/// The one key of a map that stands for a pickled object. No other key starts with a zero byte.
pub const PICKLED: &str = "\0Python";
/// The one key of a handle's serde form.
pub const HANDLE: &str = "handle";

/// A value of Rust's that Python only carries.
#[pyclass(frozen, module = "stayput._native")]
pub struct Opaque(pub Value);

/// `None` for an object of any other class.
pub fn of_native(object: &Bound<'_, PyAny>) -> PyResult<Option<Value>> {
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

pub fn to_native(py: Python<'_>, value: Value) -> PyResult<Bound<'_, PyAny>> {
    match value {
        Value::Ref(object) => ObjectRef::new(object).into_bound_py_any(py),
        Value::Tensor(tensor) => Tensor(*tensor).into_bound_py_any(py),
        _ if is_handle(&value) => Handle(recast(&value).or_raise()?).into_bound_py_any(py),
        _ => Opaque(value).into_bound_py_any(py),
    }
}

fn is_handle(value: &Value) -> bool {
    let Value::Map(entries) = value else { return false };
    matches!(&entries[..], [(Value::Text(key), Value::List(parts))]
        if key == HANDLE && matches!(parts[..], [Value::Ref(_), _, Value::Bool(_), _]))
}

/// If a dict has a handle's serde form, the list in it.
pub fn parts_of_handle<'py>(dict: &Bound<'py, PyDict>) -> Option<Bound<'py, PyList>> {
    let parts = (dict.len() == 1).then(|| dict.get_item(pyo3::intern!(dict.py(), HANDLE)))?;
    let parts = parts.ok()??.cast_into_exact::<PyList>().ok().filter(|it| it.len() == 4)?;
    let is_handle = parts.get_item(0).ok()?.is_exact_instance_of::<ObjectRef>()
        && parts.get_item(2).ok()?.is_exact_instance_of::<PyBool>();
    is_handle.then_some(parts)
}
