//! Who runs the system lane. A *turn* handles the messages that have come and the commands that
//! are queued, and sends what follows from them.
//!
//! The control thread can take every turn. But waking it takes ten times as long as a turn does, so
//! a thread that has just made a call, ended one or has nothing to do *helps*: it takes the turn
//! itself. A call between two such threads wakes nobody.
//!
//! Invariants:
//! 1. A turn runs only the runtime's own code, and only where the thread holds none of its locks.
//! 2. A helper never waits for a turn. If it cannot have one, or leaves work over, it wakes the
//!    control thread, unless that naps and so is about to look.
//! 3. A turn's work is bounded, so that neither a helper nor the link is kept waiting by a flood.

mod batch;
mod crowd;
mod linger;
mod spin;
mod tasks;
pub mod wake;

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

pub use batch::end_batch;
pub use linger::{linger_once, lingering};
use parking_lot::Mutex;
pub(super) use spin::Spinner;
use stayput_transports::link::Mesh;
pub use tasks::{note_lane_thread, note_wake, poll_in_task};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use wake::Naps;
pub use wake::Turn;

use super::command::Command;
use super::runtime::Runtime;
use super::system::{Cue, System, TURN_LIMIT};
use crate::proto::message::Message;
use crate::proto::timers::Time;

#[derive(Clone, Copy)]
enum Duty {
    None,
    /// The thread is about to help the runtime with this address.
    Promised(usize),
    /// It is in a turn of that runtime's.
    Turn(usize),
}

thread_local! {
    static DUTY: Cell<Duty> = const { Cell::new(Duty::None) };
}

/// Puts the thread's earlier duty back.
struct OnDuty(Duty);

impl Drop for OnDuty {
    fn drop(&mut self) {
        DUTY.set(self.0);
    }
}

/// What the threads that take turns share.
#[derive(Default)]
pub struct Turns {
    /// It is here while the lane runs.
    system: Mutex<Option<Box<System>>>,
    /// The mesh, if threads may poll it while they wait.
    pub(super) polled: OnceLock<Mesh<Message>>,
    naps: Naps<AtomicU64>,
    /// Ends the naps.
    pub(super) rouse: Notify,
    /// Whether the last turn was cut short.
    has_backlog: AtomicBool,
    /// How many turns have found work.
    worked: AtomicU64,
    /// Roughly how many of those were helpers', with the turns that they put off.
    helped: AtomicU64,
    /// How many messages have been handled.
    messages: AtomicU64,
    /// Roughly how often a task has [polled](poll_in_task).
    task_polls: AtomicU64,
}

impl Turns {
    pub fn install(&self, system: Box<System>) {
        *self.system.lock() = Some(system);
    }

    /// No more turns are taken.
    pub fn take_system(&self) -> Option<Box<System>> {
        self.system.lock().take()
    }

    pub(super) fn is_napping(&self) -> bool {
        self.naps.are_on()
    }

    /// A helper is about to sleep.
    pub(super) fn end_naps(&self) {
        if self.is_napping() {
            self.rouse.notify_waiters();
        }
    }

    pub(super) fn has_backlog(&self) -> bool {
        self.has_backlog.load(Ordering::Relaxed)
    }

    pub(super) fn worked(&self) -> u64 {
        self.worked.load(Ordering::Relaxed)
    }

    pub(super) fn helped(&self) -> u64 {
        self.helped.load(Ordering::Relaxed)
    }

    pub(super) fn note_help(&self) {
        count(&self.helped, 1);
    }

    pub(super) fn note_polling_task(&self) {
        count(&self.task_polls, 1);
    }

    pub(super) fn task_polls(&self) -> u64 {
        self.task_polls.load(Ordering::Relaxed)
    }

    pub(super) fn messages(&self) -> u64 {
        self.messages.load(Ordering::Relaxed)
    }
}

fn count(counter: &AtomicU64, more: usize) {
    counter.store(counter.load(Ordering::Relaxed) + more as u64, Ordering::Relaxed);
}

fn may_this_thread_help() -> bool {
    !std::thread::panicking()
        && !Handle::try_current().is_err_and(|it| it.is_thread_local_destroyed())
}

/// What the control thread must know after its turn.
pub struct Standing {
    pub turn: Turn,
    /// When it must give the lane [`Cue::Alarm`].
    pub alarm: Option<Time>,
    /// See [`System::may_end`].
    pub may_end: bool,
}

