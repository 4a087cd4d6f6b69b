//! What happens when a process forks.
//!
//! A child gets a copy of private memory, but shares arenas and sockets, and has none of the threads
//! that may hold a lock. So handlers around `fork` keep these invariants:
//! 1. A child never writes to its parent's arenas, and takes no lock of its parent's.
//! 2. While a child runs, its parent neither writes to nor frees memory that it has inherited.
//! 3. A child has none of the runtime's sockets.
//!
//! A child that executes another program counts as ended. `posix_spawn`, by which the standard
//! library mostly starts programs, runs no handler and needs none.

#![allow(unsafe_code)]

mod children;
mod mappings;
mod sockets;

use std::ops::Deref;
use std::ptr;
use std::sync::Once;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};

pub(crate) use children::{is_shared, keep_while_shared};
pub(crate) use mappings::make_private_in_children;
pub(crate) use sockets::Viewing;
pub use sockets::{withhold, withhold_unless_viewing};

/// It goes up with each fork, in the parent and in the child.
static CLOCK: AtomicU64 = AtomicU64::new(0);
/// What it showed when this process began.
static BEGUN: AtomicU64 = AtomicU64::new(0);

/// When something was made, counted in forks.
#[derive(Clone, Copy, Debug)]
pub struct Moment(u64);

impl Moment {
    /// The present.
    #[inline]
    pub fn now() -> Self {
        install_handlers();
        Self(CLOCK.load(Ordering::SeqCst))
    }

    /// Whether the thing is an ancestor's, of which this process is a fork.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 < BEGUN.load(Ordering::Relaxed)
    }
}

fn tick() -> u64 {
    CLOCK.fetch_add(1, Ordering::SeqCst) + 1
}

#[inline]
fn install_handlers() {
    extern "C" fn before() {
        children::expect();
    }
    extern "C" fn in_parent() {
        children::note_forked(tick());
    }
    extern "C" fn in_child() {
        BEGUN.store(tick(), Ordering::Relaxed);
        children::begin_as_child();
        mappings::make_private();
        sockets::close_withheld();
    }
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        // SAFETY: the handlers never unwind, and the child's neither locks nor allocates.
        let code = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        assert_eq!(code, 0, "there is no memory to register the handlers of fork");
    });
}

/// A static of which a child makes its own, on first use, and leaves the one that it has inherited.
pub struct PerProcess<T>(AtomicPtr<(Moment, T)>);

impl<T> PerProcess<T> {
    /// One that has not been made yet.
    pub const fn unmade() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }
}

impl<T: Default + Send + Sync> Deref for PerProcess<T> {
    type Target = T;

    fn deref(&self) -> &T {
        loop {
            let known = self.0.load(Ordering::Acquire);
            // SAFETY: it is null, or from a box that is never freed.
            if let Some((_, value)) = unsafe { known.as_ref() }.filter(|it| !it.0.is_inherited()) {
                return value;
            }
            let made = Box::into_raw(Box::new((Moment::now(), T::default())));
            if self.0.compare_exchange(known, made, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: the box was just made, and no other thread has seen it.
                drop(unsafe { Box::from_raw(made) });
            }
        }
    }
}
