//! The exported driver functions, which run on the caller's thread.
//!
//! Handles and device pointers are `usize`, and C enums are integers, so that no value from a
//! caller is invalid before it has been checked.

mod allocation;
mod context;
mod copy;
mod device;
mod launch;
mod pointer;
mod registration;
mod stream;
mod virtual_memory;

const _: () = assert!(usize::BITS == 64, "a device pointer has 64 bits");

pub fn symbols() -> impl Iterator<Item = &'static str> {
    let groups = [
        allocation::SYMBOLS,
        context::SYMBOLS,
        copy::SYMBOLS,
        device::SYMBOLS,
        launch::SYMBOLS,
        pointer::SYMBOLS,
        registration::SYMBOLS,
        stream::SYMBOLS,
        virtual_memory::SYMBOLS,
    ];
    groups.into_iter().flatten().copied()
}
