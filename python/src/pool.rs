//! GPU memory for PyTorch's caching allocator, which takes *segments* of it and cuts them into blocks.
//!
//! PyTorch lets the GIL go without PyO3's knowing. So what it calls here must not touch Python, and
//! neither must any drop that it can cause.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::mpsc::{self, Sender};
use std::{io, ptr, thread};

use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stayput::{DType, Device};
use stayput_gpu_objects::{BoxError, Region, cuda};

use crate::errors::OrRaise;
use crate::tensors::{Tensor, dtype_named};

/// By address.
static SEGMENTS: Mutex<BTreeMap<usize, Region>> = Mutex::new(BTreeMap::new());

/// # Safety
///
/// As for [`stayput_pool_allocate`].
unsafe fn allocate(len_bytes: usize, index: c_int, stream: usize) -> Result<usize, BoxError> {
    let device: Device = format!("cuda:{index}").parse()?;
    let segment = stayput::Tensor::allocate(device, DType::U8, &[len_bytes])?;
    // SAFETY: the caller's promise.
    unsafe { cuda::Stream::from_raw(device, stream, ()) }?.track(&segment)?;
    let address = segment.device_address()? as usize;
    SEGMENTS.lock().insert(address, segment.into_region());
    Ok(address)
}

/// PyTorch takes null for a full GPU. It then frees what it has cached, and asks again.
///
/// # Safety
///
/// `stream` must be one of that GPU's, and never be destroyed.
// SAFETY: no other symbol has this name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stayput_pool_allocate(
    len_bytes: usize,
    device: c_int,
    stream: *mut c_void,
) -> *mut c_void {
    // SAFETY: the caller's promise.
    let address = unsafe { allocate(len_bytes, device, stream.addr()) };
    ptr::without_provenance_mut(address.unwrap_or(0))
}

// SAFETY: no other symbol has this name.
#[unsafe(no_mangle)]
pub extern "C" fn stayput_pool_free(segment: *mut c_void, _: usize, _: c_int, _: *mut c_void) {
    let freed = SEGMENTS.lock().remove(&segment.addr());
    drop(freed);
}

fn find(address: usize, len_bytes: usize) -> Option<Region> {
    let segments = SEGMENTS.lock();
    let (start, segment) = segments.range(..=address).next_back()?;
    segment.slice(address - start..(address - start).checked_add(len_bytes)?).ok()
}

#[pyfunction]
pub fn is_in_pool(address: usize) -> bool {
    find(address, 1).is_some()
}

/// An object that any thread may let go of, since one of its own takes the GIL for that.
struct Kept(Option<Py<PyAny>>, Sender<Py<PyAny>>);

impl Kept {
    fn new(object: Py<PyAny>) -> io::Result<Self> {
        static RELEASER: Mutex<Option<Sender<Py<PyAny>>>> = Mutex::new(None);
        let mut releaser = RELEASER.lock();
        let sender = match &*releaser {
            Some(sender) => sender,
            None => {
                let (sender, released) = mpsc::channel();
                let release = |object| _ = Python::try_attach(|_| drop(object));
                let thread = thread::Builder::new().name("stayput-pool".into());
                thread.spawn(move || released.into_iter().for_each(release))?;
                releaser.insert(sender)
            }
        };
        Ok(Self(Some(object), sender.clone()))
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        let _ = self.0.take().map(|object| self.1.send(object));
    }
}

/// Those bytes of a segment, as a tensor that keeps `keeper` for as long as anyone can read them.
#[pyfunction]
pub fn part_of_pool(
    address: usize,
    len_bytes: usize,
    dtype: &str,
    shape: Vec<usize>,
    keeper: Py<PyAny>,
) -> PyResult<Tensor> {
    let bytes =
        find(address, len_bytes).ok_or_else(|| PyValueError::new_err("it is in no pool"))?;
    let part = cuda::part(bytes, Kept::new(keeper)?).or_raise()?;
    stayput::Tensor::from_contiguous(part, dtype_named(dtype)?, &shape).map(Tensor).or_raise()
}