impl Runtime {
    /// The control thread's turn. `None` once the lane is to end at once.
    pub fn take_turn(&self, cue: Option<Cue>) -> Option<Standing> {
        let mut system = self.turns.system.lock();
        let system = system.as_mut().filter(|system| !system.is_over())?;
        let turn = self.run_turn(system, cue);
        let is_running = !system.is_over();
        is_running.then(|| Standing { turn, alarm: system.set_alarm(), may_end: system.may_end() })
    }

    /// A broken invariant ends the lane, not the thread at hand.
    fn run_turn(&self, system: &mut System, cue: Option<Cue>) -> Turn {
        let _duty = OnDuty(DUTY.replace(Duty::Turn(self.address())));
        let Ok((messages, commands)) = catch_unwind(AssertUnwindSafe(|| system.run_turn(cue)))
        else {
            system.note_panic();
            return Turn::Done;
        };
        // What a turn submits wakes nobody, so it is over only once it has seen the queue empty.
        let has_backlog = commands == TURN_LIMIT || messages == TURN_LIMIT;
        self.turns.has_backlog.store(has_backlog, Ordering::Relaxed);
        if messages + commands == 0 {
            return Turn::Idle;
        }
        count(&self.turns.worked, 1);
        count(&self.turns.messages, messages);
        if has_backlog { Turn::Unfinished } else { Turn::Done }
    }

    pub(super) fn address(&self) -> usize {
        std::ptr::from_ref(&self.turns).addr()
    }

    /// Whether this thread will see to it that a command which it submits now is handled.
    pub fn is_on_duty(&self) -> bool {
        matches!(DUTY.get(), Duty::Promised(of) | Duty::Turn(of) if of == self.address())
    }

    /// Whether this thread has neither promised a turn nor begun one, for any runtime.
    pub(super) fn is_off_duty() -> bool {
        matches!(DUTY.get(), Duty::None)
    }

    /// Whether this thread is running the lane's handlers, and so must not wait for them.
    pub fn is_in_turn(&self) -> bool {
        matches!(DUTY.get(), Duty::Turn(of) if of == self.address())
    }

    /// Handles what `submit` submits on this thread, if it can. Invariant 1 is the caller's to keep,
    /// and `submit` must neither wait nor run user code.
    pub fn helping<R>(&self, submit: impl FnOnce() -> R) -> R {
        self.promise_help(false, submit)
    }

    /// Likewise for a call that is made or ended, which may share its turn.
    pub fn helping_with_call<R>(&self, submit: impl FnOnce() -> R) -> R {
        self.promise_help(true, submit)
    }

    fn promise_help<R>(&self, is_call: bool, submit: impl FnOnce() -> R) -> R {
        /// A command is not left behind by a panic either.
        struct Help<'a>(&'a Runtime, bool);
        impl Drop for Help<'_> {
            fn drop(&mut self) {
                DUTY.set(Duty::None);
                if !(self.1 && batch::join(self.0)) {
                    self.0.help();
                }
            }
        }
        if !Self::is_off_duty() {
            return submit();
        }
        DUTY.set(Duty::Promised(self.address()));
        let _help = Help(self, is_call);
        submit()
    }

    /// Takes a turn, or else has the control thread take it.
    pub(super) fn help(&self) {
        if self.turns.naps.must_wake(self.try_to_help()) {
            self.wake_control();
        }
    }

    /// `None` if this thread cannot have a turn now.
    pub(super) fn try_to_help(&self) -> Option<Turn> {
        if self.is_inherited() || !may_this_thread_help() {
            return None;
        }
        let mut system = self.turns.system.try_lock()?;
        // The end of a process is the control thread's to watch for.
        let system = system.as_mut().filter(|system| !system.is_ending())?;
        let own = tasks::own_runtime();
        let mut run = || {
            let _context = self.system.enter();
            self.run_turn(system, None)
        };
        let turn = match &own {
            Some(own) => tasks::take_turn(own, run),
            None => run(),
        };
        // A task may not come back for the answer, so the control thread must not nap for its sake.
        if turn != Turn::Idle && own.is_none() {
            self.turns.note_help();
        }
        if system.is_ending() {
            self.wake_control();
        }
        Some(turn)
    }

    /// Runs a future in turns, where it wakes no thread. It must keep invariant 1, and not compute.
    /// Dropping the task cancels it.
    pub fn spawn_in_turns(
        &self,
        work: impl Future<Output = ()> + Send + 'static,
    ) -> async_task::Task<()> {
        let runtime = self.clone();
        // A helper may be in a task of the user's that has spent its budget.
        let work = tokio::task::coop::unconstrained(work);
        let (runnable, task) =
            async_task::spawn(work, move |runnable| runtime.submit(Command::Run(runnable)));
        runnable.schedule();
        task
    }
}
