//! Refs, and the objects behind them, between real processes.

/// Makes a test over each built-in transport out of each named `async fn(transport: &str)`.
macro_rules! over_each_transport {
    ($($case:ident),* $(,)?) => {
        over_each_transport!(@shm $($case)*);
        over_each_transport!(@stream $($case)*);
    };
    (@$transport:ident $($case:ident)*) => {
        mod $transport {$(
            #[stayput::test]
            async fn $case() {
                crate::support::promptly(super::$case(stringify!($transport))).await;
            }
        )*}
    };
}

mod broadcast;
mod budgets;
mod buffers;
mod deaths;
mod files;
mod floods;
mod forks;
mod forwarding;
mod interop;
mod memory;
mod node;
mod pages;
mod partial;
mod refs;
mod relays;
mod replicas;
mod resharding;
mod soak;
mod sources;
mod streams;
#[path = "../support/mod.rs"]
mod support;
mod unified;
mod values;
mod versions;
mod waiting;
#[path = "../weights/mod.rs"]
mod weights;
mod writes;
