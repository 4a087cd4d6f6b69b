//! The functions of the package's Python half that this half calls.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

/// One of `stayput._hooks`.
pub struct Hook(&'static str, PyOnceLock<Py<PyAny>>);

impl Hook {
    pub const fn named(name: &'static str) -> Self {
        Self(name, PyOnceLock::new())
    }

    pub fn get<'py>(&self, py: Python<'py>) -> PyResult<&Bound<'py, PyAny>> {
        self.1.import(py, "stayput._hooks", self.0)
    }
}
