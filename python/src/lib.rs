//! `stayput._native`: the runtime as Python sees it. `stayput/_native.pyi` has its types.
//!
//! It only converts and waits. No call holds the GIL while it waits, and no thread of the runtime's
//! takes the GIL but an actor's lanes, and those that give PyTorch a block back or look at a stack.

mod actors;
mod carried;
mod cluster;
mod errors;
mod groups;
mod hooks;
mod hosting;
mod pool;
mod receiving;
mod refs;
mod reserving;
mod sending;
mod session;
mod streams;
mod tensors;
mod value;
mod waiting;
mod weights;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    use crate::actors::{Handle, Method, Task, actor_named, actor_names, this_actor};
    #[pymodule_export]
    use crate::carried::Opaque;
    #[pymodule_export]
    use crate::cluster::{Needs, add_node, nodes, stop_node, surroundings};
    #[pymodule_export]
    use crate::groups::Group;
    #[pymodule_export]
    use crate::hosting::{Call, is_cancelled, make_task_last, serve};
    #[pymodule_export]
    use crate::pool::{is_in_pool, part_of_pool};
    #[pymodule_export]
    use crate::refs::{ObjectRef, Waits, get, put, wait};
    #[pymodule_export]
    use crate::reserving::Reserving;
    #[pymodule_export]
    use crate::session::{last_head, start, stop};
    #[pymodule_export]
    use crate::streams::Stream;
    #[pymodule_export]
    use crate::tensors::{Mapping, Tensor, gpus};
    #[pymodule_export]
    use crate::weights::{Publisher, Replica, Version, layout};
}
