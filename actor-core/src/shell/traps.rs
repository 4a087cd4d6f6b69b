//! The faults that wait in one process.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use stayput_transports::TransportError;

use crate::proto::faults::{Effect, Point};

#[derive(Default)]
pub struct Traps {
    is_armed: AtomicBool,
    set: Mutex<Vec<(Point, Effect)>>,
}

impl Traps {
    pub fn set(&self, point: Point, effect: Effect) {
        let mut set = self.set.lock();
        set.push((point, effect));
        self.is_armed.store(true, Ordering::Relaxed);
    }

    pub fn is_armed(&self) -> bool {
        self.is_armed.load(Ordering::Relaxed)
    }

    /// At a step that cannot fail.
    #[inline]
    pub fn pass(&self, point: Point) {
        let _ = self.check(point);
    }

    #[inline]
    pub fn check(&self, point: Point) -> Result<(), TransportError> {
        if self.is_armed() { self.spring(point) } else { Ok(()) }
    }

    #[cold]
    fn spring(&self, point: Point) -> Result<(), TransportError> {
        let mut set = self.set.lock();
        let Some(at) = set.iter().position(|trap| trap.0 == point) else { return Ok(()) };
        let (_, effect) = set.remove(at);
        self.is_armed.store(!set.is_empty(), Ordering::Relaxed);
        drop(set);
        match effect {
            Effect::Crash => {
                use rustix::process::{Signal, getpid, kill_process};
                Ok(kill_process(getpid(), Signal::KILL).map_err(|cause| cause.to_string())?)
            }
            Effect::Stall(duration) => {
                std::thread::sleep(duration);
                Ok(())
            }
            Effect::Error => Err(format!("a fault was injected at {point:?}").into()),
        }
    }

    pub fn count(&self) -> usize {
        self.set.lock().len()
    }
}
