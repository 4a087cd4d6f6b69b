//! The device manager: where tensors live, and which devices this process was given.

mod backend;
mod collective;
mod fences;
mod open;
mod other_streams;
mod registry;

use std::any::Any;
use std::fmt;
use std::str::FromStr;
use std::sync::OnceLock;

pub use backend::{
    BoxError, DeviceBackend, DeviceContext, DeviceInfo, DeviceKind, DeviceMemory, Fence,
    STAYPUT_DEVICE_KINDS,
};
pub use collective::{CollectiveBackend, Communicator, GiveUp, Operation, ReduceOp};
pub use fences::Fences;
pub(crate) use open::DeviceBuffer;
pub(crate) use other_streams::{OtherStream, OtherStreams};
pub use registry::Kind;
pub(crate) use registry::open;
use serde::{Deserialize, Serialize};

use crate::TensorError;
use crate::Unavailable;

static ASSIGNED: OnceLock<Vec<Device>> = OnceLock::new();

/// The host, or one accelerator.
///
/// Parse one from `cpu`, `KIND` or `KIND:INDEX`, in any letter case: `cuda`, `cuda:1`, `GPU`. An
/// index counts among the devices that this process can see, so it means nothing to another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Device {
    kind: &'static str,
    index: u32,
}

impl Device {
    /// Host memory.
    pub const CPU: Device = Device { kind: "cpu", index: 0 };

    /// This actor's device, where device tensors arrive: the first accelerator that it was given,
    /// or else the host. It never changes.
    pub fn current() -> Device {
        Self::assigned().first().copied().unwrap_or(Self::CPU)
    }

    /// The accelerators that this actor was given. The driver has none.
    pub fn assigned() -> &'static [Device] {
        ASSIGNED.get().map_or(&[], Vec::as_slice)
    }

    /// The devices of a kind that this process can see. The error says why there are none.
    pub fn discover(kind: &str) -> Result<Vec<Device>, TensorError> {
        if kind.eq_ignore_ascii_case(Self::CPU.kind) {
            return Ok(vec![Self::CPU]);
        }
        let error = |cause: Unavailable| TensorError::Device {
            device: format!("{kind:?}"),
            cause: cause.into(),
        };
        let found = Kind::find(kind).map_err(error)?;
        let count =
            found.entries().map_err(|cause| error(format!("there is none: {cause}").into()))?.len();
        Ok((0..).take(count).map(|index| Self { kind: found.name(), index }).collect())
    }

    /// The name of the device's kind.
    pub fn kind(self) -> &'static str {
        self.kind
    }

    /// Which of this process's devices of that kind it is.
    pub fn index(self) -> u32 {
        self.index
    }

    /// Whether this is host memory.
    pub fn is_cpu(self) -> bool {
        self == Self::CPU
    }

    /// An accelerator's identity, model and size.
    pub fn info(self) -> Option<&'static DeviceInfo> {
        registry::entry(self).map(|(_, entry)| &entry.info)
    }

    /// The backend of an accelerator's kind.
    #[doc(hidden)]
    pub fn backend(self) -> Option<&'static dyn DeviceBackend> {
        registry::entry(self).map(|(kind, _)| kind.backend())
    }

    /// An accelerator's context, as the type that its backend made. This is how a backend's crate
    /// gives its users the stream.
    pub fn context<C: DeviceContext>(self) -> Result<&'static C, TensorError> {
        let context: &dyn Any = &*open(self)?.context;
        context.downcast_ref().ok_or_else(|| self.error("it is of another kind".into()))
    }

    /// Gives this process the first `count` devices of a kind. Only the first call counts.
    #[doc(hidden)]
    pub fn assign(kind: &str, count: usize) -> Result<(), TensorError> {
        let last: Device = format!("{kind}:{}", count.saturating_sub(1)).parse()?;
        ASSIGNED.get_or_init(|| (0..=last.index).map(|index| Self { index, ..last }).collect());
        Ok(())
    }

    /// Likewise by their identities, in a process that also sees others.
    #[doc(hidden)]
    pub fn assign_by_id(kind: &str, ids: &[String]) -> Result<(), TensorError> {
        let seen = Self::discover(kind)?;
        let find = |id: &String| {
            let found = seen.iter().find(|device| device.info().is_some_and(|it| it.id() == id));
            found.copied().ok_or_else(|| TensorError::Device {
                device: id.clone(),
                cause: "this process does not see it; give it its node's CUDA_DEVICE_ORDER".into(),
            })
        };
        let devices = ids.iter().map(find).collect::<Result<_, _>>()?;
        ASSIGNED.get_or_init(|| devices);
        Ok(())
    }

    /// Where a tensor that lives on a device of `kind` arrives in this process.
    #[doc(hidden)]
    pub fn arrival(kind: &str) -> Device {
        if kind == Self::CPU.kind { Self::CPU } else { Self::current() }
    }

    pub(crate) fn error(self, cause: BoxError) -> TensorError {
        TensorError::Device { device: self.to_string(), cause: cause.to_string() }
    }
}

impl FromStr for Device {
    type Err = TensorError;

    fn from_str(name: &str) -> Result<Self, TensorError> {
        let error = |cause| TensorError::Device { device: format!("{name:?}"), cause };
        let (kind, index) = name.trim().split_once(':').unwrap_or((name.trim(), "0"));
        let index: usize =
            index.parse().map_err(|_| error("write it as KIND or KIND:INDEX".to_owned()))?;
        let devices = Self::discover(kind)?;
        let missing = || error(format!("this process sees only {} of that kind", devices.len()));
        devices.get(index).copied().ok_or_else(missing)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_cpu() {
            f.write_str(self.kind)
        } else {
            write!(f, "{}:{}", self.kind, self.index)
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// How much of one accelerator's memory a process takes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeviceUsage {
    /// The device's name in that process.
    pub device: String,
    /// In live tensors, and in dropped ones that queued work may still use.
    pub used_bytes: u64,
    /// That, and what is pooled for new tensors.
    pub reserved_bytes: u64,
}

/// The usage of every accelerator that this process has used.
pub fn device_usage() -> Vec<DeviceUsage> {
    let usage = |opened: &open::Opened| DeviceUsage {
        device: opened.device.to_string(),
        used_bytes: opened.used_bytes(),
        reserved_bytes: opened.context.reserved_bytes().unwrap_or(opened.used_bytes()),
    };
    registry::opened().map(usage).collect()
}

/// Fails if an accelerator of this process's can never be used again.
pub fn check_devices() -> Result<(), TensorError> {
    registry::opened()
        .try_for_each(|opened| opened.context.check().map_err(|cause| opened.device.error(cause)))
}

/// Gives every accelerator's unused memory back to its driver. It blocks for the work queued there.
pub(crate) fn trim_all() {
    for opened in registry::opened() {
        opened.wait_for_dropped();
        opened.context.trim(std::time::Duration::ZERO);
    }
}

/// The accelerators that this process has used.
pub(crate) fn in_use() -> Vec<Device> {
    registry::opened().map(|opened| opened.device).collect()
}
