//! The ways in which this crate's work can fail.

use stayput_gpu_objects::{Unavailable, explained_error};

explained_error! {
    /// A setting or the secret is missing or wrong.
    pub struct ConfigError;
}

explained_error! {
    /// The head will not do what it was asked. Nothing has changed.
    pub struct Refusal: Unavailable;
}

explained_error! {
    /// The head's store cannot be opened, or its records cannot be read.
    pub struct StoreError;
}

explained_error! {
    /// A head, a node or a worker could not start, or could not join its cluster.
    pub struct StartError: ConfigError, Refusal, StoreError, Unavailable;
}
