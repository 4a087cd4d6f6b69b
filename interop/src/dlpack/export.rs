//! Lending a tensor's memory to another library.

#![allow(unsafe_code)]

use std::ptr;

use dlpark::DlpackFlags;
use dlpark::ffi::{DLDevice, DLDeviceType, DLManagedTensorVersioned, DLPackVersion, DLTensor};
use dlpark::versioned::Dlpack;
use stayput_gpu_objects::cuda::{self, Lent, Stream};
use stayput_gpu_objects::{Fences, Tensor};

use super::{check_stream, describe, failed};
use crate::InteropError;

/// What the other library keeps until it calls the deleter.
#[repr(C)]
struct Export {
    managed: DLManagedTensorVersioned,
    shape: Vec<i64>,
    strides: Vec<i64>,
    _tensor: Tensor,
    _lent: Option<Lent>,
}

/// Lends a host or CUDA tensor with no copy, marked read-only.
///
/// On a GPU it first waits for the work that is queued there. Once the other library has let go,
/// the tensor is held until all the work that the process had queued on that GPU has ended.
/// [`to_dlpack_on`] does neither.
///
/// Some libraries, PyTorch among them, ignore the mark. Their writes would reach every holder of
/// the tensor, or fault if it is another process's, so give them [`into_dlpack`] if they may write.
pub fn to_dlpack(tensor: &Tensor) -> Result<Dlpack, InteropError> {
    export(tensor.clone(), false, None)
}

/// Gives a tensor away, writable. That is no copy if it [is unique](Tensor::is_unique).
pub fn into_dlpack(tensor: Tensor) -> Result<Dlpack, InteropError> {
    export(if tensor.is_unique() { tensor } else { tensor.copy()? }, true, None)
}

/// Like [`to_dlpack`], for a library that uses the tensor on this one stream of its GPU. The stream
/// is [tracked](Stream::track) for it, so no thread waits.
pub fn to_dlpack_on(tensor: &Tensor, stream: &Stream) -> Result<Dlpack, InteropError> {
    export(tensor.clone(), false, Some(stream))
}

/// Like [`into_dlpack`], with a stream as for [`to_dlpack_on`].
pub fn into_dlpack_on(tensor: Tensor, stream: &Stream) -> Result<Dlpack, InteropError> {
    export(if tensor.is_unique() { tensor } else { tensor.copy()? }, true, Some(stream))
}

fn export(
    mut tensor: Tensor,
    is_writable: bool,
    stream: Option<&Stream>,
) -> Result<Dlpack, InteropError> {
    check_stream(stream, tensor.device())?;
    tensor.check_valid()?;
    let unknown = || failed(format!("libraries pack {} differently; convert it", tensor.dtype()));
    let (dtype, on) = (describe(tensor.dtype()).ok_or_else(unknown)?, tensor.device());
    let mut lent = None;
    let (device_type, data) = match on.kind() {
        _ if on.is_cpu() && is_writable => {
            (DLDeviceType::CPU, tensor.make_mut_bytes()?.as_mut_ptr())
        }
        _ if on.is_cpu() => (DLDeviceType::CPU, tensor.span_bytes()?.as_ptr().cast_mut()),
        cuda::KIND => {
            match stream {
                Some(stream) => stream.track(&tensor)?,
                None => {
                    Fences::record([&tensor])?.wait()?;
                    // A library may call the deleter while its kernels are still queued.
                    lent = Some(Lent::new(tensor.clone())?);
                }
            }
            (DLDeviceType::CUDA, ptr::without_provenance_mut(tensor.device_address()? as usize))
        }
        other => return Err(failed(format!("it has no code for {other}; move it to the host"))),
    };
    let widen = |dims: &[usize]| dims.iter().map(|&dim| dim as i64).collect::<Vec<_>>();
    let (mut shape, mut strides) = (widen(tensor.shape()), widen(tensor.strides()));
    let managed = DLManagedTensorVersioned {
        version: DLPackVersion::CURRENT,
        manager_ctx: ptr::null_mut(),
        deleter: Some(delete),
        flags: if is_writable { DlpackFlags::empty() } else { DlpackFlags::READ_ONLY },
        dl_tensor: DLTensor {
            data: if tensor.numel() == 0 { ptr::null_mut() } else { data.cast() },
            device: DLDevice { device_type, device_id: on.index() as i32 },
            ndim: shape.len() as i32,
            dtype,
            shape: shape.as_mut_ptr(),
            strides: strides.as_mut_ptr(),
            byte_offset: 0,
        },
    };
    let export =
        Box::into_raw(Box::new(Export { managed, shape, strides, _tensor: tensor, _lent: lent }));
    // SAFETY: an `Export` starts with its managed tensor, and owns all that this points at until
    // the deleter runs, which any thread may do.
    unsafe { Dlpack::from_raw(export.cast()) }.map_err(failed)
}

unsafe extern "C" fn delete(managed: *mut DLManagedTensorVersioned) {
    if !managed.is_null() {
        // SAFETY: DLPack calls a deleter once, with the pointer that `export` took from a box.
        drop(unsafe { Box::from_raw(managed.cast::<Export>()) });
    }
}
