//! Why tensors did not move.

use stayput_gpu_objects::{BoxError, Unavailable, explained_error};

explained_error! {
    /// A transport cannot start, does not reach a peer, or failed in a transfer. Another may work.
    pub struct TransportError: Unavailable;
}

impl From<BoxError> for TransportError {
    fn from(cause: BoxError) -> Self {
        cause.to_string().into()
    }
}
