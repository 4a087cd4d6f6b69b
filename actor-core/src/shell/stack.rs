//! The stack of one of this process's threads, for a person who asks why a method is stuck.
//!
//! A signal has the thread walk its own stack. That only notes addresses, since the thread may have been
//! interrupted with any lock held. The asker gives them their names.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use parking_lot::Mutex;
use stayput_scheduler::signals::is_default;

const FRAMES_LIMIT: usize = 128;
const PATIENCE: Duration = Duration::from_secs(1);
/// Every method's frames lie above one of this module's.
const BELOW_METHODS: &str = "stayput_actor_core::host::";

/// Where an interpreter is on the thread with this `pthread_t`, innermost first.
type AskInterpreter = fn(u64) -> Option<Vec<String>>;

pub static INTERPRETER: OnceLock<AskInterpreter> = OnceLock::new();

static FRAMES: [AtomicUsize; FRAMES_LIMIT] = [const { AtomicUsize::new(0) }; FRAMES_LIMIT];
static WALKED: AtomicUsize = AtomicUsize::new(0);
/// Set by the asker, and taken by the handler. A signal that comes too late then does nothing.
static IS_WANTED: AtomicBool = AtomicBool::new(false);

/// Names a thread, also once it has ended.
#[derive(Clone, Copy)]
pub struct ThreadId {
    of_kernel: c_int,
    of_libc: u64,
}

impl ThreadId {
    pub fn current() -> Self {
        fn ask() -> ThreadId {
            // SAFETY: neither has a precondition.
            unsafe { ThreadId { of_kernel: libc::gettid(), of_libc: libc::pthread_self() as _ } }
        }
        thread_local!(static ID: ThreadId = ask());
        ID.with(|id| *id)
    }

    /// Its method's frames, innermost first. There are none if it is in no method, or does not answer.
    /// It blocks.
    pub fn stack(self) -> Vec<String> {
        if let Some(frames) = INTERPRETER.get().and_then(|ask| ask(self.of_libc)) {
            return frames;
        }
        let mut frames = Vec::new();
        for address in self.walk() {
            backtrace::resolve(ptr::without_provenance_mut(address), |symbol| {
                let name = symbol.name().map_or(format!("{address:#x}"), |it| format!("{it:#}"));
                let place = symbol.filename().zip(symbol.lineno());
                let place = place.map(|(file, line)| format!(" at {}:{line}", file.display()));
                frames.push(name + &place.unwrap_or_default());
            });
        }
        let start = frames.iter().rposition(|it| it.contains("stack::note_frames"));
        frames.drain(..start.map_or(0, |at| at + 1));
        frames.truncate(frames.iter().position(|it| it.starts_with(BELOW_METHODS)).unwrap_or(0));
        frames
    }

    fn walk(self) -> Vec<usize> {
        // Whether the signal is this module's.
        static TURN: Mutex<bool> = Mutex::new(false);
        let (mut is_taken, signal) = (TURN.lock(), libc::SIGRTMAX() - 5);
        if !*is_taken && !is_default(signal) {
            return Vec::new();
        }
        *is_taken = true;
        // The unwinder sets itself up on its first use, which a handler must not be.
        backtrace::trace(|_| false);
        WALKED.store(0, Ordering::SeqCst);
        IS_WANTED.store(true, Ordering::SeqCst);
        // SAFETY: the handler has the right signature. A thread that has ended is only an error.
        unsafe {
            libc::signal(signal, note_frames as *const () as libc::sighandler_t);
            libc::syscall(libc::SYS_tgkill, libc::getpid(), self.of_kernel, signal);
        }
        let start = Instant::now();
        while WALKED.load(Ordering::SeqCst) == 0 && start.elapsed() < PATIENCE {
            thread::sleep(Duration::from_millis(1));
        }
        IS_WANTED.store(false, Ordering::SeqCst);
        let walked = &FRAMES[..WALKED.load(Ordering::SeqCst)];
        walked.iter().map(|frame| frame.load(Ordering::Relaxed)).collect()
    }
}

extern "C" fn note_frames(_: c_int) {
    if !IS_WANTED.swap(false, Ordering::SeqCst) {
        return;
    }
    let mut count = 0;
    let note = |frame: &backtrace::Frame| {
        FRAMES[count].store(frame.ip().addr(), Ordering::Relaxed);
        count += 1;
        count < FRAMES_LIMIT
    };
    // SAFETY: on Linux it shares no state with another walk, and it neither allocates nor takes a
    // lock that this thread can hold.
    unsafe { backtrace::trace_unsynchronized(note) };
    WALKED.store(count, Ordering::SeqCst);
}
