//! The macros that add to a program at link time, so that its workers have what its driver has.

/// Registers a [`Transport`](crate::transport::Transport), given its constant
/// [`TransportSpec`](crate::transport::TransportSpec).
///
/// Write it outside any function. It takes effect at link time, so every actor has it.
#[macro_export]
macro_rules! register_transport {
    ($spec:expr) => {
        $crate::__generated::register!(STAYPUT_TRANSPORTS, $crate::transport::TransportSpec, $spec);
    };
}

/// Registers a [`DeviceBackend`](crate::device::DeviceBackend), given the name of its kind and a constant.
///
/// Write it outside any function. It takes effect at link time, so every actor has it.
#[macro_export]
macro_rules! register_device {
    ($kind:expr, $backend:expr) => {
        $crate::__generated::register!(
            STAYPUT_DEVICE_KINDS,
            $crate::__generated::DeviceKind,
            $crate::__generated::DeviceKind::new($kind, &$backend)
        );
    };
}

/// Has every process of the program, driver and workers, run a `fn()` before anything else.
///
/// Workers never run `main`, so this is where to set up logging or `tracing`. Write it outside any
/// function.
#[macro_export]
macro_rules! on_start {
    ($function:expr) => {
        $crate::__generated::register!(STAYPUT_START_HOOKS, fn(), $function);
    };
}
