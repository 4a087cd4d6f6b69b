//! Every interleaving of the ring's signals and of the system lane's wake-ups, by loom.
//!
//! A thread that is never woken shows as a deadlock, and a byte that is read too early as a race.

use std::sync::atomic::Ordering::{self, SeqCst};

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU64, fence};
use loom::sync::{Arc, Condvar, Mutex};
use loom::thread::spawn;
use stayput_actor_core::shell::turns::wake::{Alert, Attention, Naps, Turn};
use stayput_transports::link::positions::{Positions, Word};

/// Loom gives a total order only to fences.
#[derive(Default)]
struct Checked(AtomicU64);

fn ordered<T>(order: Ordering, access: impl FnOnce() -> T) -> T {
    let result = access();
    (order == SeqCst).then(|| fence(SeqCst));
    result
}

impl Word for Checked {
    fn load(&self, order: Ordering) -> u64 {
        self.0.load(order)
    }

    fn store(&self, value: u64, order: Ordering) {
        ordered(order, || self.0.swap(value, order));
    }

    fn swap(&self, value: u64, order: Ordering) -> u64 {
        ordered(order, || self.0.swap(value, order))
    }
}

/// A wake-up that is kept until it is waited for, and never comes unasked.
#[derive(Default)]
struct Bell(Mutex<bool>, Condvar);

impl Bell {
    fn ring(&self) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
    }

    fn wait(&self) {
        let mut has_rung = self.0.lock().unwrap();
        while !std::mem::take(&mut *has_rung) {
            has_rung = self.1.wait(has_rung).unwrap();
        }
    }
}

fn check(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(model);
}

#[derive(Default)]
struct Ring {
    positions: Positions<Checked, 2>,
    bytes: [UnsafeCell<u8>; 2],
    reader: Bell,
    writer: Bell,
}

#[test]
#[allow(unsafe_code, reason = "loom checks each access")]
fn a_ring_loses_no_signal_and_shows_no_byte_too_early() {
    const SENT: u64 = 3;
    check(|| {
        let ring = Arc::new(Ring::default());
        let Ring { positions, bytes, reader, writer } = &*ring;
        let theirs = ring.clone();
        let writing = spawn(move || {
            let (Ring { positions, bytes, reader, writer }, mut taken, mut written) =
                (&*theirs, 0, 0);
            while written < SENT {
                let room = positions.room(written, &mut taken, (SENT - written) as usize).unwrap();
                for _ in 0..room {
                    // SAFETY: loom fails the test unless this access is alone.
                    bytes[written as usize % 2].with_mut(|byte| unsafe { *byte = written as u8 });
                    written += 1;
                }
                positions.note_written(written);
                positions.must_signal_write().then(|| reader.ring());
                (written < SENT).then(|| writer.wait());
            }
        });
        let mut read = 0;
        while read < SENT {
            (!positions.arm(read)).then(|| reader.wait());
            positions.disarm();
            for _ in 0..positions.ready(read).unwrap() {
                // SAFETY: as above.
                assert_eq!(bytes[read as usize % 2].with(|byte| unsafe { *byte }), read as u8);
                read += 1;
            }
            positions.note_read(read);
            positions.must_signal_read().then(|| writer.ring());
        }
        writing.join().unwrap();
    });
}

/// A lane whose turns handle one command each.
#[derive(Default)]
struct Lane {
    queue: Mutex<(usize, Attention)>,
    /// How many commands a turn has taken and left, and how many have been handled.
    system: Mutex<(usize, usize)>,
    naps: Naps<Checked>,
    control: Bell,
}

impl Lane {
    fn submit(&self, can_wait: bool, is_on_duty: bool) {
        let mut queue = self.queue.lock().unwrap();
        queue.0 += 1;
        let must_wake = queue.1.handle_command(can_wait, is_on_duty);
        drop(queue);
        must_wake.then(|| self.control.ring());
    }

    fn turn(&self, (taken, handled): &mut (usize, usize), total: usize) -> Turn {
        if *taken == 0 {
            let mut queue = self.queue.lock().unwrap();
            *taken = std::mem::take(&mut queue.0);
            queue.1.handle_taken();
        }
        let Some(left) = taken.checked_sub(1) else { return Turn::Idle };
        (*taken, *handled) = (left, *handled + 1);
        // So that the control thread's test can end.
        (*handled == total).then(|| self.control.ring());
        Turn::Unfinished
    }

    fn help(&self, total: usize) {
        let turn = self.system.try_lock().ok().map(|mut system| self.turn(&mut system, total));
        self.naps.must_wake(turn).then(|| self.control.ring());
    }

    /// It first sleeps on a timer, and then until it is woken.
    fn control(&self, total: usize) {
        let mut will_look = true;
        loop {
            let mut system = self.system.lock().unwrap();
            let turn = self.turn(&mut system, total);
            if system.1 == total {
                return;
            }
            drop(system);
            let mut queue = self.queue.lock().unwrap();
            let has_commands = queue.0 > 0;
            let must_go_on = queue.1.handle_sleep(will_look, has_commands);
            drop(queue);
            if !std::mem::take(&mut will_look) && !must_go_on && turn != Turn::Unfinished {
                self.control.wait();
            }
        }
    }
}

fn every_command_is_handled(total: usize, others: &'static [fn(&Lane)]) {
    check(move || {
        let lane = Arc::new(Lane::default());
        let start = |other: &'static fn(&Lane)| {
            let lane = lane.clone();
            spawn(move || other(&lane))
        };
        let threads: Vec<_> = others.iter().map(start).collect();
        lane.control(total);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_command_is_handled_whether_or_not_it_can_wait() {
    every_command_is_handled(
        2,
        &[|lane| lane.submit(true, false), |lane| lane.submit(false, false)],
    );
}

#[test]
fn what_a_helper_leaves_over_or_cannot_take_is_handled() {
    let helper = |lane: &Lane| {
        lane.submit(false, true);
        lane.submit(false, true);
        lane.help(3);
    };
    every_command_is_handled(
        3,
        Vec::leak(vec![helper as fn(&Lane), |lane| lane.submit(true, false)]),
    );
}

#[test]
fn a_turn_that_is_put_off_during_naps_is_taken_after_them() {
    let batching = |lane: &Lane| {
        lane.submit(false, true);
        lane.submit(false, true);
        (!lane.naps.are_on()).then(|| lane.help(2));
    };
    let napping = |lane: &Lane| {
        lane.naps.begin();
        lane.naps.end(|| lane.control.ring());
    };
    every_command_is_handled(2, Vec::leak(vec![batching as fn(&Lane), napping]));
}

#[test]
fn a_task_that_is_woken_while_its_thread_lingers_or_sleeps_is_polled() {
    check(|| {
        let shared = Arc::new((Alert::<Checked>::default(), AtomicU64::new(0), Bell::default()));
        let wakers = [(); 2].map(|()| {
            let shared = shared.clone();
            spawn(move || {
                let (alert, events, executor) = &*shared;
                events.fetch_add(1, Ordering::Relaxed);
                alert.handle_wake().then(|| executor.ring());
            })
        });
        let (alert, events, executor) = &*shared;
        loop {
            alert.handle_poll();
            if events.load(Ordering::Relaxed) == 2 {
                break;
            }
            (!alert.is_woken() && !alert.handle_park()).then(|| executor.wait());
        }
        wakers.into_iter().for_each(|waker| waker.join().unwrap());
    });
}
