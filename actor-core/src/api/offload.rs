//! An actor's state that can leave its accelerators for a while.

use std::fmt;

use serde::Serialize;
use serde::de::DeserializeOwned;
use stayput_gpu_objects::Envelope;
use stayput_gpu_objects::budget::{self, Parked};

use crate::{Error, Result};

/// A serde value whose tensors can be moved to the host and back, so that two actors can take turns
/// on one GPU.
pub struct Offloadable<T>(State<T>);

enum State<T> {
    Resident(T),
    Offloaded(Parked),
}

fn offloaded() -> Error {
    Error::usage("the value is offloaded; call restore() first")
}

impl<T: Serialize + DeserializeOwned> Offloadable<T> {
    /// A value that is where it should be.
    pub fn new(value: T) -> Self {
        Self(State::Resident(value))
    }

    /// Whether it must be [restored](Self::restore) before it is used.
    pub fn is_offloaded(&self) -> bool {
        matches!(self.0, State::Offloaded(_))
    }

    /// The value, unless it is offloaded.
    pub fn get(&self) -> Result<&T> {
        if let State::Resident(value) = &self.0 { Ok(value) } else { Err(offloaded()) }
    }

    /// The same, for writing.
    pub fn get_mut(&mut self) -> Result<&mut T> {
        if let State::Resident(value) = &mut self.0 { Ok(value) } else { Err(offloaded()) }
    }

    /// Moves the value's tensors, and this process's objects, off its accelerators, and gives the
    /// memory back to the driver. It blocks meanwhile. Objects come back when they are fetched.
    ///
    /// Memory that something else holds stays: another tensor of this process's, or a reader's view.
    pub fn offload(&mut self) -> Result<()> {
        if let State::Resident(value) = &self.0 {
            let envelope = Envelope::encode::<T, Error>(value)?;
            // It must be known to come back.
            envelope.decode::<T>()?;
            envelope.fences().wait()?;
            self.0 = State::Offloaded(Parked::of(&envelope).leave_devices()?);
        }
        Ok(budget::vacate_devices()?)
    }

    /// Moves the tensors back to where they were. After an error the value is still offloaded.
    pub fn restore(&mut self) -> Result<&mut T> {
        if let State::Offloaded(parked) = &self.0 {
            self.0 = State::Resident(parked.restore()?.decode()?);
        }
        self.get_mut()
    }
}

impl<T: fmt::Debug> fmt::Debug for Offloadable<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            State::Resident(value) => f.debug_tuple("Offloadable").field(value).finish(),
            State::Offloaded(_) => f.write_str("Offloadable(offloaded)"),
        }
    }
}
