//! What the control thread does after work, since an answer is likely and waking a thread is slow.
//!
//! It *spins* for a moment, and yields its core on every round. If another thread takes that, the
//! core is neither idle nor slow to wake, so the spinner sleeps until the next work. So it does if
//! another thread is polling for the answer.
//!
//! If helpers are taking turn after turn, it *naps* instead. They are in user code between turns,
//! and each message that came then would wake this thread, only to find that a helper has it. So it
//! stands in as the mesh's poller, and wakes on a timer to see that they have not stopped. It naps
//! in a flood of messages too, which leaves the core to the thread that they are for.

use std::cell::Cell;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use stayput_transports::link::{Mesh, watch_for_reading};
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;

use super::Turns;
use super::crowd::Crowd;
use crate::proto::message::Message;
use crate::shell::runtime::Runtime;

/// How long the thread stays awake after its last work: about one round trip.
const WINDOW: Duration = Duration::from_micros(120);
/// A yield that takes longer than this has let another thread run.
const LONE_YIELD: Duration = Duration::from_micros(6);
/// Twice this is the longest that a message waits because a helper has begun a long method.
const NAP: Duration = Duration::from_micros(250);
/// After this many naps the thread finds out whether it is still woken without them.
const NAPS_IN_A_ROW: usize = 64;
/// How many turns the helpers must take, in one spin or one nap, to be left to it.
const BUSY_TURNS: u64 = 4;
/// So many messages in that time are a flood, which is better taken in batches.
const BUSY_MESSAGES: u64 = 64;

/// The lane's counts at one time.
struct Counts {
    at: Instant,
    helped: u64,
    messages: u64,
}

impl Counts {
    fn of(turns: &Turns) -> Self {
        Self { at: Instant::now(), helped: turns.helped(), messages: turns.messages() }
    }

    fn has_been_busy(&self, turns: &Turns) -> bool {
        let naps = (self.at.elapsed().div_duration_f32(NAP) as u64).max(1);
        turns.helped().saturating_sub(self.helped) >= BUSY_TURNS * naps
            || turns.messages() - self.messages >= BUSY_MESSAGES * naps
    }
}

/// A timer finer than tokio's, which counts whole milliseconds.
struct Alarm(AsyncFd<OwnedFd>);

impl Alarm {
    fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        Ok(Self(watch_for_reading(timerfd_create(TimerfdClockId::Monotonic, flags)?)?))
    }

    async fn nap(&self) -> io::Result<()> {
        let it_value = Timespec::try_from(NAP).map_err(io::Error::other)?;
        // Setting it also forgets that it has gone off before.
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        timerfd_settime(self.0.get_ref(), TimerfdTimerFlags::empty(), &once)?;
        self.0.readable().await?.clear_ready();
        Ok(())
    }
}

pub struct Spinner {
    runtime: Runtime,
    mesh: Mesh<Message>,
    last_work: Cell<Instant>,
    worked: Notify,
    /// How many frames the link proper had carried when that was last seen to change, and when.
    link_work: Cell<(u64, Instant)>,
    alarm: Option<Alarm>,
}

impl Spinner {
    /// It must be called where tasks can be spawned locally.
    pub fn start(runtime: Runtime, mesh: Mesh<Message>) -> Rc<Self> {
        let spinner = Rc::new(Self {
            runtime,
            mesh,
            last_work: Cell::new(Instant::now()),
            worked: Notify::new(),
            link_work: Cell::new((0, Instant::now())),
            alarm: Alarm::new().ok(),
        });
        if spinner.runtime.turns.polled.get().is_some() {
            tokio::task::spawn_local(spinner.clone().run());
        }
        spinner
    }

    pub fn note_work(&self) {
        self.last_work.set(Instant::now());
        self.note_wake();
    }

    /// The thread has been woken, perhaps for nothing.
    pub fn note_wake(&self) {
        self.worked.notify_one();
    }

    async fn run(self: Rc<Self>) {
        let turns = &self.runtime.turns;
        let (mut counts, mut crowd) = (Counts::of(turns), Crowd::default());
        loop {
            self.worked.notified().await;
            let _poller = self.mesh.start_polling();
            loop {
                if !self.is_link_busy() && counts.has_been_busy(turns) {
                    self.nap().await;
                    counts = Counts::of(turns);
                    break;
                }
                if counts.at.elapsed() > NAP {
                    counts = Counts::of(turns);
                }
                if !self.spin(&mut crowd).await {
                    break;
                }
            }
        }
    }

    /// Whether an answer is likely on the sockets that only this thread polls.
    fn is_link_busy(&self) -> bool {
        let frames = self.mesh.link_frames();
        if frames != self.link_work.get().0 {
            self.link_work.set((frames, Instant::now()));
            self.last_work.set(Instant::now());
        }
        self.link_work.get().1.elapsed() <= WINDOW
    }

    /// False when it is time to sleep.
    async fn spin(&self, crowd: &mut Crowd) -> bool {
        if self.mesh.has_mail() {
            self.runtime.wake_control();
        }
        // This lets every other task run, and polls the sockets.
        let last_work = self.last_work.get();
        tokio::task::yield_now().await;
        if self.last_work.get() != last_work {
            return true;
        }
        let now = Instant::now();
        now - last_work <= WINDOW
            && (self.mesh.pollers() == 1 || self.is_link_busy())
            && crowd.yield_core(now).is_some_and(|later| later - now <= LONE_YIELD)
    }

    async fn nap(&self) {
        let Some(alarm) = &self.alarm else { return };
        let turns = &self.runtime.turns;
        let naps = async {
            let mut is_left_alone = false;
            for _ in 0..NAPS_IN_A_ROW {
                if is_left_alone {
                    self.runtime.wake_control();
                }
                let (counts, worked) = (Counts::of(turns), turns.worked());
                if alarm.nap().await.is_err() || !counts.has_been_busy(turns) {
                    return;
                }
                is_left_alone = turns.worked() == worked;
            }
        };
        let link_work = async {
            while !self.is_link_busy() {
                self.worked.notified().await;
            }
        };
        let roused = turns.rouse.notified();
        turns.naps.begin();
        tokio::select! {
            () = naps => {}
            () = link_work => {}
            () = roused => {}
        }
        turns.naps.end(|| self.runtime.wake_control());
    }
}
