//! The unified tensor, in host memory.

mod building;
mod large;
mod sharing;
#[path = "../../support/table.rs"]
mod table;
