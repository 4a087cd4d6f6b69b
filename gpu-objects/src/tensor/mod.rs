//! The tensor: typed, strided access to shared storage.
//!
//! Invariants:
//! 1. The span of a tensor's layout, from its offset, lies inside its storage.
//! 2. Its first element is aligned for its type.
//! 3. A tensor of a packed type is contiguous and fills whole bytes.

mod cast;
mod copy;
mod create;
mod queued_copy;
mod view;
mod write;

use std::fmt;
use std::ops::Range;

pub(crate) use copy::copy_elements;

use crate::layout::Layout;
use crate::storage::Storage;
use crate::{DType, Device, Element, Region, StorageId, TensorError, cuda};

/// An n-dimensional array on some device.
///
/// Cloning is cheap and shares the memory. A tensor can sit anywhere in a value that an actor takes
/// or returns; only its description travels with the value. Memory that is shared is never written:
/// see [`make_mut`](Self::make_mut) and [`unique`](Self::unique).
#[derive(Clone)]
pub struct Tensor {
    storage: Storage,
    offset_bytes: usize,
    dtype: DType,
    layout: Layout,
}

/// Equal for tensors that are the same view of the same memory, for as long as one of them lives.
#[derive(PartialEq, Eq, Hash)]
pub struct TensorKey(StorageId, usize, DType, Layout);

impl Tensor {
    #[doc(hidden)]
    pub fn key(&self) -> TensorKey {
        TensorKey(self.storage.id(), self.offset_bytes, self.dtype, self.layout.clone())
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each dimension. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// For each dimension, how many elements lie between neighbours.
    pub fn strides(&self) -> &[usize] {
        self.layout.strides()
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.layout.numel()
    }

    /// The size of the elements, laid out one after another.
    pub fn len_bytes(&self) -> usize {
        self.numel() * self.dtype.bits() / 8
    }

    /// Where the elements are.
    pub fn device(&self) -> Device {
        self.storage.device()
    }

    /// Whether the elements lie in row-major order with no gaps.
    pub fn is_contiguous(&self) -> bool {
        self.layout.is_contiguous()
    }

    /// False after a failed fetch, or run of a plan, into this tensor. It cannot be read or sent
    /// until it is filled again or overwritten.
    pub fn is_valid(&self) -> bool {
        self.storage.is_valid()
    }

    /// Whether both tensors are views of one allocation.
    pub fn shares_storage(&self, other: &Tensor) -> bool {
        self.storage.id() == other.storage.id()
    }

    /// The bytes of a contiguous host tensor, with no copy.
    pub fn as_bytes(&self) -> Result<&[u8], TensorError> {
        let bytes = self.span_bytes()?;
        if self.is_contiguous() { Ok(bytes) } else { Err(TensorError::NotContiguous) }
    }

    /// The elements of a contiguous host tensor, with no copy.
    pub fn as_slice<T: Element>(&self) -> Result<&[T], TensorError> {
        self.check_dtype(T::DTYPE)?;
        T::cast(self.as_bytes()?).ok_or(TensorError::NotBool)
    }

    /// The bytes of a host tensor from its first element to its last, gaps included.
    #[doc(hidden)]
    pub fn span_bytes(&self) -> Result<&[u8], TensorError> {
        self.check_valid()?;
        self.storage.host(self.span()).ok_or_else(|| self.not_on_host())
    }

    /// The same, as elements.
    #[doc(hidden)]
    pub fn as_span<T: Element>(&self) -> Result<&[T], TensorError> {
        self.check_dtype(T::DTYPE)?;
        T::cast(self.span_bytes()?).ok_or(TensorError::NotBool)
    }

    /// The address of the first element on an accelerator, for a kernel that only reads. It is zero
    /// if there are no elements.
    ///
    /// Work that is queued on the device's stream while the tensor lives may use it, even if that
    /// work ends after the tensor is dropped.
    pub fn device_address(&self) -> Result<u64, TensorError> {
        self.check_valid()?;
        if self.device().is_cpu() {
            return Err(
                Device::CPU.error("the tensor is on the host; call to_device() first".into())
            );
        }
        Ok(self
            .storage
            .device_memory()
            .map_or(0, |memory| memory.address() + self.offset_bytes as u64))
    }

    /// A copy of the elements in row-major order, from any layout and any device. It waits for the
    /// work that is queued on the device.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>, TensorError> {
        self.check_dtype(T::DTYPE)?;
        Ok(self.to_device(Device::CPU)?.contiguous()?.as_slice()?.to_vec())
    }

    fn span(&self) -> Range<usize> {
        self.offset_bytes..self.offset_bytes + self.layout.span_bytes(self.dtype)
    }

    #[doc(hidden)]
    pub fn check_valid(&self) -> Result<(), TensorError> {
        if self.is_valid() { Ok(()) } else { Err(TensorError::Invalid) }
    }

    fn check_dtype(&self, asked: DType) -> Result<(), TensorError> {
        if self.dtype == asked {
            Ok(())
        } else {
            Err(TensorError::DType { actual: self.dtype, asked })
        }
    }

    fn not_on_host(&self) -> TensorError {
        TensorError::NotOnHost { device: self.device().to_string() }
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }

    pub(crate) fn storage(&self) -> &Storage {
        &self.storage
    }

    /// Equal for tensors that cover the same bytes.
    pub(crate) fn region_key(&self) -> (StorageId, Range<usize>) {
        (self.storage.id(), self.span())
    }

    /// The bytes from the first element to the last.
    #[doc(hidden)]
    pub fn into_region(self) -> Region {
        Region { range: self.span(), storage: self.storage }
    }

    #[doc(hidden)]
    pub fn from_contiguous(
        region: Region,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self, TensorError> {
        Self::from_region(region, dtype, Layout::contiguous(shape)?)
    }

    /// Checks the module's invariants, since the parts may come from a peer.
    pub(crate) fn from_region(
        region: Region,
        dtype: DType,
        layout: Layout,
    ) -> Result<Self, TensorError> {
        check_fit(&region, dtype, &layout)?;
        Ok(Self { offset_bytes: region.range.start, storage: region.storage, dtype, layout })
    }
}

fn check_fit(region: &Region, dtype: DType, layout: &Layout) -> Result<(), TensorError> {
    layout.len_bytes(dtype)?;
    let on_host = region.as_host().filter(|bytes| !bytes.is_empty()).map(|b| b.as_ptr().addr());
    let address = on_host.or_else(|| Some(cuda::place(region)?.1)).unwrap_or(0);
    if layout.span_bytes(dtype) != region.len_bytes()
        || !address.is_multiple_of(dtype.size_bytes())
        || (dtype.is_packed() && !layout.is_contiguous())
    {
        let reason = format!("as {dtype} it does not fit its {} bytes", region.len_bytes());
        return Err(TensorError::shape(layout.shape(), reason));
    }
    Ok(())
}

/// Tensors are equal when their types, shapes and bytes are, whatever their strides and devices.
/// So a NaN equals itself, and a tensor that cannot be read equals nothing.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        let readable = |tensor: &Tensor| tensor.to_device(Device::CPU)?.contiguous();
        self.dtype == other.dtype
            && self.shape() == other.shape()
            && match (readable(self), readable(other)) {
                (Ok(a), Ok(b)) => matches!((a.as_bytes(), b.as_bytes()), (Ok(a), Ok(b)) if a == b),
                _ => false,
            }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({} {:?} on {})", self.dtype, self.shape(), self.device())
    }
}
