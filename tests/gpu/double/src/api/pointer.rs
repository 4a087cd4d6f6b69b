//! What a library asks about an address that it was handed.

use crate::driver::{Driver, driver, healthy_driver};
use crate::error::{Error, INVALID_VALUE, NOT_FOUND, NOT_SUPPORTED, Result};
use crate::ffi::indirect::{Slot, Slots};
use crate::ffi::{In, Out, entry_points};
use crate::space::Kind;

/// The values of `CUmemorytype`.
const HOST: u32 = 1;
const DEVICE: u32 = 2;
const INVALID_ORDINAL: i32 = -2;

/// The attributes of an address. The default is that of memory that the driver does not know.
#[derive(Default)]
struct Facts {
    memory_type: u32,
    ordinal: Option<i32>,
    /// Virtual and stream-ordered memory belong to no context.
    context: usize,
    buffer_id: u64,
    has_legacy_ipc: bool,
    has_descriptor: bool,
}

impl Facts {
    fn of(driver: &Driver, address: usize) -> Option<Self> {
        let space = driver.space.lock();
        let Some((base, mapping)) = space.find(address) else {
            return space
                .is_registered(address)
                .then(|| Self { memory_type: HOST, ..Self::default() });
        };
        let ordinal = driver.ordinal(mapping.memory.device).ok();
        let is_host = matches!(mapping.kind, Kind::Pinned | Kind::Registered { .. });
        let is_virtual = matches!(mapping.kind, Kind::Virtual(_));
        let has_context = !is_virtual && !matches!(mapping.kind, Kind::Pool { .. });
        let context = ordinal.filter(|_| has_context).and_then(|it| driver.primary(it).ok());
        Some(Self {
            memory_type: if is_host { HOST } else { DEVICE },
            ordinal,
            context: context.unwrap_or(0),
            // No address is issued twice.
            buffer_id: base as u64,
            has_legacy_ipc: matches!(mapping.kind, Kind::Plain),
            has_descriptor: is_virtual && mapping.memory.is_shareable(),
        })
    }

    /// Writes one `CUpointer_attribute`, in its own type.
    fn write(&self, attribute: u32, slot: Slot) -> Result {
        match attribute {
            1 => slot.of().set(self.context),
            2 => slot.of().set(self.memory_type),
            7 => slot.of().set(self.buffer_id),
            8 => slot.of().set(0u32), // is managed
            9 => slot.of().set(self.ordinal.unwrap_or(INVALID_ORDINAL)),
            10 => slot.of().set(u32::from(self.has_legacy_ipc)),
            14 => slot.of().set(u64::from(self.has_descriptor)), // allowed handle types
            17 => slot.of().set(0usize),                         // explicit pool
            _ => Err(Error::new(NOT_SUPPORTED, format!("attribute {attribute}"))),
        }
    }
}

entry_points! {
    fn cuPointerGetAttribute(value: Slot, attribute: u32, address: usize) {
        let facts = Facts::of(healthy_driver()?, address);
        facts.ok_or(Error::quiet(INVALID_VALUE))?.write(attribute, value)
    }

    // Unlike the singular, this succeeds for any address.
    fn cuPointerGetAttributes(count: u32, attributes: In<u32>, values: Slots, address: usize) {
        let facts = Facts::of(healthy_driver()?, address).unwrap_or_default();
        (0..count as usize).try_for_each(|index| facts.write(attributes.at(index)?, values.at(index)?))
    }

    fn cuMemGetAddressRange_v2(start: Out<usize>, len: Out<usize>, address: usize) {
        driver()?.current()?;
        let space = driver()?.space.lock();
        let (base, mapping) = space.find(address).ok_or(Error::quiet(NOT_FOUND))?;
        for (out, value) in [(start, base), (len, mapping.len)] {
            if !out.is_null() {
                out.set(value)?;
            }
        }
        Ok(())
    }
}
