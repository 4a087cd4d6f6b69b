//! Collective operations among actors.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stayput::collective::{self, ReduceOp};

use crate::actors::Handle;
use crate::carried::Opaque;
use crate::errors::OrRaise;
use crate::tensors::Tensor;
use crate::value::recast;
use crate::waiting::wait_for;

fn reduction(name: &str) -> PyResult<ReduceOp> {
    match name {
        "SUM" => Ok(ReduceOp::Sum),
        "PRODUCT" => Ok(ReduceOp::Product),
        "MIN" => Ok(ReduceOp::Min),
        "MAX" => Ok(ReduceOp::Max),
        other => Err(PyValueError::new_err(format!("there is no reduction {other:?}"))),
    }
}

#[pyclass(frozen, module = "stayput._native")]
pub struct Group(collective::Group);

#[pymethods]
impl Group {
    /// Forms one whose ranks are the actors' positions, in the form in which it travels.
    #[staticmethod]
    fn form(py: Python<'_>, actors: Vec<Bound<'_, Handle>>) -> PyResult<Opaque> {
        let actors = Vec::from_iter(actors.iter().map(|actor| actor.get().actor()));
        let group = wait_for(py, collective::Group::of(&actors))?.or_raise()?;
        recast(&group).map(Opaque).or_raise()
    }

    #[new]
    fn new(formed: &Opaque) -> PyResult<Self> {
        recast(&formed.0).map(Self).or_raise()
    }

    fn rank(&self) -> PyResult<usize> {
        self.0.rank().or_raise()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        wait_for(py, self.0.barrier())?.or_raise()
    }

    fn broadcast(&self, py: Python<'_>, tensor: &Tensor, root: usize) -> PyResult<Tensor> {
        wait_for(py, self.0.broadcast(&tensor.0, root))?.map(Tensor).or_raise()
    }

    fn all_reduce(&self, py: Python<'_>, tensor: &Tensor, op: &str) -> PyResult<Tensor> {
        wait_for(py, self.0.all_reduce(&tensor.0, reduction(op)?))?.map(Tensor).or_raise()
    }

    fn reduce(
        &self,
        py: Python<'_>,
        tensor: &Tensor,
        op: &str,
        root: usize,
    ) -> PyResult<Option<Tensor>> {
        Ok(wait_for(py, self.0.reduce(&tensor.0, reduction(op)?, root))?.or_raise()?.map(Tensor))
    }

    fn all_gather(&self, py: Python<'_>, tensor: &Tensor) -> PyResult<Vec<Tensor>> {
        Ok(wait_for(py, self.0.all_gather(&tensor.0))?
            .or_raise()?
            .into_iter()
            .map(Tensor)
            .collect())
    }

    fn reduce_scatter(&self, py: Python<'_>, tensor: &Tensor, op: &str) -> PyResult<Tensor> {
        wait_for(py, self.0.reduce_scatter(&tensor.0, reduction(op)?))?.map(Tensor).or_raise()
    }

    fn send(&self, py: Python<'_>, tensor: &Tensor, to: usize) -> PyResult<()> {
        wait_for(py, self.0.send(&tensor.0, to))?.or_raise()
    }

    /// `like` only gives the type, the shape and the device.
    fn receive(&self, py: Python<'_>, like: &Tensor, source: usize) -> PyResult<Tensor> {
        wait_for(py, self.0.recv(like.0.clone(), source))?.map(Tensor).or_raise()
    }
}
