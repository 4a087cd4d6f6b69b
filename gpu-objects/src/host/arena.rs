//! One arena: an anonymous memory file and its mapping.
//!
//! A memory file has no name, so it needs no room in `/dev/shm` and goes with its last user, even
//! after `kill -9`.
//!
//! Invariants:
//! 1. The file is sealed against shrinking before it is mapped, so no access inside the mapping can
//!    raise SIGBUS for lack of a file behind it.
//! 2. No descriptor that can write to it leaves the process that made it.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use rustix::fs::{self, FallocateFlags, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use serde::{Deserialize, Serialize};
use stayput_cpu_kernels::in_parallel;

use super::orphans::Viewed;
use crate::{fork, random_bytes};

/// The unit in which an arena is registered with a library. It is committed whole meanwhile.
pub(crate) const SPAN_BYTES: usize = 16 << 20;

const HUGE_PAGE_BYTES: usize = 2 << 20;
/// How much one thread commits at a time.
const COMMIT_BYTES: usize = 64 << 20;

/// The identity of an arena, the same in every process that maps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ArenaId([u8; 8]);

impl ArenaId {
    /// The id as it is written to a socket.
    pub fn to_bytes(self) -> [u8; 8] {
        self.0
    }

    /// The id that [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: [u8; 8]) -> Self {
        Self(bytes)
    }
}

/// A mapped memory file: writable in the process that made it, read-only in all others.
#[derive(Debug)]
pub struct Arena {
    id: ArenaId,
    file: OwnedFd,
    is_own: bool,
    /// An own file, opened again for reading alone.
    for_readers: OnceLock<OwnedFd>,
    pub(super) viewed: Mutex<Viewed>,
    base: *mut c_void,
    len_bytes: usize,
}

// SAFETY: the mapping belongs to no thread, and an `Arena` gives out no reference into it.
unsafe impl Send for Arena {}
// SAFETY: as for `Send`; the pointer never changes.
unsafe impl Sync for Arena {}

