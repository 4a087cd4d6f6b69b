//! The kinds of device that this process knows. Each is discovered, and each device opened, on
//! first use, so a program that uses none loads no driver.

use std::sync::{LazyLock, OnceLock};

use parking_lot::Mutex;

use super::open::Opened;
use super::{Device, DeviceBackend, DeviceInfo, DeviceKind, STAYPUT_DEVICE_KINDS};
use crate::{TensorError, Unavailable, cuda};

static BUILT_IN: [DeviceKind; 1] = [DeviceKind::new(cuda::KIND, &cuda::Cuda)];

static KINDS: LazyLock<Vec<Kind>> = LazyLock::new(|| {
    let kind = |&DeviceKind { name, backend }| Kind { name, backend, entries: OnceLock::new() };
    BUILT_IN.iter().chain(STAYPUT_DEVICE_KINDS).map(kind).collect()
});

/// One kind of accelerator.
pub struct Kind {
    name: &'static str,
    backend: &'static dyn DeviceBackend,
    entries: OnceLock<Result<Vec<Entry>, Unavailable>>,
}

pub(super) struct Entry {
    pub info: DeviceInfo,
    opened: OnceLock<&'static Opened>,
    /// Held while it is being opened. A failure is not kept: the device may only have been full.
    opening: Mutex<()>,
}

impl Kind {
    /// Every known kind.
    pub fn all() -> &'static [Kind] {
        &KINDS
    }

    /// The kind with this name or resource name, in any letter case.
    pub fn find(name: &str) -> Result<&'static Kind, Unavailable> {
        let is = |other: &str| other.eq_ignore_ascii_case(name);
        let mut matches =
            KINDS.iter().filter(|kind| is(kind.name) || is(kind.backend.resource_name()));
        match (matches.next(), matches.next()) {
            (Some(kind), None) => Ok(kind),
            (Some(_), Some(_)) => {
                Err(format!("two device backends are registered as {name:?}; rename one").into())
            }
            (None, _) => {
                let names =
                    |kind: &Kind| format!("{} ({})", kind.name, kind.backend.resource_name());
                Err(format!(
                    "no backend is registered for {name:?}; the known kinds are cpu, {}; to add this \
                     one, implement DeviceBackend and write stayput::register_device!({:?}, YourBackend)",
                    KINDS.iter().map(names).collect::<Vec<_>>().join(", "),
                    name.to_ascii_lowercase(),
                ).into())
            }
        }
    }

    /// The name that its devices go by.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Its backend.
    pub fn backend(&self) -> &'static dyn DeviceBackend {
        self.backend
    }

    /// The devices that this process can see, or why there are none.
    pub fn discover(&self) -> Result<Vec<DeviceInfo>, Unavailable> {
        Ok(self.entries()?.iter().map(|entry| entry.info.clone()).collect())
    }

    pub(super) fn entries(&self) -> Result<&[Entry], Unavailable> {
        let discover = || match self.backend.discover().map_err(|cause| cause.to_string())? {
            found if found.is_empty() => Err("its backend found none".into()),
            found => Ok(found
                .into_iter()
                .map(|info| Entry { info, opened: OnceLock::new(), opening: Mutex::new(()) })
                .collect()),
        };
        self.entries.get_or_init(discover).as_deref().map_err(Clone::clone)
    }
}

pub(super) fn entry(device: Device) -> Option<(&'static Kind, &'static Entry)> {
    let kind = KINDS.iter().find(|kind| kind.name == device.kind)?;
    Some((kind, kind.entries().ok()?.get(device.index as usize)?))
}

pub(crate) fn open(device: Device) -> Result<&'static Opened, TensorError> {
    let (kind, entry) = entry(device).ok_or_else(|| device.error("it is no accelerator".into()))?;
    let _opening = entry.opened.get().is_none().then(|| entry.opening.lock());
    if let Some(opened) = entry.opened.get() {
        return opened.check_not_inherited().map(|()| *opened);
    }
    let opened = kind.backend.open(device.index).and_then(|context| Opened::start(device, context));
    let opened = opened.map_err(|cause| device.error(cause))?;
    Ok(entry.opened.get_or_init(|| opened))
}

/// The devices that are open. It never waits for one that is being opened.
pub(super) fn opened() -> impl Iterator<Item = &'static Opened> {
    let entries = KINDS.iter().filter_map(|kind| kind.entries.get()?.as_ref().ok()).flatten();
    entries.filter_map(|entry| entry.opened.get().copied())
}
