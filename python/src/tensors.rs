//! The runtime's tensors, whose memory Python wraps by its address.

#![allow(unsafe_code)]

use std::{ptr, slice};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stayput::cuda::Stream;
use stayput::{DType, Device};
use stayput_gpu_objects::host::PrivateMapping;

use crate::errors::OrRaise;

pub fn dtype_named(name: &str) -> PyResult<DType> {
    let found = DType::ALL.iter().find(|dtype| dtype.to_string() == name);
    found.copied().ok_or_else(|| PyValueError::new_err(format!("there is no type {name:?}")))
}

/// Zero if it has no elements.
pub fn address(tensor: &stayput::Tensor) -> PyResult<u64> {
    match tensor.device().is_cpu() {
        _ if tensor.numel() == 0 => Ok(0),
        true => {
            tensor.span_bytes().map(|bytes| bytes.as_ptr().expose_provenance() as u64).or_raise()
        }
        false => tensor.device_address().or_raise(),
    }
}

/// Says that one of PyTorch's streams uses a GPU tensor.
pub fn track(tensor: &stayput::Tensor, stream: usize) -> PyResult<()> {
    // SAFETY: only the package calls this, with the tensor's device's current stream. PyTorch
    // never destroys one.
    let stream = unsafe { Stream::from_raw(tensor.device(), stream, ()) };
    stream.and_then(|stream| stream.track(tensor)).or_raise()
}

/// It keeps its memory as it is, but for Python's own writes to one that it has allocated.
#[pyclass(frozen, weakref, module = "stayput._native")]
pub struct Tensor(pub stayput::Tensor);

#[pymethods]
impl Tensor {
    #[staticmethod]
    fn allocate(py: Python<'_>, device: &str, dtype: &str, shape: Vec<usize>) -> PyResult<Self> {
        let (device, dtype) = (device.parse().or_raise()?, dtype_named(dtype)?);
        py.detach(|| stayput::Tensor::allocate(device, dtype, &shape)).map(Self).or_raise()
    }

    /// A copy of so many bytes of host memory.
    #[staticmethod]
    fn copy_of(
        py: Python<'_>,
        address: usize,
        len_bytes: usize,
        dtype: &str,
        shape: Vec<usize>,
    ) -> PyResult<Self> {
        let dtype = dtype_named(dtype)?;
        // SAFETY: only the package calls this, with the bytes of a tensor that it holds meanwhile.
        let bytes =
            unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(address), len_bytes) };
        py.detach(|| stayput::Tensor::from_bytes(dtype, &shape, bytes)).map(Self).or_raise()
    }

    #[getter]
    fn address(&self) -> PyResult<u64> {
        address(&self.0)
    }

    /// From the first element to the last.
    #[getter]
    fn span_bytes(&self) -> usize {
        self.0.clone().into_region().len_bytes()
    }

    #[getter]
    fn device(&self) -> String {
        self.0.device().to_string()
    }

    #[getter]
    fn dtype(&self) -> String {
        self.0.dtype().to_string()
    }

    #[getter]
    fn shape(&self) -> Vec<usize> {
        self.0.shape().into()
    }

    /// Whether no object, reader or other view has its memory.
    fn is_unique(&self) -> bool {
        self.0.is_unique()
    }

    /// A contiguous part of its bytes, as any type.
    fn view(&self, start: usize, end: usize, dtype: &str, shape: Vec<usize>) -> PyResult<Self> {
        let part = self.0.clone().into_region().slice(start..end).or_raise()?;
        stayput::Tensor::from_contiguous(part, dtype_named(dtype)?, &shape).map(Self).or_raise()
    }

    /// Itself, or a copy with no gaps and in row-major order.
    fn contiguous(&self, py: Python<'_>) -> PyResult<Self> {
        py.detach(|| self.0.contiguous()).map(Self).or_raise()
    }

    fn track(&self, stream: usize) -> PyResult<()> {
        track(&self.0, stream)
    }

    /// The same host memory again, where a write goes to a copy of its page.
    fn map_privately(&self) -> PyResult<Mapping> {
        PrivateMapping::of(&self.0).map(Mapping).or_raise()
    }
}

#[pyclass(frozen, module = "stayput._native")]
pub struct Mapping(PrivateMapping);

#[pymethods]
impl Mapping {
    #[getter]
    fn address(&self) -> usize {
        self.0.address()
    }
}

/// The identities of the GPUs that this process sees.
#[pyfunction]
pub fn gpus(py: Python<'_>) -> Vec<String> {
    let seen = py.detach(|| Device::discover("cuda")).unwrap_or_default();
    seen.iter().filter_map(|device| Some(device.info()?.id().to_owned())).collect()
}
