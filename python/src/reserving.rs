//! A placement group, from when it is asked for until it is removed.

use futures::FutureExt;
use futures::future::{AbortHandle, Aborted, BoxFuture, Shared, abortable};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stayput::{Packing, PlacementGroup};
use stayput_actor_core::driver;

use crate::carried::Opaque;
use crate::cluster::Needs;
use crate::errors::OrRaise;
use crate::value::recast;
use crate::waiting::wait_for;

type Outcome = Result<stayput::Result<PlacementGroup>, Aborted>;

#[pyclass(frozen, module = "stayput._native")]
pub struct Reserving {
    outcome: Shared<BoxFuture<'static, Outcome>>,
    abort: AbortHandle,
}

impl Reserving {
    fn reserved(&self) -> Option<PlacementGroup> {
        self.outcome.clone().now_or_never()?.ok()?.ok()
    }
}

#[pymethods]
impl Reserving {
    #[new]
    fn new(bundles: Vec<Bound<'_, Needs>>, strategy: &str) -> PyResult<Self> {
        let packing = match strategy {
            "PACK" => Packing::Pack,
            "SPREAD" => Packing::Spread,
            "STRICT_PACK" => Packing::StrictPack,
            "STRICT_SPREAD" => Packing::StrictSpread,
            other => return Err(PyValueError::new_err(format!("there is no strategy {other:?}"))),
        };
        let bundles = Vec::from_iter(bundles.iter().map(|bundle| bundle.get().0.clone()));
        let (outcome, abort) = abortable(PlacementGroup::reserve(bundles, packing));
        let reserving = Self { outcome: outcome.boxed().shared(), abort };
        // The first look asks the head.
        reserving.reserved();
        Ok(reserving)
    }

    /// Each bundle's node, once all are reserved.
    fn nodes(&self) -> Option<Vec<String>> {
        Some(self.reserved()?.nodes().to_vec())
    }

    /// `None` if it is removed meanwhile.
    fn wait(&self, py: Python<'_>) -> PyResult<Option<Opaque>> {
        let Ok(group) = wait_for(py, self.outcome.clone())? else { return Ok(None) };
        Ok(Some(Opaque(recast(&group.or_raise()?).or_raise()?)))
    }

    fn remove(&self, py: Python<'_>) -> PyResult<()> {
        self.abort.abort();
        let Some(group) = self.reserved() else { return Ok(()) };
        wait_for(py, driver::remove_group(&group))?.or_raise()
    }
}
