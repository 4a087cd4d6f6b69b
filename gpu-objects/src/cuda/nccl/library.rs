//! Finding `libnccl.so.2`, and the table of its functions.

#![allow(unsafe_code)]

use std::error::Error;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fmt;
use std::mem::ManuallyDrop;
use std::path::Path;
use std::sync::LazyLock;

use libloading::os::unix;

use crate::cuda::driver::{Address, Handle as Stream};
use crate::{BoxError, NativeLibrary, Unavailable};

const PLACE: NativeLibrary = NativeLibrary {
    variable: "STAYPUT_NCCL_LIBRARY",
    given: |paths| paths.nccl.as_deref(),
    file: "libnccl.so.2",
    wheel_folders: &["nvidia/nccl/lib"],
    remedy: "install NCCL, as `pip install nvidia-nccl-cu13` does (-cu12 for a CUDA 12 driver)",
};

/// Earlier releases keep a pending non-blocking call in its caller's thread-local storage, so no
/// other thread may abort it.
const OLDEST: Version = Version(22_700);

/// With this set to 1, NCCL ignores the request for a non-blocking communicator.
const BLOCKING_VARIABLE: &str = "NCCL_COMM_BLOCKING";

/// An `ncclResult_t`.
pub(super) type Code = c_uint;
const SUCCESS: Code = 0;
const SYSTEM_ERROR: Code = 2;
const IN_PROGRESS: Code = 7;

/// An `ncclComm_t`.
pub(super) type RawComm = *mut c_void;
/// An `ncclDataType_t`.
pub(super) type DataType = c_uint;
/// An `ncclRedOp_t`.
pub(super) type Reduction = c_uint;

/// An `ncclUniqueId`.
#[repr(C)]
pub(super) struct UniqueId(pub [u8; 128]);

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) struct Version(c_int);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The minor number had one digit until 2.9.
        let major = if self.0 < 10_000 { 1000 } else { 10_000 };
        write!(f, "{}.{}.{}", self.0 / major, self.0 % major / 100, self.0 % 100)
    }
}

/// `ncclConfig_t` as release 2.17 defined it. Later ones fill in the fields that they have added.
#[repr(C)]
pub(super) struct Config {
    size_bytes: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    /// `cgaClusterSize`, `minCTAs` and `maxCTAs`, each with the mark for "not set".
    thread_blocks: [c_int; 3],
    net_name: *const c_char,
}

impl Config {
    /// With no `net_name`, NCCL takes a vendor's plugin or RDMA if it finds one.
    pub fn non_blocking(net_name: Option<&'static CStr>) -> Self {
        Self {
            size_bytes: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: 21_700,
            blocking: 0,
            thread_blocks: [c_int::MIN; 3],
            net_name: net_name.map_or(std::ptr::null(), CStr::as_ptr),
        }
    }
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        pub(super) struct Library {
            pub version: Version,
            /// Whether the program had loaded it already, as one that links PyTorch has.
            pub is_shared: bool,
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Library {
            fn resolve(file: &libloading::Library, version: Version, is_shared: bool) -> Result<Self, Unavailable> {
                // SAFETY: each signature is that of `nccl.h`, and the file is never unloaded.
                Ok(unsafe {
                    Self { version, is_shared, $($name: *file.get(stringify!($name)).map_err(cause)?,)* }
                })
            }
        }
    };
}

functions! {
    ncclGetErrorString(Code) -> *const c_char;
    ncclGetLastError(RawComm) -> *const c_char;
    ncclGetUniqueId(*mut UniqueId) -> Code;
    ncclCommInitRankConfig(*mut RawComm, c_int, UniqueId, c_int, *mut Config) -> Code;
    ncclCommGetAsyncError(RawComm, *mut Code) -> Code;
    ncclCommAbort(RawComm) -> Code;
    ncclGroupStart() -> Code;
    ncclGroupEnd() -> Code;
    ncclSend(Address, usize, DataType, c_int, RawComm, Stream) -> Code;
    ncclRecv(Address, usize, DataType, c_int, RawComm, Stream) -> Code;
    ncclBroadcast(Address, Address, usize, DataType, c_int, RawComm, Stream) -> Code;
    ncclAllGather(Address, Address, usize, DataType, RawComm, Stream) -> Code;
    ncclAllReduce(
        Address, Address, usize, DataType, Reduction, RawComm, Stream
    ) -> Code;
    ncclReduceScatter(
        Address, Address, usize, DataType, Reduction, RawComm, Stream
    ) -> Code;
    ncclReduce(
        Address, Address, usize, DataType, Reduction, c_int, RawComm, Stream
    ) -> Code;
}

