//! Stops every agent as the process exits, before the libraries' own destructors take away what its
//! threads use.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::mpsc::Sender;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use stayput_gpu_objects::ProcessId;

use super::engine::Job;

/// Longer than an agent takes to stop.
const PATIENCE: Duration = Duration::from_secs(1);

/// The agents whose threads may be in the library. One that cannot be stopped has no queue.
static RUNNING: Mutex<Vec<(ProcessId, Option<Sender<Job>>)>> = Mutex::new(Vec::new());
static CHANGED: Condvar = Condvar::new();

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// An exit that meets an agent's start may have run some of the library's destructors already, so
/// the agent cannot be stopped until [`note_ready`].
pub fn note_start(agent: ProcessId) {
    RUNNING.lock().push((agent, None));
    go_first();
}

pub fn note_ready(agent: ProcessId, jobs: Sender<Job>) {
    if let Some((_, queue)) = RUNNING.lock().iter_mut().find(|(other, _)| *other == agent) {
        *queue = Some(jobs);
    }
}

pub fn note_end(agent: ProcessId, has_stopped: bool) {
    let mut running = RUNNING.lock();
    running.retain(|(other, _)| *other != agent);
    running.extend((!has_stopped).then_some((agent, None)));
    CHANGED.notify_all();
}

/// Exit handlers run newest first, so this follows each step that may add a destructor.
pub fn go_first() {
    // SAFETY: the handler has the signature that glibc calls, and ignores its argument.
    unsafe { on_exit(stop_all, ptr::null_mut()) };
}

extern "C" fn stop_all(status: c_int, _: *mut c_void) {
    let mut running = RUNNING.lock();
    for jobs in running.iter().filter_map(|(_, jobs)| jobs.as_ref()) {
        let _ = jobs.send(Job::Stop);
    }
    CHANGED.wait_while_for(
        &mut running,
        |all| all.iter().any(|(_, jobs)| jobs.is_some()),
        PATIENCE,
    );
    if !running.is_empty() {
        // SAFETY: these flush C's streams and end the process, with no destructor run.
        unsafe {
            libc::fflush(ptr::null_mut());
            libc::_exit(status);
        }
    }
}
