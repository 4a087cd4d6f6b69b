//! Host memory of the caller's own, registered for kernels to reach (rule 10).

use crate::driver::driver;
use crate::error::{Error, HOST_MEMORY_NOT_REGISTERED, Result, ensure};
use crate::ffi::{HostBuffer, Out, entry_points};
use crate::memory::Memory;
use crate::settings::SETTINGS;
use crate::space::{Access, Kind, Space};

const IO_MEMORY: u32 = 4;
const READ_ONLY: u32 = 8;

entry_points! {
    fn cuMemHostRegister_v2(host: HostBuffer, len: usize, flags: u32) {
        let device = driver()?.current()?.device;
        ensure!(len > 0 && flags < 16, INVALID_VALUE, "{len} bytes with flags {flags:#x}");
        ensure!(flags & IO_MEMORY == 0, NOT_SUPPORTED, "I/O memory is not modelled");
        let region = host.registered(len)?;
        if flags & READ_ONLY == 0 {
            ensure!(region.is_writable(), INVALID_VALUE, "the pages are mapped read-only");
        } else {
            ensure!(SETTINGS.registers_read_only, NOT_SUPPORTED, "device attribute 113 is zero");
        }
        let (start, mut space) = (region.address(), driver()?.space.lock());
        let overlaps = space.mappings.values().any(|other| match other.kind {
            Kind::Registered { host, .. } => host < start + len && start < host + other.len,
            _ => false,
        });
        ensure!(!overlaps, HOST_MEMORY_ALREADY_REGISTERED, "it overlaps a registered range");
        let access = if flags & READ_ONLY == 0 { Access::Write } else { Access::Read };
        let kind = Kind::Registered { host: start, access };
        space.place(Memory::registered(device, region), kind).map(drop)
    }

    fn cuMemHostGetDevicePointer_v2(pointer: Out<usize>, host: usize, flags: u32) {
        driver()?.current()?;
        ensure!(flags == 0, INVALID_VALUE, "the flags must be zero");
        pointer.set(find(&driver()?.space.lock(), host)?)
    }

    fn cuMemHostUnregister(host: usize) {
        driver()?.current()?;
        let mut space = driver()?.space.lock();
        let start = find(&space, host)?;
        space.mappings.remove(&start);
        Ok(())
    }
}

/// The device's address of the range that was registered from `start` on.
fn find(space: &Space, start: usize) -> Result<usize> {
    let is_it = |kind: &Kind| matches!(kind, Kind::Registered { host, .. } if *host == start);
    let found = space.mappings.iter().find(|(_, mapping)| is_it(&mapping.kind));
    let unknown = || Error::new(HOST_MEMORY_NOT_REGISTERED, "no registered range starts there");
    found.map(|(address, _)| *address).ok_or_else(unknown)
}
