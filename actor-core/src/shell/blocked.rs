//! A task that waits lends its CPUs to those that it may be waiting for.

use std::pin::Pin;

use tokio::sync::oneshot;

use super::command::{Command, Timer};
use super::runtime::Runtime;

pub struct Blocked(Runtime);

/// To be kept during any wait that another task or actor may have to end.
pub fn note_blocked(runtime: &Runtime) -> Option<Blocked> {
    (runtime.runs_tasks.get() == Some(&true)).then(|| {
        runtime.submit(Command::Blocked(true));
        Blocked(runtime.clone())
    })
}

impl Drop for Blocked {
    fn drop(&mut self) {
        self.0.submit(Command::Blocked(false));
    }
}

/// For a keeper's answer about a finished object. That comes at once, unless the object is being
/// made again.
pub async fn blocked_if_slow<F: Future>(runtime: &Runtime, mut wait: Pin<&mut F>) -> F::Output {
    if runtime.runs_tasks.get() == Some(&true) {
        let (waker, slow) = oneshot::channel();
        runtime.submit(Command::After(runtime.tick_length(), Timer::Wake(waker)));
        tokio::select! {
            biased;
            done = &mut wait => return done,
            _ = slow => {}
        }
    }
    let _blocked = note_blocked(runtime);
    wait.await
}
