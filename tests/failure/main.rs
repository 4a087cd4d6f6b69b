//! What happens when processes die, freeze or are cut off.
//!
//! The head's own death is tested in `tests/cluster`, and a fault at each step of each transport in
//! `tests/conformance`.

#[path = "../support/mod.rs"]
mod support;

mod cancelling;
mod cast;
mod causes;
mod deadlines;
mod fencing;
mod gangs;
mod handing;
mod leases;
mod replacing;
mod restarts;
mod silence;
mod stopping;
mod survival;
mod wholes;
