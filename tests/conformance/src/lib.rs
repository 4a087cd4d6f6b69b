//! The test suite that every Stayput transport must pass.
//!
//! It uses Stayput's public API alone. In a test file that registers your transport, and with
//! `stayput` among the dependencies, write:
//!
//! ```
//! stayput_conformance::transport_suite!(over_stream, "stream");
//! ```
//!
//! Each case starts real processes, and some freeze or kill them.

mod actors;
mod cases;
mod devices;
mod rig;
mod sample;
mod suite;

pub use devices::Devices;
pub use sample::Sample;

#[doc(hidden)]
pub mod __private {
    pub use crate::cases::*;
    pub use crate::rig::run;
}
