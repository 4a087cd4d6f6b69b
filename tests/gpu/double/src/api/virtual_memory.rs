//! Virtual memory: physical allocations, reservations, mappings and their export (rule 8).

use std::collections::HashMap;
use std::sync::Arc;

use crate::devices::Device;
use crate::driver::{Driver, healthy_driver};
use crate::error::{Error, INVALID_VALUE, Result, ensure};
use crate::ffi::{In, Out, entry_points};
use crate::memory::Memory;
use crate::settings::SETTINGS;
use crate::space::{Access, Kind, Mapping};

const GRANULARITY_BYTES: usize = 2 << 20;
const ALLOCATION_PINNED: u32 = 1;
const LOCATION_DEVICE: u32 = 1;
const HANDLE_POSIX_DESCRIPTOR: u32 = 1;

/// A `CUmemLocation`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Location {
    kind: u32,
    ordinal: i32,
}

impl Location {
    fn device(self, driver: &Driver) -> Result<Device> {
        ensure!(self.kind == LOCATION_DEVICE, INVALID_VALUE, "the location is not a device");
        driver.device(self.ordinal)
    }
}

/// A `CUmemAllocationProp`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Properties {
    kind: u32,
    handle_types: u32,
    location: Location,
    windows_metadata: usize,
    flags: [u8; 4],
    reserved: [u8; 4],
}

impl Properties {
    fn device(self, driver: &Driver) -> Result<Device> {
        ensure!(self.kind == ALLOCATION_PINNED, INVALID_VALUE, "the type is not pinned");
        let clean = self.windows_metadata == 0 && self.reserved == [0; 4];
        ensure!(clean, INVALID_VALUE, "unused properties must be zero");
        let supported = self.handle_types <= HANDLE_POSIX_DESCRIPTOR;
        ensure!(supported, NOT_SUPPORTED, "only POSIX descriptors are modelled");
        self.location.device(driver)
    }
}

/// A `CUmemAccessDesc`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Grant {
    location: Location,
    flags: u32,
}

