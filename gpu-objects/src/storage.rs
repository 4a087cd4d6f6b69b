//! The memory behind tensors, shared by count.
//!
//! Invariant: storage is written only through its one remaining clone. Every published object and
//! every reader in another process accounts for a clone here, which makes published bytes immutable.

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering, fence};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::device::{self, DeviceBuffer, OtherStreams};
use crate::host::{Arena, Block, View};
use crate::{Device, DeviceMemory, Hold, TensorError, budget};

static COPIES_ON_WRITE: AtomicU64 = AtomicU64::new(0);
/// How many tasks wait for some storage to become theirs alone.
static WAITERS: AtomicUsize = AtomicUsize::new(0);
static DROPPED: Notify = Notify::const_new();

/// How many writes in this process had to copy their tensor first.
pub fn copies_on_write() -> u64 {
    COPIES_ON_WRITE.load(Ordering::Relaxed)
}

pub(crate) fn count_copy_on_write() {
    COPIES_ON_WRITE.fetch_add(1, Ordering::Relaxed);
}

/// Tells storages apart for as long as they live.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StorageId(usize);

enum Memory {
    Empty,
    Host(Block),
    View(View),
    Device(DeviceBuffer),
}

struct Inner {
    memory: Memory,
    device: Device,
    len_bytes: usize,
    valid: bool,
    is_resident: AtomicBool,
}

#[derive(Clone)]
pub(crate) struct Storage {
    inner: Arc<Inner>,
    /// Declared after `inner`, so that waiters wake once the count has fallen.
    _wake: WakeOnDrop,
}

#[derive(Clone)]
struct WakeOnDrop;

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        // Pairs with the fence in `until_alone`: it sees the lower count, or this sees the waiter.
        fence(Ordering::SeqCst);
        if WAITERS.load(Ordering::Relaxed) > 0 {
            DROPPED.notify_waiters();
        }
    }
}

impl Storage {
    fn new(memory: Memory, device: Device, len_bytes: usize) -> Self {
        let inner = Inner { memory, device, len_bytes, valid: true, is_resident: false.into() };
        Self { inner: Arc::new(inner), _wake: WakeOnDrop }
    }

    /// Storage with unspecified contents.
    pub fn allocate(device: Device, len_bytes: usize) -> Result<Self, TensorError> {
        let memory = match len_bytes {
            0 => Memory::Empty,
            _ => budget::make_room(device, len_bytes, || match device.is_cpu() {
                true => Block::allocate(len_bytes, budget::limit_bytes(device)).map(Memory::Host),
                false => device::open(device)?.allocate(len_bytes).map(Memory::Device),
            })?,
        };
        Ok(Self::new(memory, device, len_bytes))
    }

    pub fn from_block(block: Block) -> Self {
        let len_bytes = block.bytes().len();
        Self::new(Memory::Host(block), Device::CPU, len_bytes)
    }

    pub fn from_view(view: View) -> Self {
        let len_bytes = view.bytes().len();
        Self::new(Memory::View(view), Device::CPU, len_bytes)
    }

    pub fn from_device(buffer: DeviceBuffer, len_bytes: usize) -> Self {
        let device = buffer.opened().device;
        Self::new(Memory::Device(buffer), device, len_bytes)
    }

    pub fn id(&self) -> StorageId {
        StorageId(Arc::as_ptr(&self.inner).addr())
    }

    pub fn device(&self) -> Device {
        self.inner.device
    }

    pub fn len_bytes(&self) -> usize {
        self.inner.len_bytes
    }

    pub fn is_valid(&self) -> bool {
        self.inner.valid
    }

    pub fn set_valid(&mut self, valid: bool) {
        self.inner_mut().valid = valid;
    }

    /// Whether readers on other GPUs view it where it lies, instead of taking a copy.
    pub fn resident(&self) -> &AtomicBool {
        &self.inner.is_resident
    }

    /// The hold that keeps another process's memory as it is, if this is a view.
    pub fn borrowed(&self) -> Option<&Hold> {
        match &self.inner.memory {
            Memory::View(view) => view.hold(),
            Memory::Device(buffer) => buffer.hold(),
            _ => None,
        }
    }

    /// Whether this process's memory would be freed if `clones` of this went.
    pub fn is_held_by_only(&self, clones: usize) -> bool {
        let is_own = match &self.inner.memory {
            Memory::Host(block) => !block.is_page(),
            Memory::Device(buffer) => buffer.is_counted(),
            Memory::Empty | Memory::View(_) => false,
        };
        is_own && Arc::strong_count(&self.inner) == clones
    }

