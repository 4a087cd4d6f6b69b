//! What a kind of accelerator must provide.
//!
//! Each device has one *stream*: a queue of work that runs later, in order. Users put their kernels
//! on it. The runtime asks it for fences, and uses them to keep every access in order, so a backend
//! need not track who uses what.

use std::any::Any;
use std::time::Duration;

use super::CollectiveBackend;

/// Any error, as a backend or a transport returns it.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A kind of accelerator. Register one with `stayput::register_device!`.
pub trait DeviceBackend: Send + Sync + 'static {
    /// What the scheduler calls these devices, such as `GPU`.
    fn resource_name(&self) -> &'static str;

    /// The variable that limits a process to some of them, such as `CUDA_VISIBLE_DEVICES`. In an
    /// actor it lists the [ids](DeviceInfo::id) of those that it was given, with commas between.
    fn visibility_variable(&self) -> &'static str;

    /// The library that does collective operations between them. With none, a group stages its
    /// tensors through host memory.
    fn collective_backend(&self) -> Option<&'static dyn CollectiveBackend> {
        None
    }

    /// The devices that this process can see, or why there are none. It is asked once, and should
    /// claim no device.
    fn discover(&self) -> Result<Vec<DeviceInfo>, BoxError>;

    /// Starts using the device at `index` among those discovered. It is asked again only if it failed.
    fn open(&self, index: u32) -> Result<Box<dyn DeviceContext>, BoxError>;
}

/// One device, as discovered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    id: String,
    name: String,
    memory_bytes: u64,
}

impl DeviceInfo {
    /// Describes a device. See the accessors for what each part means.
    pub fn new(id: impl Into<String>, name: impl Into<String>, memory_bytes: u64) -> Self {
        Self { id: id.into(), name: name.into(), memory_bytes }
    }

    /// What names this device in every process of its host, whatever its index there.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Its model.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The size of its memory.
    pub fn memory_bytes(&self) -> u64 {
        self.memory_bytes
    }
}

/// An open device and its stream. Any thread may call it.
pub trait DeviceContext: Any + Send + Sync {
    /// Allocates `len_bytes`, which is never zero; `None` if the device is full. The runtime drops
    /// the result only after the work queued on the stream before has ended.
    fn allocate(&self, len_bytes: usize) -> Result<Option<Box<dyn DeviceMemory>>, BoxError>;

    /// Marks the work that is on the stream now. It must not wait for that work.
    fn record(&self) -> Result<Box<dyn Fence>, BoxError>;

    /// Fails if the device can never be used again, which ends the actor. It must not wait.
    fn check(&self) -> Result<(), BoxError> {
        Ok(())
    }

    /// The memory that it has taken from the device, if it keeps a pool.
    fn reserved_bytes(&self) -> Option<u64> {
        None
    }

    /// Drops the tensors that other libraries were lent and have let go of. It may block.
    #[doc(hidden)]
    fn reclaim(&self) {}

    /// Gives back pooled memory that has been unused for `idle`. True if more may be, later.
    fn trim(&self, idle: Duration) -> bool {
        let _ = idle;
        false
    }
}

/// A point on a stream.
pub trait Fence: Send + Sync {
    /// Whether the work before it has ended. It must not wait.
    fn is_done(&self) -> Result<bool, BoxError>;

    /// Blocks until it has.
    fn wait(&self) -> Result<(), BoxError>;
}

/// One allocation on a device. The runtime only asks for ranges that lie inside it.
pub trait DeviceMemory: Any + Send + Sync {
    /// What a kernel is given to reach the first byte.
    fn address(&self) -> u64;

    /// Copies to the host, and returns when that is done. It must not wait for the stream: the
    /// runtime has seen to it that no queued work writes here.
    fn read(&self, offset_bytes: usize, target: &mut [u8]) -> Result<(), BoxError>;

    /// Copies from the host, and returns when that is done. It must not wait for the stream: the
    /// runtime has seen to it that no queued work uses this range.
    fn write(&mut self, offset_bytes: usize, source: &[u8]) -> Result<(), BoxError>;

    /// Queues on the stream a copy from other memory of the same device.
    fn queue_copy(
        &mut self,
        offset_bytes: usize,
        source: &dyn DeviceMemory,
        source_offset_bytes: usize,
        len_bytes: usize,
    ) -> Result<(), BoxError>;
}

/// A backend's entry in the registry.
pub struct DeviceKind {
    pub(super) name: &'static str,
    pub(super) backend: &'static dyn DeviceBackend,
}

impl DeviceKind {
    /// Names a backend.
    pub const fn new(name: &'static str, backend: &'static dyn DeviceBackend) -> Self {
        Self { name, backend }
    }
}

/// The kinds of device that programs have registered.
#[linkme::distributed_slice]
pub static STAYPUT_DEVICE_KINDS: [DeviceKind];