impl Arena {
    /// Makes an arena. It takes address space at once and memory only as it is committed,
    /// and is never unmapped.
    pub(super) fn create(len_bytes: usize) -> io::Result<Arc<Self>> {
        let file =
            fs::memfd_create("stayput-arena", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, len_bytes as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let arena = Arc::new(Self::map(ArenaId(random_bytes()), file, len_bytes, access)?);
        arena.lock_as_owner()?;
        std::mem::forget(arena.clone());
        // SAFETY: the range maps the whole file, and the forgotten clone keeps both.
        unsafe { fork::make_private_in_children(arena.base, len_bytes, arena.file.as_fd()) };
        Ok(arena)
    }

    /// Maps another process's arena read-only.
    pub fn open(id: ArenaId, file: OwnedFd) -> io::Result<Self> {
        if !fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("the arena's file is not sealed against shrinking"));
        }
        let len_bytes = usize::try_from(fs::fstat(&file)?.st_size).map_err(io::Error::other)?;
        // Opened anew, so that its locks are this process's own.
        let arena =
            Self::map(id, reopen(file.as_fd(), OFlags::RDONLY)?, len_bytes, ProtFlags::READ)?;
        arena.lock_as_reader().map(|()| arena)
    }

    fn map(id: ArenaId, file: OwnedFd, len_bytes: usize, access: ProtFlags) -> io::Result<Self> {
        let base = map_aligned(&file, len_bytes, access)?;
        for advice in [Advice::LinuxHugepage, Advice::LinuxDontDump] {
            // SAFETY: the range is the new mapping, and neither advice changes its contents. A
            // kernel may refuse either; dumping a sparse arena would fill all of it.
            let _ = unsafe { mm::madvise(base, len_bytes, advice) };
        }
        let is_own = access.contains(ProtFlags::WRITE);
        let (for_readers, viewed) = Default::default();
        Ok(Self { id, file, is_own, for_readers, viewed, base, len_bytes })
    }

    /// The arena's identity.
    pub fn id(&self) -> ArenaId {
        self.id
    }

    /// The descriptor to pass to a process that wants to map the arena. It cannot write.
    pub fn file_for_readers(&self) -> io::Result<BorrowedFd<'_>> {
        if !self.is_own {
            return Ok(self.file.as_fd());
        }
        if let Some(file) = self.for_readers.get() {
            return Ok(file.as_fd());
        }
        let file = self.reopen(OFlags::RDONLY)?;
        Ok(self.for_readers.get_or_init(|| file).as_fd())
    }

    /// A new descriptor of its file, with this access.
    pub(crate) fn reopen(&self, access: OFlags) -> io::Result<OwnedFd> {
        reopen(self.file(), access)
    }

    pub(super) fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub(super) fn len_bytes(&self) -> usize {
        self.len_bytes
    }

    pub(crate) fn address(&self) -> u64 {
        self.base.expose_provenance() as u64
    }

    /// The range of the span with this index. The last one may be short.
    pub(crate) fn span(&self, index: usize) -> Range<usize> {
        index * SPAN_BYTES..((index + 1) * SPAN_BYTES).min(self.len_bytes)
    }

    /// The address of the start of `range`, which must lie in the arena.
    pub(super) fn pointer(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.len_bytes, "range outside the arena");
        self.base.cast::<u8>().wrapping_add(range.start)
    }

    /// Backs whole pages with memory now, so that a lack of it is an error and not a signal later.
    pub(super) fn commit(&self, range: Range<usize>) -> io::Result<()> {
        let parts = (range.start / COMMIT_BYTES..range.end.div_ceil(COMMIT_BYTES)).map(|part| {
            (part * COMMIT_BYTES).max(range.start)..((part + 1) * COMMIT_BYTES).min(range.end)
        });
        let are_huge_slow = AtomicBool::new(false);
        in_parallel(parts, range.len(), |part| self.commit_part(part, &are_huge_slow))
            .into_iter()
            .collect()
    }

    /// Few systems give a memory file huge pages unasked. They come ten times as fast as small ones,
    /// unless the kernel must compact memory for them, or a hypervisor has taken its free ones back.
    /// Then they are far slower, so they are taken only for as long as they win.
    fn commit_part(&self, range: Range<usize>, are_huge_slow: &AtomicBool) -> io::Result<()> {
        let mut small_pages_took = None;
        let pages = huge_pages_in(&range).step_by(HUGE_PAGE_BYTES);
        for page in pages.take_while(|_| !are_huge_slow.load(Relaxed)) {
            let (start, whole) = (Instant::now(), page..page + HUGE_PAGE_BYTES);
            let Some(to_beat) = small_pages_took else {
                self.populate(whole)?;
                small_pages_took = Some(start.elapsed());
                continue;
            };
            // The kernel fills a huge page's holes, but does not make one of nothing.
            self.populate(page..page + 1)?;
            self.collapse(whole);
            are_huge_slow.fetch_or(start.elapsed() > to_beat, Relaxed);
        }
        self.populate(range)
    }

    fn populate(&self, range: Range<usize>) -> io::Result<()> {
        let start = self.pointer(&range).cast();
        // SAFETY: the range is mapped, and populating it leaves its contents as they are.
        match unsafe { mm::madvise(start, range.len(), Advice::LinuxPopulateWrite) } {
            // Kernels before 5.14 lack that advice.
            Err(Errno::INVAL) => Ok(self.fallocate(FallocateFlags::empty(), range)?),
            other => Ok(other?),
        }
    }

    /// Has the kernel move the huge pages that lie wholly in `range` into memory of that size, for
    /// every process that maps them. It takes about as long as a copy, and needs Linux 6.1.
    pub(crate) fn collapse(&self, range: Range<usize>) {
        const MADV_COLLAPSE: i32 = 25;
        let whole = huge_pages_in(&range);
        if !whole.is_empty() {
            // SAFETY: the range is mapped, and its contents stay. If this fails, so do its pages.
            unsafe { libc::madvise(self.pointer(&whole).cast(), whole.len(), MADV_COLLAPSE) };
        }
    }

    /// Gives the memory of a range that no block covers back to the system.
    pub(super) fn decommit(&self, range: Range<usize>) {
        // If this fails the memory merely stays.
        let _ = self.fallocate(FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, range);
    }

    fn fallocate(&self, flags: FallocateFlags, range: Range<usize>) -> rustix::io::Result<()> {
        fs::fallocate(&self.file, flags, range.start as u64, range.len() as u64)
    }
}

fn huge_pages_in(range: &Range<usize>) -> Range<usize> {
    range.start.next_multiple_of(HUGE_PAGE_BYTES)..range.end - range.end % HUGE_PAGE_BYTES
}

fn reopen(file: BorrowedFd<'_>, access: OFlags) -> io::Result<OwnedFd> {
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    Ok(fs::open(path, access | OFlags::CLOEXEC, Mode::empty())?)
}

/// Maps a file at the start of a huge page, without which it could have none.
fn map_aligned(file: &OwnedFd, len_bytes: usize, access: ProtFlags) -> io::Result<*mut c_void> {
    let used_bytes = len_bytes.next_multiple_of(rustix::param::page_size());
    let (room_bytes, none) = (used_bytes + HUGE_PAGE_BYTES, ProtFlags::empty());
    // SAFETY: with a null hint the kernel picks unused addresses. Only those are then replaced or
    // unmapped, and nothing refers to them.
    unsafe {
        let room = mm::mmap_anonymous(ptr::null_mut(), room_bytes, none, MapFlags::PRIVATE)?;
        let before_bytes = room.addr().next_multiple_of(HUGE_PAGE_BYTES) - room.addr();
        let (start, flags) = (room.byte_add(before_bytes), MapFlags::SHARED | MapFlags::FIXED);
        let mapped = mm::mmap(start, len_bytes, access, flags, file, 0);
        // Where a fixed mapping has failed, the addresses may be another thread's by now.
        let _ = mm::munmap(room, before_bytes);
        let _ = mm::munmap(start.byte_add(used_bytes), HUGE_PAGE_BYTES - before_bytes);
        Ok(mapped?)
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: this is the mapping made in `map`. Blocks and views keep their arena alive, so
        // no slice into it is left.
        let _ = unsafe { mm::munmap(self.base, self.len_bytes) };
    }
}
