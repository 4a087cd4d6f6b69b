//! Weight sync: a trainer's rank, and a generator's.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use stayput::reshard::{Move, Piece, Pieces, Plan};
use stayput::versions::{self, ShardPublisher, VersionId};
use stayput_gpu_objects::{from_plain, to_plain};
use tokio::sync::Mutex;

use crate::errors::OrRaise;
use crate::tensors::{Tensor, address, dtype_named, track};
use crate::waiting::{wait_for, wait_within};

/// Names one version of some weights.
#[pyclass(frozen, eq, hash, module = "stayput._native")]
#[derive(PartialEq, Hash)]
pub struct Version(VersionId);

#[pymethods]
impl Version {
    #[new]
    fn new(bytes: &[u8]) -> PyResult<Self> {
        from_plain(bytes).map(Self).or_raise()
    }

    fn __getnewargs__<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyBytes>,)> {
        Ok((PyBytes::new(py, &to_plain(&self.0).or_raise()?),))
    }

    /// It counts a name's versions from 1.
    #[getter]
    fn number(&self) -> u64 {
        self.0.number
    }

    /// The step that the trainer gave.
    #[getter]
    fn step(&self) -> u64 {
        self.0.step
    }

    fn __repr__(&self) -> String {
        self.0.to_string()
    }
}

/// A name, the tensor, the whole's shape, and where it starts in that.
type Part<'py> = (String, Bound<'py, Tensor>, Vec<usize>, Vec<usize>);

#[pyclass(frozen, module = "stayput._native")]
pub struct Publisher(Mutex<ShardPublisher>);

#[pymethods]
impl Publisher {
    #[new]
    fn new(py: Python<'_>, name: &str, rank: usize, ranks: usize) -> PyResult<Self> {
        Ok(Self(wait_for(py, ShardPublisher::open(name, rank, ranks))?.or_raise()?.into()))
    }

    fn publish(
        &self,
        py: Python<'_>,
        step: u64,
        parts: Vec<Part<'_>>,
    ) -> PyResult<Option<Version>> {
        let piece = |(name, tensor, whole, offsets): Part<'_>| {
            Ok((name, Piece::new(tensor.get().0.clone(), &whole, &offsets).or_raise()?))
        };
        let pieces = parts.into_iter().map(piece).collect::<PyResult<Pieces>>()?;
        let published = async { self.0.lock().await.publish(step, &pieces).await };
        Ok(wait_for(py, published)?.or_raise()?.map(Version))
    }
}

/// Each tensor's name and whole shape, once the name has a version.
#[pyfunction]
pub fn layout(py: Python<'_>, name: &str) -> PyResult<Vec<(String, Vec<usize>)>> {
    let layout = wait_for(py, versions::layout(name))?.or_raise()?;
    Ok(layout.iter().map(|(name, _, shape)| (name.into(), shape.into())).collect())
}

/// A name, the type and the device that it is wanted in, and the shape and the start of the part.
type Wanted = (String, String, String, Vec<usize>, Vec<usize>);

#[pyclass(frozen, module = "stayput._native")]
pub struct Replica(versions::Replica);

#[pymethods]
impl Replica {
    #[new]
    fn new(
        py: Python<'_>,
        name: &str,
        wanted: Vec<Wanted>,
        seat: Option<(String, usize, usize)>,
    ) -> PyResult<Self> {
        let mut plan = Plan::new(wait_for(py, versions::layout(name))?.or_raise()?);
        let mut buffers = std::collections::BTreeMap::new();
        for (name, dtype, device, shape, offsets) in wanted {
            let (dtype, ranges) = (dtype_named(&dtype)?, offsets.iter().zip(&shape).enumerate());
            let whole = Move::of(&name).cast(dtype);
            plan.add(ranges.fold(whole, |it, (dim, (&at, &len))| it.slice(dim, at..at + len)))
                .or_raise()?;
            buffers.insert(
                name,
                stayput::Tensor::allocate(device.parse().or_raise()?, dtype, &shape).or_raise()?,
            );
        }
        let opened = match seat {
            Some((generator, rank, ranks)) => wait_for(
                py,
                versions::Replica::open_rank(name, plan, buffers, &generator, rank, ranks),
            ),
            None => wait_for(py, versions::Replica::open(name, plan, buffers)),
        };
        opened?.map(Self).or_raise()
    }

    /// `None` once the time is up.
    fn fetch(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<Version>> {
        wait_within(py, timeout, self.0.fetch())?.transpose().map(|it| it.map(Version)).or_raise()
    }

    fn apply(&self, py: Python<'_>, version: &Version) -> PyResult<()> {
        wait_for(py, self.0.apply(version.0))?.or_raise()
    }

    fn version(&self) -> Option<Version> {
        self.0.version().map(Version)
    }

    /// Where each buffer lies, which holds while this lives and its process does not fork.
    fn addresses(&self, py: Python<'_>) -> PyResult<Vec<(String, u64)>> {
        let weights = wait_for(py, self.0.weights())?.or_raise()?;
        weights.iter().map(|(name, buffer)| Ok((name.clone(), address(buffer)?))).collect()
    }

    fn track(&self, py: Python<'_>, name: &str, stream: usize) -> PyResult<()> {
        let weights = wait_for(py, self.0.weights())?.or_raise()?;
        track(weights.get(name).ok_or_else(|| PyValueError::new_err(name.to_owned()))?, stream)
    }
}
