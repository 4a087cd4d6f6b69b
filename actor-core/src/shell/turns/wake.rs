//! When a thread must be woken: all the decisions, apart from the threads.
//!
//! Invariants:
//! 1. A command that is queued is handled: by the thread that has promised a turn, by the control
//!    thread when it next looks or ends a nap, or because that has been woken for it.
//! 2. A task that is woken while its thread lingers is polled again, whether or not that has gone to
//!    sleep.

use std::sync::atomic::Ordering::{AcqRel, Acquire, SeqCst};

use stayput_transports::link::positions::Word;

/// What a turn has come to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    Idle,
    Done,
    Unfinished,
}

/// What the control thread knows of the commands. It is kept under their lock.
#[derive(Default)]
pub struct Attention {
    /// Whether it has been woken for them.
    is_announced: bool,
    /// Whether it will look soon in any case.
    is_promised: bool,
}

impl Attention {
    /// A command is queued. True if the control thread must be woken.
    #[inline]
    pub fn handle_command(&mut self, can_wait: bool, is_on_duty: bool) -> bool {
        let must_wake = !(self.is_announced || is_on_duty || (self.is_promised && can_wait));
        self.is_announced |= must_wake;
        must_wake
    }

    /// A turn has taken them all.
    pub fn handle_taken(&mut self) {
        self.is_announced = false;
    }

    /// The control thread is about to sleep. True if it must take another turn first.
    pub fn handle_sleep(&mut self, will_look: bool, has_commands: bool) -> bool {
        self.is_promised = will_look;
        !will_look && has_commands
    }
}

/// Whether the control thread is sure to look within two naps.
#[derive(Default)]
pub struct Naps<W>(W);

impl<W: Word> Naps<W> {
    pub fn begin(&self) {
        self.0.store(1, SeqCst);
    }

    /// Helpers may have left work over until now, so a turn must follow.
    pub fn end(&self, wake_control: impl FnOnce()) {
        self.0.store(0, SeqCst);
        wake_control();
    }

    /// While they are, a helper may put its turn off.
    #[inline]
    pub fn are_on(&self) -> bool {
        self.0.load(SeqCst) != 0
    }

    /// Whether a helper must wake the control thread: after this turn, or with none if it had none.
    pub fn must_wake(&self, turn: Option<Turn>) -> bool {
        match turn {
            Some(Turn::Idle | Turn::Done) => false,
            Some(Turn::Unfinished) => !self.are_on(),
            None => true,
        }
    }
}

const POLLED: u64 = 0;
const WOKEN: u64 = 1;
const PARKED: u64 = 2;

/// The state of a task whose thread lingers. Its executor is woken only once it has gone back to that.
#[derive(Default)]
pub struct Alert<W>(W);

impl<W: Word> Alert<W> {
    pub fn handle_poll(&self) {
        self.0.swap(POLLED, AcqRel);
    }

    /// True if the executor must be woken.
    pub fn handle_wake(&self) -> bool {
        self.0.swap(WOKEN, AcqRel) == PARKED
    }

    pub fn is_woken(&self) -> bool {
        self.0.load(Acquire) == WOKEN
    }

    /// The thread goes back to its executor. True if that must be woken at once.
    pub fn handle_park(&self) -> bool {
        self.0.swap(PARKED, AcqRel) == WOKEN
    }
}
