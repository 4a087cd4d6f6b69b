//! The driver's result codes, and the reason that the double attaches to one.

use std::ffi::CStr;
use std::io::Write;

/// A `CUresult`.
pub type Code = i32;

pub type Result<T = ()> = std::result::Result<T, Error>;

macro_rules! codes {
    ($($name:ident = $code:literal,)*) => {
        $(#[allow(dead_code, reason = "some codes are only injected")]
        pub const $name: Code = $code;)*

        pub fn name(code: Code) -> Option<&'static CStr> {
            let name = match code {
                0 => "CUDA_SUCCESS\0",
                $($code => concat!("CUDA_ERROR_", stringify!($name), "\0"),)*
                _ => return None,
            };
            CStr::from_bytes_with_nul(name.as_bytes()).ok()
        }
    };
}

codes! {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    DEINITIALIZED = 4,
    STUB_LIBRARY = 34,
    DEVICE_UNAVAILABLE = 46,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    MAP_FAILED = 205,
    UNMAP_FAILED = 206,
    ECC_UNCORRECTABLE = 214,
    PEER_ACCESS_UNSUPPORTED = 217,
    INVALID_PTX = 218,
    UNSUPPORTED_PTX_VERSION = 222,
    CONTAINED = 226,
    OPERATING_SYSTEM = 304,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    LAUNCH_OUT_OF_RESOURCES = 701,
    LAUNCH_TIMEOUT = 702,
    CONTEXT_IS_DESTROYED = 709,
    HOST_MEMORY_ALREADY_REGISTERED = 712,
    HOST_MEMORY_NOT_REGISTERED = 713,
    MISALIGNED_ADDRESS = 716,
    LAUNCH_FAILED = 719,
    TENSOR_MEMORY_LEAK = 721,
    NOT_PERMITTED = 800,
    NOT_SUPPORTED = 801,
    SYSTEM_NOT_READY = 802,
    SYSTEM_DRIVER_MISMATCH = 803,
    UNKNOWN = 999,
}

#[derive(Debug)]
pub struct Error {
    pub code: Code,
    /// The rule that was broken. Outcomes that a correct program meets too have none.
    reason: Option<String>,
}

impl Error {
    pub fn new(code: Code, reason: impl Into<String>) -> Self {
        Self { code, reason: Some(reason.into()) }
    }

    pub fn quiet(code: Code) -> Self {
        Self { code, reason: None }
    }

    /// Explains the error on standard error, since callers often drop the code.
    pub fn report(&self, function: &str) {
        if let Some(reason) = &self.reason {
            let name = name(self.code).unwrap_or_default().to_string_lossy();
            let line = format!("CUDA test double: {function}: {name}: {reason}\n");
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        let code = if errno == rustix::io::Errno::NOMEM { OUT_OF_MEMORY } else { OPERATING_SYSTEM };
        Self::new(code, errno.to_string())
    }
}

/// Returns `code`, with a formatted reason, unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $code:ident, $($reason:tt)+) => {
        if !$condition {
            return Err($crate::error::Error::new($crate::error::$code, format!($($reason)+)));
        }
    };
}
pub(crate) use ensure;

/// Runs `body`, turning a panic into an error.
pub fn contain(body: impl FnOnce() -> Result) -> Result {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(body))
        .unwrap_or_else(|_| Err(Error::new(UNKNOWN, "the double panicked")))
}

/// Ends a process whose test is set up wrongly, where an error code could pass for the fault
/// that the test expects.
pub fn abort(reason: &str) -> ! {
    let _ = writeln!(std::io::stderr(), "CUDA test double: {reason}");
    std::process::abort()
}