/// The library, or why it cannot be used. It is looked for once.
pub(super) fn library() -> Result<&'static Library, BoxError> {
    static LOADED: LazyLock<Result<Library, Unavailable>> = LazyLock::new(|| {
        if std::env::var(BLOCKING_VARIABLE).is_ok_and(|value| value.trim() == "1") {
            return Err(format!(
                "with {BLOCKING_VARIABLE}=1 NCCL would wait for a dead rank for ever; unset it"
            )
            .into());
        }
        PLACE.open(Library::open)
    });
    LOADED.as_ref().map_err(|reason| reason.clone().into())
}

/// NCCL keeps about 35 MB there for each communicator, and asks for it only at a first operation.
/// Its warning about that is seldom its last.
fn lack_of_shared_memory() -> Option<String> {
    const LITTLE_BYTES: u64 = 128 << 20;
    let room = rustix::fs::statvfs("/dev/shm").map_or(0, |it| it.f_bavail * it.f_frsize);
    (room < LITTLE_BYTES).then(|| {
        format!(
            "; /dev/shm has only {} MB free, and NCCL needs about 70 MB there for each rank of a \
             group: give it 1 GB, with `docker run --shm-size=1g` or an emptyDir of medium Memory \
             in the pod",
            room / 1_000_000
        )
    })
}

/// The system loader's own words.
fn cause(error: libloading::Error) -> String {
    error.source().map_or_else(|| error.to_string(), ToString::to_string)
}

impl Library {
    fn open(path: &Path) -> Result<Self, Unavailable> {
        // SAFETY: with this flag nothing is loaded.
        let is_shared =
            unsafe { unix::Library::open(Some(path), libc::RTLD_NOW | libc::RTLD_NOLOAD) }.is_ok();
        // SAFETY: NCCL's initialisers are safe to run on any thread. Its finalisers never run.
        let file = ManuallyDrop::new(unsafe { libloading::Library::new(path) }.map_err(cause)?);
        let mut version = Version(0);
        // SAFETY: the signature is that of `nccl.h`, and the pointer is to a live integer.
        unsafe {
            let get = file.get::<unsafe extern "C" fn(*mut c_int) -> Code>("ncclGetVersion");
            get.map_err(cause)?(&mut version.0);
        }
        if version < OLDEST {
            let path = path.display();
            return Err(format!("{path} is NCCL {version}, and {OLDEST} or later is needed").into());
        }
        Self::resolve(&file, version, is_shared)
    }

    /// Whether what gave `code` is complete, as opposed to in progress.
    pub fn check(&self, call: &str, code: Code) -> Result<bool, BoxError> {
        if let SUCCESS | IN_PROGRESS = code {
            return Ok(code == SUCCESS);
        }
        // SAFETY: both take any argument, and give a terminated string in static storage.
        let [name, warning] = unsafe {
            [(self.ncclGetErrorString)(code), (self.ncclGetLastError)(std::ptr::null_mut())]
                .map(|text| CStr::from_ptr(text).to_bytes().to_vec())
        };
        let mut message = format!("{call} failed: {}", String::from_utf8_lossy(&name));
        // There is one for the whole process, so it may be of another call.
        if !warning.is_empty() {
            message += "; NCCL's last warning: ";
            message += String::from_utf8_lossy(&warning).trim();
        }
        if code == SYSTEM_ERROR {
            message.extend(lack_of_shared_memory());
        }
        Err(message.into())
    }

    /// Starts a thread of NCCL's that listens for the ranks of one communicator.
    pub fn unique_id(&self) -> Result<UniqueId, BoxError> {
        let mut id = UniqueId([0; _]);
        // SAFETY: the pointer is to a live id.
        self.check("ncclGetUniqueId", unsafe { (self.ncclGetUniqueId)(&mut id) })?;
        Ok(id)
    }
}
