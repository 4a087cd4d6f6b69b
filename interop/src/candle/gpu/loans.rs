//! Memory of ours that candle computes on in place.
//!
//! candle's storage frees its address when it is dropped, and tells nobody. So each loan keeps a
//! tensor of candle's on that storage. When that is its last holder, the address is taken out.
//!
//! Invariant: a lent tensor is in its loan and nowhere else, so candle's writes reach no other holder.

#![allow(unsafe_code)]

use std::any::Any;
use std::collections::BTreeMap;
use std::mem::{self, ManuallyDrop};
use std::ptr;
use std::sync::{Arc, Weak};

use candle_core::cuda::cudarc::driver::DevicePtr;
use candle_core::{CpuStorage, CudaDevice, Storage, StorageRef};
use parking_lot::Mutex;
use stayput_gpu_objects::Tensor;
use stayput_gpu_objects::cuda::{self, Stream};

use super::slices::{Slices, into_tensor, new_slices, with_slice};
use crate::InteropError;
use crate::candle::{failed, types};

/// By the address of candle's storage.
static LOANS: Mutex<BTreeMap<usize, Loan>> = Mutex::new(BTreeMap::new());

struct Loan {
    /// It has one dimension, as `kept` has. candle's stream is tracked for it.
    tensor: Tensor,
    kept: candle_core::Tensor,
    storage: Weak<dyn Any + Send + Sync>,
    stream: Stream,
}

/// The storage that a tensor shares with its views.
fn storage_of(tensor: &candle_core::Tensor) -> Weak<dyn Any + Send + Sync> {
    let lock = StorageRef::rwlock(&tensor.storage_and_layout().0);
    // SAFETY: the release of candle that `Cargo.toml` pins has that lock in an `Arc`, which the
    // tensor keeps alive. This one is never dropped, so the count is left as it was.
    let shared = ManuallyDrop::new(unsafe { Arc::from_raw(ptr::from_ref(lock)) });
    Arc::downgrade(&shared) as _
}

impl Loan {
    fn is_over(&self) -> bool {
        self.storage.strong_count() == 1
    }

    /// Takes the address out of the storage of a loan that [is over](Self::is_over).
    fn end(self) -> Option<(Tensor, Stream)> {
        let lock = StorageRef::rwlock(&self.kept.storage_and_layout().0);
        let storage = mem::replace(&mut *lock.write(), Storage::Cpu(CpuStorage::U8(Vec::new())));
        if let Storage::Cuda(storage) = storage
            && Ok(with_slice!(&storage.slice, it => it.device_ptr(it.stream()).0))
                == self.tensor.device_address()
        {
            with_slice!(storage.slice, it => it.leak());
            return Some((self.tensor, self.stream));
        }
        // A custom operation has moved the slice out, so it may be in use for ever.
        mem::forget(self.tensor);
        None
    }
}

fn sweep() -> bool {
    let mut loans = LOANS.lock();
    loans.extract_if(.., |_, loan| loan.is_over()).for_each(|(_, loan)| drop(loan.end()));
    !loans.is_empty()
}

/// Gives candle a tensor that is not empty: as it lies if it is unique and on that GPU.
pub fn lend(tensor: Tensor, device: &CudaDevice) -> Result<candle_core::Tensor, InteropError> {
    let (theirs, dtype) = (device.cuda_stream(), types::theirs(tensor.dtype())?);
    let stream = Stream::try_from(&theirs)?;
    if !tensor.is_unique() || tensor.device() != stream.device() {
        return super::to_candle(&tensor, device);
    }
    let (shape, len, address) = (tensor.shape(), tensor.numel(), tensor.device_address()?);
    let flat = tensor.reshape(&[len])?;
    stream.track(&flat)?;
    // SAFETY: the address has that many elements of the type, and is candle's alone to write. The
    // slice is never dropped: the loan, which is made before anything can fail, leaks it.
    let slices = new_slices!(dtype, unsafe { theirs.upgrade_device_ptr(address, len) })?;
    let kept = into_tensor(slices, device, &[len]);
    let (storage, lent) = (storage_of(&kept), kept.reshape(shape));
    LOANS.lock().insert(storage.as_ptr().addr(), Loan { tensor: flat, kept, storage, stream });
    cuda::keep_sweeping(tensor.device(), sweep)?;
    lent.map_err(failed)
}

/// The lent memory that a contiguous tensor lies in, if no other tensor of candle's holds any of
/// it. Otherwise the tensor comes back.
pub fn take_back(
    tensor: candle_core::Tensor,
) -> Result<Result<Tensor, candle_core::Tensor>, InteropError> {
    let (key, layout) = (storage_of(&tensor).as_ptr().addr(), tensor.layout().clone());
    let mut loans = LOANS.lock();
    let (Some(loan), Some((start, end))) = (loans.get(&key), layout.contiguous_offsets()) else {
        return Ok(Err(tensor));
    };
    // Only now does the count tell whether it had clones.
    drop(tensor);
    if !loan.is_over() {
        let same = loan.kept.narrow(0, start, end - start).and_then(|it| it.reshape(layout.dims()));
        return same.map(Err).map_err(failed);
    }
    let ended = loans.remove(&key).and_then(Loan::end);
    let (whole, stream) = ended.ok_or_else(|| failed("a custom operation replaced its memory"))?;
    stream.go_first()?;
    Ok(Ok(whole.slice(0, start..end)?.reshape(layout.dims())?))
}
