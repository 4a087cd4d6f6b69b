//! The children that may read this process's memory, and what is kept for them.
//!
//! Each has the writing end of a pipe, as do its own children. The kernel closes that when the last
//! of them has ended or executed another program.

use std::cell::Cell;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use parking_lot::Mutex;

use super::{Moment, PerProcess};

static CHILDREN: PerProcess<Mutex<Vec<Child>>> = PerProcess::unmade();
/// The latest `forked_at` among them, which spares newer memory the lock.
static NEWEST: AtomicU64 = AtomicU64::new(0);
static EXPECTED: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// During this thread's fork: the child's number, and its end of the pipe.
    static FORKING: Cell<(u64, Option<RawFd>)> = const { Cell::new((0, None)) };
}

struct Child {
    number: u64,
    /// It has what was made before this. While it is being forked, that may be anything.
    forked_at: u64,
    /// Without one it is never known to have ended.
    pipe: Option<Arc<PipeReader>>,
    kept: Vec<Arc<dyn Send + Sync>>,
    /// Whether a thread waits for its end.
    is_watched: bool,
}

impl Child {
    fn has_ended(&self) -> bool {
        self.pipe.as_ref().is_some_and(|pipe| {
            let mut watched = libc::pollfd { fd: pipe.as_raw_fd(), events: 0, revents: 0 };
            // SAFETY: the pointer is to one live entry.
            unsafe { libc::poll(&mut watched, 1, 0) > 0 }
        })
    }

    fn watch(&mut self) {
        let Some(pipe) = self.pipe.clone().filter(|_| !self.is_watched) else { return };
        let number = self.number;
        let wait = move || {
            let _ = (&*pipe).read_to_end(&mut Vec::new());
            let mut children = CHILDREN.lock();
            let ended = Vec::from_iter(children.extract_if(.., |child| child.number == number));
            update(&mut children);
            drop(children);
            drop(ended);
        };
        self.is_watched = thread::Builder::new().name("stayput-fork".into()).spawn(wait).is_ok();
    }
}

/// Forgets those that have ended, unless something is kept for them.
fn update(children: &mut Vec<Child>) {
    children.retain(|child| !(child.kept.is_empty() && child.has_ended()));
    let newest = children.iter().map(|child| child.forked_at).max();
    NEWEST.store(newest.unwrap_or(0), Ordering::SeqCst);
}

pub(super) fn expect() {
    let (reader, writer) = io::pipe().ok().unzip();
    let number = EXPECTED.fetch_add(1, Ordering::Relaxed);
    FORKING.set((number, writer.map(IntoRawFd::into_raw_fd)));
    let (mut children, pipe) = (CHILDREN.lock(), reader.map(Arc::new));
    children.push(Child { number, forked_at: u64::MAX, pipe, kept: Vec::new(), is_watched: false });
    update(&mut children);
}

pub(super) fn note_forked(now: u64) {
    let ((number, writer), mut children) = (FORKING.take(), CHILDREN.lock());
    // SAFETY: `expect` gave the descriptor up on this thread, and it has just been taken.
    drop(writer.map(|writer| unsafe { PipeWriter::from_raw_fd(writer) }));
    children.iter_mut().filter(|it| it.number == number).for_each(|it| it.forked_at = now);
    update(&mut children);
}

/// Its end of the pipe stays open.
pub(super) fn begin_as_child() {
    FORKING.take();
    NEWEST.store(0, Ordering::SeqCst);
}

/// Whether a child that runs has inherited what was made at `made`.
#[inline]
pub(crate) fn is_shared(made: Moment) -> bool {
    let is_older = || made.0 < NEWEST.load(Ordering::SeqCst);
    is_older() && {
        update(&mut CHILDREN.lock());
        is_older()
    }
}

/// Drops `value` once no such child runs.
pub(crate) fn keep_while_shared(made: Moment, value: impl Send + Sync + 'static) {
    let value = Arc::new(value);
    for child in CHILDREN.lock().iter_mut().filter(|child| made.0 < child.forked_at) {
        child.kept.push(value.clone());
        child.watch();
    }
}