    pub fn is_writable(&self) -> bool {
        let is_view = match &self.inner.memory {
            Memory::View(_) => true,
            Memory::Device(buffer) => buffer.is_view(),
            Memory::Empty | Memory::Host(_) => false,
        };
        Arc::strong_count(&self.inner) == 1 && !is_view
    }

    /// Readies writable storage for a write by address.
    pub fn unshare(&mut self) {
        if let Memory::Host(block) = &mut self.inner_mut().memory {
            block.unshare();
        }
    }

    pub fn device_memory(&self) -> Option<&dyn DeviceMemory> {
        if let Memory::Device(buffer) = &self.inner.memory { Some(buffer.memory()) } else { None }
    }

    pub fn device_memory_mut(&mut self) -> Option<&mut dyn DeviceMemory> {
        if let Memory::Device(buffer) = &mut self.inner_mut().memory {
            Some(buffer.memory_mut())
        } else {
            None
        }
    }

    /// The other libraries' streams that use it, if it is on an accelerator.
    pub fn other_streams(&self) -> Option<&Mutex<OtherStreams>> {
        let Memory::Device(buffer) = &self.inner.memory else { return None };
        Some(buffer.other_streams())
    }

    /// Adds to those.
    pub fn track(&self, streams: &OtherStreams) {
        if let Some(known) = self.other_streams() {
            known.lock().add(streams);
        }
    }

    /// Blocks until no work that is queued now can touch this storage.
    pub fn wait_for_stream(&self) -> Result<(), TensorError> {
        if let Memory::Device(buffer) = &self.inner.memory {
            OtherStreams::of([self]).go_first()?;
            buffer.opened().wait_for_stream()
        } else {
            Ok(())
        }
    }

    pub fn place(&self) -> Option<(&Arc<Arena>, usize)> {
        match &self.inner.memory {
            Memory::Host(block) => Some(block.place()),
            Memory::View(view) => Some(view.place()),
            Memory::Empty | Memory::Device(_) => None,
        }
    }

    pub fn host(&self, range: Range<usize>) -> Option<&[u8]> {
        match &self.inner.memory {
            Memory::Empty => self.device().is_cpu().then_some(&[]),
            Memory::Host(block) => Some(&block.bytes()[range]),
            Memory::View(view) => Some(&view.bytes()[range]),
            Memory::Device(_) => None,
        }
    }

    pub fn host_mut(&mut self, range: Range<usize>) -> Option<&mut [u8]> {
        let inner = self.inner_mut();
        match &mut inner.memory {
            Memory::Empty => inner.device.is_cpu().then_some(&mut []),
            Memory::Host(block) => Some(&mut block.bytes_mut()[range]),
            Memory::View(_) | Memory::Device(_) => None,
        }
    }

    pub fn read(&self, offset_bytes: usize, target: &mut [u8]) -> Result<(), TensorError> {
        if let Some(memory) = self.device_memory() {
            return memory.read(offset_bytes, target).map_err(|cause| self.device().error(cause));
        }
        let source = self.host(offset_bytes..offset_bytes + target.len());
        stayput_cpu_kernels::copy(source.unwrap_or(&[]), target);
        Ok(())
    }

    pub fn write(&mut self, offset_bytes: usize, source: &[u8]) -> Result<(), TensorError> {
        let device = self.device();
        if let Some(memory) = self.device_memory_mut() {
            return memory.write(offset_bytes, source).map_err(|cause| device.error(cause));
        }
        let target = self.host_mut(offset_bytes..offset_bytes + source.len());
        stayput_cpu_kernels::copy(source, target.unwrap_or(&mut []));
        Ok(())
    }

    fn inner_mut(&mut self) -> &mut Inner {
        Arc::get_mut(&mut self.inner).expect("only storage with one owner is written")
    }

    /// Waits until this is the only clone. Cancel safe.
    pub async fn until_alone(&self) {
        struct Waiting;
        impl Drop for Waiting {
            fn drop(&mut self) {
                WAITERS.fetch_sub(1, Ordering::Relaxed);
            }
        }
        WAITERS.fetch_add(1, Ordering::Relaxed);
        let _waiting = Waiting;
        loop {
            let mut dropped = pin!(DROPPED.notified());
            dropped.as_mut().enable();
            fence(Ordering::SeqCst);
            if Arc::strong_count(&self.inner) == 1 {
                return;
            }
            dropped.await;
        }
    }
}
