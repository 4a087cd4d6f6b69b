//! The kernel's locks on ranges of a file. Each belongs to one opening of the file, and lasts while
//! any process has a descriptor or a mapping of that.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

#[derive(Clone, Copy)]
pub(super) enum Lock {
    None = libc::F_UNLCK as isize,
    Shared = libc::F_RDLCK as isize,
    /// It takes a descriptor that can write.
    Exclusive = libc::F_WRLCK as isize,
}

impl Lock {
    /// Fails if another's is in the way.
    pub fn set(self, file: BorrowedFd<'_>, range: &Range<usize>) -> io::Result<()> {
        self.ask(libc::F_OFD_SETLK, file, range).map(drop)
    }

    /// Blocks while another's is in the way.
    pub fn wait(self, file: BorrowedFd<'_>, range: &Range<usize>) -> io::Result<()> {
        self.ask(libc::F_OFD_SETLKW, file, range).map(drop)
    }

    /// The range of one that is in the way.
    pub fn obstacle(
        self,
        file: BorrowedFd<'_>,
        range: &Range<usize>,
    ) -> io::Result<Option<Range<usize>>> {
        let found = self.ask(libc::F_OFD_GETLK, file, range)?;
        let range = found.l_start as usize..(found.l_start + found.l_len) as usize;
        Ok((c_int::from(found.l_type) != libc::F_UNLCK).then_some(range))
    }

    /// A kernel that has no such locks grants each, and finds each in its own way.
    fn ask(
        self,
        command: c_int,
        file: BorrowedFd<'_>,
        range: &Range<usize>,
    ) -> io::Result<libc::flock> {
        let mut lock = libc::flock {
            l_type: self as _,
            l_whence: libc::SEEK_SET as _,
            l_start: range.start as _,
            l_len: range.len() as _,
            l_pid: 0,
        };
        // The kernel takes no length to mean the rest of the file.
        assert!(!range.is_empty(), "a lock covers some bytes");
        // SAFETY: the descriptor is open, and each of the commands takes a pointer to one `flock`.
        while unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } != 0 {
            let error = io::Error::last_os_error();
            match error.kind() {
                io::ErrorKind::Interrupted => {}
                io::ErrorKind::InvalidInput => break,
                _ => return Err(error),
            }
        }
        Ok(lock)
    }
}
