//! Other libraries' streams, and copies to and from those libraries' memory.

#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use super::gpu::Gpu;
use super::handles::RawStream;
use super::kernels::{Strided, queue_copy};
use crate::device::{OtherStream, OtherStreams};
use crate::layout::Layout;
use crate::{BoxError, DType, Device, Fence, Tensor, TensorError, codec};

/// `CU_STREAM_LEGACY`. The null handle means it too, and the next, `CU_STREAM_PER_THREAD`, takes
/// turns with it.
const LEGACY: usize = 1;

/// A stream of any library's, on one GPU.
///
/// The runtime knows only of the work on [its own stream](Self::of), until it is told to
/// [`track`](Self::track) another for some tensors.
#[derive(Clone)]
pub struct Stream(Arc<Shared>);

struct Shared {
    device: Device,
    gpu: Gpu,
    stream: RawStream,
    _owner: Box<dyn Any + Send + Sync>,
}

impl Stream {
    /// The runtime's own stream on a GPU, which lasts as long as the process.
    pub fn of(device: Device) -> Result<Self, TensorError> {
        // SAFETY: it is that GPU's, and is never destroyed.
        unsafe { Self::from_raw(device, device.context::<Gpu>()?.stream.raw(), ()) }
    }

    /// A GPU's default stream, which PyTorch and candle use unless they are given another. It
    /// stands for every thread's own default stream too.
    pub fn default_of(device: Device) -> Result<Self, TensorError> {
        // SAFETY: every context has it.
        unsafe { Self::from_raw(device, LEGACY, ()) }
    }

    /// The stream with a `CUstream` or `cudaStream_t` handle. 0, 1 and 2 are the
    /// [default stream](Self::default_of).
    ///
    /// # Safety
    ///
    /// It must be a stream of the device's primary context, and stay live until `owner` is dropped.
    /// That may be some time after the last tensor that it is tracked for. For a stream that is
    /// never destroyed, as PyTorch's are not, pass `()`.
    pub unsafe fn from_raw(
        device: Device,
        handle: usize,
        owner: impl Any + Send + Sync,
    ) -> Result<Self, TensorError> {
        let gpu = *device.context::<Gpu>()?;
        // The runtime's threads cannot name the caller's own default stream.
        let handle = if handle <= LEGACY + 1 { LEGACY } else { handle };
        // SAFETY: the caller's promise, since the owner is kept beside it.
        let stream = unsafe { RawStream::borrowed(gpu.context, handle) };
        Ok(Self(Arc::new(Shared { device, gpu, stream, _owner: Box::new(owner) })))
    }

    /// Its `CUstream` or `cudaStream_t` handle, for another library to queue work on.
    pub fn as_raw(&self) -> usize {
        self.0.stream.raw()
    }

    /// Its GPU.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// Says that this stream uses the tensors of its GPU that are in `value`, which is a tensor or
    /// any serde value. It does not wait.
    ///
    /// What is queued on this stream from now on runs after the work that makes them. And for as
    /// long as their memory lives, the runtime treats this stream's work like its own stream's:
    /// publishing them, reading, copying or overwriting them, and reusing their memory, all come
    /// after the work queued here by then.
    ///
    /// It covers their clones and views, and a copy that a write leaves in a tensor's place.
    pub fn track<T: Serialize + ?Sized>(&self, value: &T) -> Result<(), TensorError> {
        let encoded = codec::encode(value).map_err(|cause| self.device().error(cause.into()))?;
        self.track_tensors(&encoded.1.tensors)
    }

    /// The same, for tensors that have been taken out of a value.
    #[doc(hidden)]
    pub fn track_tensors(&self, tensors: &[Tensor]) -> Result<(), TensorError> {
        let others = self.as_others();
        let here = || tensors.iter().filter(|tensor| tensor.device() == self.device());
        // Another stream may be what makes them.
        OtherStreams::of(here().map(Tensor::storage)).without(&others).go_first()?;
        here().for_each(|tensor| tensor.storage().track(&others));
        others.go_next()
    }

    /// Makes what is queued on the runtime's stream from now on wait for what is queued here.
    #[doc(hidden)]
    pub fn go_first(&self) -> Result<(), TensorError> {
        self.as_others().go_first()
    }

    fn as_others(&self) -> OtherStreams {
        let is_ours = self.as_raw() == self.0.gpu.stream.raw();
        (!is_ours).then(|| self.0.clone() as Arc<dyn OtherStream>).into_iter().collect()
    }

    /// Queues a copy of elements in another library's memory into a new tensor, in order with the
    /// work on this stream. Strides are in elements.
    ///
    /// # Safety
    ///
    /// The elements must be readable by this GPU, and unchanged, until the work that is on this
    /// stream when this returns has ended.
    #[doc(hidden)]
    pub unsafe fn copy_in(
        &self,
        address: u64,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Tensor, TensorError> {
        let mut tensor = Tensor::allocate(self.device(), dtype, shape)?;
        let to = Strided { address: tensor.device_address_mut()?, strides: tensor.strides() };
        let from = Strided { address, strides };
        // SAFETY: the target is new. This stream waits for the copy, so the caller's promise covers it.
        self.as_others().around(|| unsafe { queue_copy(self.device(), to, from, dtype, shape) })?;
        Ok(tensor)
    }

    /// Queues a copy of a tensor of this GPU into another library's memory, in row-major order and
    /// in order with the work on this stream.
    ///
    /// # Safety
    ///
    /// As many bytes as the tensor has must be the caller's to write, until the work that is on
    /// this stream when this returns has ended.
    #[doc(hidden)]
    pub unsafe fn copy_out(&self, tensor: &Tensor, address: u64) -> Result<(), TensorError> {
        if tensor.device() != self.device() {
            return Err(self.device().error(format!("{tensor:?} is not on it").into()));
        }
        let packed = Layout::contiguous(tensor.shape())?;
        let to = Strided { address, strides: packed.strides() };
        let from = Strided { address: tensor.device_address()?, strides: tensor.strides() };
        let mut others = OtherStreams::of([tensor.storage()]);
        others.add(&self.as_others());
        // SAFETY: the source is freed only after our stream's work. This stream waits for the
        // copy, so the caller's promise covers the target.
        others.around(|| unsafe {
            queue_copy(self.device(), to, from, tensor.dtype(), tensor.shape())
        })
    }
}

impl OtherStream for Shared {
    fn key(&self) -> (Device, usize) {
        (self.device, self.stream.raw())
    }

    fn go_first(&self) -> Result<(), BoxError> {
        self.gpu.order(&self.stream, &self.gpu.stream)
    }

    fn go_next(&self) -> Result<(), BoxError> {
        self.gpu.order(&self.gpu.stream, &self.stream)
    }

    fn wait(&self) -> Result<(), BoxError> {
        self.gpu.mark(&self.stream)?.wait()
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({:#x} on {})", self.as_raw(), self.device())
    }
}
