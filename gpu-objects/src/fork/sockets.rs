//! The sockets that a child closes, so that their peers hear of its parent's end.
//!
//! Each is marked with the signal that it would raise for `O_ASYNC`, which nothing here uses. The
//! mark is the kernel's and goes with the socket, so there is no list to keep or to lock.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::fs::{self, FileType, Mode, OFlags, RawDir};

// Values of `fcntl.h`.
const F_SETSIG: c_int = 10;
const F_GETSIG: c_int = 11;

/// Two real-time signals, from the end of the range that programs use least.
const ALWAYS: c_int = 61;
const UNLESS_VIEWING: c_int = 62;

static VIEWS: AtomicUsize = AtomicUsize::new(0);

/// Counts one view of another process's host memory, which a child could read.
pub(crate) struct Viewing(());

impl Viewing {
    pub fn begin() -> Self {
        VIEWS.fetch_add(1, Ordering::SeqCst);
        Self(())
    }
}

impl Drop for Viewing {
    fn drop(&mut self) {
        VIEWS.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Keeps a socket from this process's children.
pub fn withhold(socket: &impl AsFd) {
    mark(socket.as_fd(), ALWAYS);
}

/// Likewise, but for a child that inherits a view of another process's memory.
pub fn withhold_unless_viewing(socket: &impl AsFd) {
    mark(socket.as_fd(), UNLESS_VIEWING);
}

fn mark(socket: BorrowedFd<'_>, mark: c_int) {
    super::install_handlers();
    // SAFETY: the descriptor is open, and the command takes an integer.
    unsafe { libc::fcntl(socket.as_raw_fd(), F_SETSIG, mark) };
}

fn is_withheld(file: BorrowedFd<'_>) -> bool {
    // SAFETY: the descriptor is open, and the command takes nothing.
    let is_marked = match unsafe { libc::fcntl(file.as_raw_fd(), F_GETSIG) } {
        ALWAYS => true,
        UNLESS_VIEWING => VIEWS.load(Ordering::SeqCst) == 0,
        _ => false,
    };
    is_marked
        && fs::fcntl_getfl(file).is_ok_and(|flags| !flags.contains(OFlags::ASYNC))
        && fs::fstat(file).is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_socket())
}

/// A folder takes each one's number, so that the value which owns the number cannot reach a file
/// that the child opens later.
pub(super) fn close_withheld() {
    let open = |path| fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
    let Ok(folder) = open(c"/proc/self/fd") else { return };
    let mut room = [MaybeUninit::uninit(); 2048];
    let mut entries = RawDir::new(&folder, &mut room);
    while let Some(Ok(entry)) = entries.next() {
        let number = entry.file_name().to_str().ok().and_then(|name| name.parse::<RawFd>().ok());
        let Some(number) = number else { continue };
        // SAFETY: the descriptor is listed as open, and no other thread is there to close it. It
        // stays open, for whatever owns it.
        unsafe {
            if is_withheld(BorrowedFd::borrow_raw(number)) {
                libc::dup3(folder.as_raw_fd(), number, libc::O_CLOEXEC);
            }
        }
    }
}
