//! What the library builds on, and `stayput` does not re-export.

pub use crate::wait::expiry;
