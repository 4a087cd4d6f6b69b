//! Host memory: one pool of shareable arenas for each process.

mod arena;
mod available;
mod block;
mod locks;
mod orphans;
mod pool;
mod private;

pub(crate) use arena::SPAN_BYTES;
pub use arena::{Arena, ArenaId};
pub use available::available_bytes;
pub(crate) use block::Block;
pub use block::View;
pub(crate) use pool::{SpanPin, idle};
pub use pool::{Usage, configure, usage};
pub use private::PrivateMapping;
