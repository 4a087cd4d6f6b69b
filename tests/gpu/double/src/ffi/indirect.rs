//! What a caller passes at one remove: an array of places for results, and a stream's callback.

use std::ffi::c_void;

use super::{In, Out};
use crate::error::{Code, Error, INVALID_VALUE, Result};

/// An array of pointers, each to room for one result.
#[repr(transparent)]
pub struct Slots(In<*mut c_void>);

impl Slots {
    /// `index` must be below the count that the call states.
    pub fn at(&self, index: usize) -> Result<Slot> {
        self.0.at(index).map(Slot)
    }
}

/// Room for one result, whose type depends on another argument.
#[repr(transparent)]
pub struct Slot(*mut c_void);

impl Slot {
    /// `T` must be the type that the call implies.
    pub fn of<T>(self) -> Out<T> {
        Out(self.0.cast())
    }
}

/// A `CUstreamCallback`.
#[repr(transparent)]
pub struct Callback(Option<unsafe extern "C" fn(usize, Code, *mut c_void)>);

impl Callback {
    pub fn bind(self, stream: usize, data: usize) -> Result<impl FnOnce() + Send> {
        let function = self.0.ok_or_else(|| Error::new(INVALID_VALUE, "the callback is null"))?;
        // SAFETY: the caller asked for this call, once, on a thread of the driver.
        Ok(move || unsafe { function(stream, 0, data as *mut c_void) })
    }
}
