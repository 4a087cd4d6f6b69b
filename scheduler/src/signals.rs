//! The signals that a worker outlasts, and those that a node passes on.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;
use std::{io, mem, ptr};

use rustix::process::Signal;
use tokio::sync::broadcast;

/// A signal that is sent here goes to each submitted program that this process runs.
pub static FOR_SUBMITTED: LazyLock<broadcast::Sender<Signal>> =
    LazyLock::new(|| broadcast::Sender::new(16));

pub(crate) fn checked(result: c_int) -> io::Result<()> {
    if result == -1 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Whether nothing has been set for a signal. Under `nohup`, SIGHUP is ignored.
pub fn is_default(signal: c_int) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with a null action this only writes the current one, and all zeros are a valid one.
    unsafe {
        libc::sigaction(signal, ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_DFL
    }
}

struct Grace {
    worker: libc::pid_t,
    /// It sends SIGTERM.
    timer: usize,
    time: libc::timespec,
    has_begun: AtomicBool,
}

static GRACE: OnceLock<Grace> = OnceLock::new();

/// A batch system warns every process of a job, and the driver may then need its actors. So this
/// process outlasts SIGUSR1 and SIGUSR2, and a first SIGTERM for so long. Its children do not.
pub fn serve_through_warnings(grace: Duration) -> io::Result<()> {
    let mut timer: libc::timer_t = ptr::null_mut();
    // SAFETY: zeros are a valid event, and both pointers are to locals.
    unsafe {
        let mut event: libc::sigevent = mem::zeroed();
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGTERM);
        checked(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer))?;
    }
    let seconds = grace.as_secs().min(i32::MAX as u64);
    let time = libc::timespec { tv_sec: seconds as _, tv_nsec: grace.subsec_nanos().into() };
    let (worker, timer) = (std::process::id() as _, timer.expose_provenance());
    GRACE.get_or_init(|| Grace { worker, timer, time, has_begun: false.into() });
    for signal in [libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2] {
        if is_default(signal) {
            // SAFETY: the handler has the right signature, and makes only calls that a handler may.
            // glibc has calls that it interrupts start again.
            unsafe { libc::signal(signal, take_warning as *const () as libc::sighandler_t) };
        }
    }
    Ok(())
}

extern "C" fn take_warning(signal: c_int) {
    let grace = GRACE.get().filter(|grace| grace.worker == std::process::id() as libc::pid_t);
    match grace {
        Some(_) if signal != libc::SIGTERM => {}
        Some(grace) if !grace.has_begun.swap(true, Ordering::Relaxed) => {
            let never = libc::timespec { tv_sec: 0, tv_nsec: 0 };
            let once = libc::itimerspec { it_value: grace.time, it_interval: never };
            let timer = ptr::with_exposed_provenance_mut(grace.timer);
            // SAFETY: the timer is this process's, and is never deleted.
            unsafe { libc::timer_settime(timer, 0, &once, ptr::null_mut()) };
        }
        // SAFETY: neither has a precondition.
        _ => unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        },
    }
}
