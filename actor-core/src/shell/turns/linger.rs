//! A process's main thread *lingers* before it sleeps: for a moment it polls for messages and takes
//! the turns that they call for. So the thread that wants an answer is the one that finds it.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use futures::task::AtomicWaker;

use super::crowd::Crowd;
use super::wake::Alert;
use crate::shell::runtime::Runtime;

/// How long a thread lingers after the lane's last work: longer than a peer takes to wake.
const WINDOW: Duration = Duration::from_micros(100);

#[derive(Default)]
struct Signal {
    alert: Alert<AtomicU64>,
    executor: AtomicWaker,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.alert.handle_wake() {
            self.executor.wake();
        }
    }
}

impl Signal {
    fn park(&self, executor: &Waker) {
        self.executor.register(executor);
        if self.alert.handle_park() {
            executor.wake_by_ref();
        }
    }
}

struct Lingerer<'a> {
    runtime: &'a Runtime,
    /// The count of turns that it last saw, and when that had changed.
    worked: (u64, Instant),
    crowd: Crowd,
}

impl Lingerer<'_> {
    /// False if it was not woken in time.
    fn linger(&mut self, alert: &Alert<AtomicU64>) -> bool {
        let (turns, mut now, mut poller) = (&self.runtime.turns, Instant::now(), None);
        let Some(mesh) = turns.polled.get() else { return false };
        let task_polls = turns.task_polls();
        loop {
            if turns.worked() != self.worked.0 {
                self.worked = (turns.worked(), now);
            }
            // A task that polls for itself needs the core more.
            if alert.is_woken() || now - self.worked.1 > WINDOW || turns.task_polls() != task_polls
            {
                return alert.is_woken();
            }
            poller.get_or_insert_with(|| mesh.start_polling());
            if (turns.has_backlog() || mesh.has_mail()) && self.runtime.try_to_help().is_some() {
                now = Instant::now();
            } else {
                let Some(later) = self.crowd.yield_core(now) else { return false };
                now = later;
            }
        }
    }
}

/// For another lane's thread, which has run out of calls: lingers until it `has_work`, for one window.
pub fn linger_once(runtime: &Runtime, has_work: impl Fn() -> bool) {
    poll_until(runtime, WINDOW, has_work);
}

/// Takes the turns that messages call for until `is_done`. False if the thread must sleep after all.
pub(super) fn poll_until(runtime: &Runtime, window: Duration, is_done: impl Fn() -> bool) -> bool {
    thread_local!(static CROWD: RefCell<Crowd> = RefCell::default());
    let (turns, start) = (&runtime.turns, Instant::now());
    let Some(mesh) = turns.polled.get() else { return false };
    let (_poller, mut now) = (mesh.start_polling(), Some(start));
    while !is_done() {
        let Some(before) = now.filter(|&now| now - start < window) else {
            turns.end_naps();
            return false;
        };
        now = if mesh.has_mail() {
            runtime.help();
            Some(Instant::now())
        } else {
            CROWD.with_borrow_mut(|crowd| crowd.yield_core(before))
        };
    }
    true
}

/// Runs all that a thread is to do, and lingers whenever that waits. The thread's executor must be
/// cheap to return to, and so have no sockets or timers to look after.
pub async fn lingering<F: Future>(runtime: &Runtime, work: F) -> F::Output {
    let (mut work, signal) = (pin!(work), Arc::<Signal>::default());
    let waker = Waker::from(signal.clone());
    let mut lingerer = Lingerer { runtime, worked: (0, Instant::now()), crowd: Crowd::default() };
    poll_fn(|context| {
        signal.alert.handle_poll();
        let poll = || work.as_mut().poll(&mut Context::from_waker(&waker));
        if let Poll::Ready(output) = super::batch::batching(runtime, poll) {
            return Poll::Ready(output);
        }
        let is_woken = lingerer.linger(&signal.alert);
        if runtime.turns.is_napping() {
            if !is_woken {
                runtime.turns.rouse.notify_waiters();
            }
        } else if runtime.turns.has_backlog() {
            runtime.wake_control();
        }
        signal.park(context.waker());
        Poll::Pending
    })
    .await
}