entry_points! {
    fn cuMemGetAllocationGranularity(bytes: Out<usize>, properties: In<Properties>, option: u32) {
        let driver = healthy_driver()?;
        properties.get()?.device(driver)?;
        ensure!(option <= 1, INVALID_VALUE, "unknown option {option}");
        bytes.set(GRANULARITY_BYTES)
    }

    fn cuMemCreate(handle: Out<usize>, len: usize, properties: In<Properties>, flags: u64) {
        let (driver, properties) = (unflagged(flags)?, properties.get()?);
        granular("size", len)?;
        let shareable = properties.handle_types != 0;
        let memory = Memory::allocate(properties.device(driver)?, len, shareable)?;
        handle.set(driver.allocations.insert(|_| Ok(Arc::new(memory)))?)
    }

    fn cuMemRelease(handle: usize) {
        healthy_driver()?.allocations.remove(handle).map(drop).map_err(as_invalid_value)
    }

    fn cuMemRetainAllocationHandle(handle: Out<usize>, address: usize) {
        let driver = healthy_driver()?;
        let memory = match driver.space.lock().find(address) {
            Some((_, Mapping { memory, kind: Kind::Virtual(_), .. })) => memory.clone(),
            // This is how a library asks whether an address is virtual memory.
            _ => return Err(Error::quiet(INVALID_VALUE)),
        };
        handle.set(driver.allocations.insert(|_| Ok(memory))?)
    }

    fn cuMemGetAllocationPropertiesFromHandle(properties: Out<Properties>, handle: usize) {
        let driver = healthy_driver()?;
        let memory = driver.allocations.get(handle).map_err(as_invalid_value)?;
        properties.set(Properties {
            kind: ALLOCATION_PINNED,
            handle_types: if memory.is_shareable() { HANDLE_POSIX_DESCRIPTOR } else { 0 },
            location: Location { kind: LOCATION_DEVICE, ordinal: driver.ordinal(memory.device)? },
            windows_metadata: 0,
            flags: [0; 4],
            reserved: [0; 4],
        })
    }

    fn cuMemAddressReserve(pointer: Out<usize>, len: usize, align: usize, hint: usize, flags: u64) {
        let mut space = unflagged(flags)?.space.lock();
        granular("size", len)?;
        granular("address", hint)?;
        ensure!(len > 0, INVALID_VALUE, "the size is zero");
        ensure!(align == 0 || align.is_power_of_two(), INVALID_VALUE, "alignment {align}");
        let start = space.addresses.take(len, align.max(GRANULARITY_BYTES))?;
        space.reservations.insert(start, len);
        pointer.set(start)
    }

    fn cuMemAddressFree(start: usize, len: usize) {
        let mut space = healthy_driver()?.space.lock();
        let reserved = space.reservations.get(&start) == Some(&len);
        ensure!(reserved, INVALID_VALUE, "the range is not exactly one reservation");
        let empty = space.mappings.range(start..start + len).next().is_none();
        ensure!(empty, INVALID_VALUE, "the range is still mapped");
        space.reservations.remove(&start);
        Ok(())
    }

    fn cuMemMap(start: usize, len: usize, offset: usize, handle: usize, flags: u64) {
        let driver = unflagged(flags)?;
        let memory = driver.allocations.get(handle).map_err(as_invalid_value)?;
        granular("address", start)?;
        granular("size", len)?;
        ensure!(offset == 0, NOT_SUPPORTED, "the offset must be zero");
        let whole = memory.region.len();
        ensure!(len > 0 && len <= whole, INVALID_VALUE, "{len} bytes of an allocation of {whole}");
        ensure!(len == whole, NOT_SUPPORTED, "an allocation must be mapped whole");
        let mut space = driver.space.lock();
        let end = start.saturating_add(len);
        let reservation = space.reservations.range(..=start).next_back();
        let reserved = reservation.is_some_and(|(base, len)| end <= base + len);
        ensure!(reserved, INVALID_VALUE, "the range is not inside one reservation");
        let last = space.mappings.range(..end).next_back();
        let vacant = last.is_none_or(|(base, mapping)| base + mapping.len <= start);
        ensure!(vacant, INVALID_VALUE, "the range is already mapped");
        space.mappings.insert(start, Mapping { memory, len, kind: Kind::Virtual(HashMap::new()) });
        Ok(())
    }

    fn cuMemUnmap(start: usize, len: usize) {
        let mut space = synchronous_driver()?.space.lock();
        for base in space.whole_mappings(start, len)? {
            space.mappings.remove(&base);
        }
        Ok(())
    }

    fn cuMemSetAccess(start: usize, len: usize, grants: In<Grant>, count: usize) {
        let driver = synchronous_driver()?;
        ensure!(count > 0, INVALID_VALUE, "there are no access descriptors");
        let grants = (0..count).map(|index| parse_grant(driver, grants.at(index)?));
        let grants = grants.collect::<Result<Vec<_>>>()?;
        let mut space = driver.space.lock();
        let bases = space.whole_mappings(start, len)?;
        for base in &bases {
            let owner = space.base(*base)?.memory.device;
            let reachable = grants.iter().all(|(device, _)| device.can_map(owner));
            ensure!(reachable, INVALID_DEVICE, "no peer access to {owner:?}");
        }
        for base in bases {
            if let Kind::Virtual(granted) = &mut space.base(base)?.kind {
                granted.extend(grants.iter().copied());
            }
        }
        Ok(())
    }

    fn cuMemExportToShareableHandle(descriptor: Out<i32>, handle: usize, kind: u32, flags: u64) {
        let memory = unflagged(flags)?.allocations.get(handle).map_err(as_invalid_value)?;
        ensure!(kind == HANDLE_POSIX_DESCRIPTOR, INVALID_VALUE, "that type was not requested");
        descriptor.set(memory.export()?)
    }

    fn cuMemImportFromShareableHandle(handle: Out<usize>, descriptor: usize, kind: u32) {
        let driver = healthy_driver()?;
        ensure!(kind == HANDLE_POSIX_DESCRIPTOR, NOT_SUPPORTED, "only descriptors are modelled");
        let by_value = descriptor <= i32::MAX as usize;
        ensure!(by_value, INVALID_VALUE, "pass the descriptor itself, not a pointer to it");
        let memory = Memory::import(descriptor as i32)?;
        driver.check_reachable(memory.device)?;
        handle.set(driver.allocations.insert(|_| Ok(Arc::new(memory)))?)
    }
}

/// The driver, for a call that `cuda.h` allows to wait for queued work.
fn synchronous_driver() -> Result<&'static Driver> {
    let driver = healthy_driver()?;
    if SETTINGS.mapping_waits
        && let Ok(context) = driver.current()
    {
        context.synchronize()?;
    }
    Ok(driver)
}

/// The driver, for a call whose flags are reserved.
fn unflagged(flags: u64) -> Result<&'static Driver> {
    let driver = healthy_driver()?;
    ensure!(flags == 0, INVALID_VALUE, "the flags must be zero");
    Ok(driver)
}

fn granular(what: &str, value: usize) -> Result {
    let granular = value.is_multiple_of(GRANULARITY_BYTES);
    ensure!(granular, INVALID_VALUE, "{what} {value:#x} is not a multiple of the granularity");
    Ok(())
}

/// These functions have no `CUDA_ERROR_INVALID_HANDLE` among their documented results.
fn as_invalid_value(mut error: Error) -> Error {
    error.code = INVALID_VALUE;
    error
}

fn parse_grant(driver: &Driver, grant: Grant) -> Result<(Device, Access)> {
    let access = match grant.flags {
        0 => Access::None,
        1 => Access::Read,
        3 => Access::Write,
        flags => return Err(Error::new(INVALID_VALUE, format!("unknown access {flags:#x}"))),
    };
    Ok((grant.location.device(driver)?, access))
}
