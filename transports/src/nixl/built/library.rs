//! Finds and loads NIXL. nixl-sys aborts the process at a call that the library cannot serve, so
//! nothing calls it before [`load`] has succeeded.

#![allow(unsafe_code)]

use std::error::Error;
use std::ffi::{CStr, OsStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{fs, ptr};

use libloading::os::unix::Library;
use parking_lot::Mutex;
use stayput_gpu_objects::{NativeLibrary, Unavailable};

const NIXL: NativeLibrary = NativeLibrary {
    variable: "STAYPUT_NIXL_LIBRARY",
    given: |paths| paths.nixl.as_deref(),
    file: "libnixl_capi.so",
    wheel_folders: &[".nixl_cu13.mesonpy.libs", ".nixl_cu12.mesonpy.libs"],
    remedy: "get it with `pip install --no-deps nixl-cu13`",
};

/// What the parts of nixl-sys that are used here call, each after `nixl_capi_`.
const FUNCTIONS: &str = "create_configured_agent destroy_agent create_params params_add \
    destroy_params create_backend destroy_backend create_opt_args destroy_opt_args \
    create_reg_dlist reg_dlist_clear reg_dlist_add_desc destroy_reg_dlist register_mem \
    deregister_mem get_local_partial_md load_remote_md check_remote_md invalidate_remote_md \
    create_xfer_dlist xfer_dlist_clear xfer_dlist_add_desc destroy_xfer_dlist create_xfer_req \
    post_xfer_req get_xfer_status release_xfer_req destroy_xfer_req gen_notif create_notif_map \
    get_notifs notif_map_size destroy_notif_map get_available_plugins destroy_string_list";

/// The signals that UCX takes over as it loads. With its handlers a hang-up would not end the
/// process, and a stack overflow would not be named.
const SIGNALS: [i32; 5] = [libc::SIGHUP, libc::SIGILL, libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE];

/// Loads the library for good, and returns its path.
pub fn load() -> Result<&'static Path, Unavailable> {
    static LOADED: OnceLock<Result<PathBuf, Unavailable>> = OnceLock::new();
    LOADED.get_or_init(|| NIXL.open(open)).as_deref().map_err(Clone::clone)
}

fn open(path: &Path) -> Result<PathBuf, Unavailable> {
    let open = |path: &Path, flags| {
        // SAFETY: the file is NIXL, or what the user has put in its place.
        unsafe { Library::open(Some(path.as_os_str()), libc::RTLD_NOW | flags) }
            .map_err(|error| error.source().unwrap_or(&error).to_string())
    };
    let find = |library: &Library, function: &str| {
        let name = format!("nixl_capi_{function}");
        // SAFETY: only the symbol's address is taken.
        let symbol = unsafe { library.get::<*mut c_void>(name.as_str()) };
        symbol.map(|symbol| *symbol).map_err(|_| format!("{} lacks {name}", path.display()))
    };
    let library = open(path, 0)?;
    FUNCTIONS.split(' ').try_for_each(|function| find(&library, function).map(drop))?;
    // nixl-sys asks for the bare name, which must lead to this very library.
    let address = find(&library, "destroy_agent")?;
    let by_name = open(Path::new(NIXL.file), libc::RTLD_NOLOAD);
    if by_name.and_then(|by_name| find(&by_name, "destroy_agent")) != Ok(address) {
        return Err(format!("{} does not go by the name {}", path.display(), NIXL.file).into());
    }
    std::mem::forget(library);
    Ok(file_of(address).unwrap_or_else(|| path.to_owned()))
}

fn file_of(address: *mut c_void) -> Option<PathBuf> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: on success `dladdr` fills `info`, whose file name is a C string.
    let name = unsafe {
        (libc::dladdr(address, info.as_mut_ptr()) != 0)
            .then(|| CStr::from_ptr(info.assume_init().dli_fname))
    };
    Some(OsStr::from_bytes(name?.to_bytes()).into())
}

/// Runs what may load UCX, and then gives the process its signal handlers back.
pub fn keeping_signals<T>(work: impl FnOnce() -> T) -> T {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let actions = SIGNALS.map(|signal| {
        let mut action = MaybeUninit::zeroed();
        // SAFETY: with a null action this only writes the current one.
        unsafe { libc::sigaction(signal, ptr::null(), action.as_mut_ptr()) };
        (signal, action)
    });
    let result = work();
    for (signal, action) in actions {
        // SAFETY: the action is the one that the signal had.
        unsafe { libc::sigaction(signal, action.as_ptr(), ptr::null_mut()) };
    }
    result
}

/// The version of the wheel that the library came in. NIXL's C interface does not tell its own.
pub fn wheel_version(library: &Path) -> Option<String> {
    let folder = library.parent()?;
    let wheel = folder.file_name()?.to_str()?.strip_prefix('.')?.strip_suffix(".mesonpy.libs")?;
    folder.parent()?.read_dir().ok()?.flatten().find_map(|entry| {
        let name = entry.file_name().into_string().ok()?;
        Some(name.strip_prefix(wheel)?.strip_prefix('-')?.strip_suffix(".dist-info")?.to_owned())
    })
}

/// The version of the UCX that has been loaded.
pub fn ucx_version() -> Option<String> {
    let maps = fs::read("/proc/self/maps").ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let line = maps.lines().find(|line| line.contains("/libucp-") || line.contains("/libucp."))?;
    let path = OsStr::new(&line[line.find('/')?..]);
    // SAFETY: nothing new is loaded. The function has this signature, and returns a C string.
    unsafe {
        let ucx = Library::open(Some(path), libc::RTLD_NOW | libc::RTLD_NOLOAD).ok()?;
        let version = ucx.get::<unsafe extern "C" fn() -> *const c_char>("ucp_get_version_string");
        Some(CStr::from_ptr(version.ok()?()).to_string_lossy().into_owned())
    }
}

/// The transport modules that UCX has loaded, such as `cma`, `cuda` and `ib`. TCP is built in.
pub fn ucx_modules() -> Vec<String> {
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    let module = |line: &str| Some(line.rsplit_once("/libuct_")?.1.split_once('.')?.0.to_owned());
    let mut modules: Vec<_> = String::from_utf8_lossy(&maps).lines().filter_map(module).collect();
    modules.sort();
    modules.dedup();
    modules
}
