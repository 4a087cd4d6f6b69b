//! One process's part in one group: saying and hearing words, and the group's end.
//!
//! Invariants:
//! 1. A group ends once. The member that finds the fault tells all others, and its cause is the
//!    error of every pending and later operation.
//! 2. Every wait ends: with its word, with the group's end, or at its deadline.

use std::fmt::Display;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use rustc_hash::{FxHashMap, FxHashSet};
use stayput_gpu_objects::Tensor;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::error::Result;
use super::form::Backend;
use super::inbox::{Blocked, Chase, Heard, Inbox};
use super::library::Library;
use super::note::{Attachment, Body, Key, Note, Word};
use super::{Engine, GroupError, Roster};

/// How long an operation waits before it looks for a circle, or for a member that has stopped or is
/// silent.
const PATIENCE: Duration = Duration::from_secs(1);
const PROBED: usize = 8;

pub(crate) struct Membership {
    pub(super) engine: Arc<Engine>,
    pub roster: Arc<Roster>,
    pub rank: usize,
    /// Set once every member has joined.
    pub(super) backend: OnceLock<Backend>,
    pub library: OnceLock<Library>,
    pub(super) ended: CancellationToken,
    cause: OnceLock<GroupError>,
    inbox: Mutex<Inbox>,
    /// The members that have stopped in good order. What they did before still counts.
    stopped: Mutex<FxHashMap<usize, Stopped>>,
    /// Its operations that are pending.
    pub(super) tasks: TaskTracker,
}

struct Stopped {
    error: GroupError,
    /// Whether its process has ended too.
    is_gone: bool,
}

/// The terms of one operation's waits.
pub(crate) struct Wait<'a> {
    pub label: &'a (dyn Display + Sync),
    pub start: Instant,
    pub timeout: Duration,
    /// For an operation before whose end its caller issues no other: the key that it has said, and
    /// whether it is being awaited.
    pub in_order: Option<(Key, &'a Arc<AtomicBool>)>,
}

impl<'a> Wait<'a> {
    pub fn new(label: &'a (dyn Display + Sync), timeout: Duration) -> Self {
        Self { label, start: Instant::now(), timeout, in_order: None }
    }

    /// Sleeps until the next look at what is wrong. True if the time is up.
    async fn tick(&self) -> bool {
        let left = self.timeout.saturating_sub(self.start.elapsed());
        sleep_until(Instant::now() + left.min(PATIENCE)).await;
        left <= PATIENCE
    }
}

impl Membership {
    pub(super) fn new(engine: Arc<Engine>, roster: Arc<Roster>, rank: usize) -> Self {
        Self {
            engine,
            inbox: Mutex::new(Inbox::new(rank, roster.members.len())),
            roster,
            rank,
            backend: OnceLock::new(),
            library: OnceLock::new(),
            ended: CancellationToken::new(),
            cause: OnceLock::new(),
            stopped: Mutex::default(),
            tasks: TaskTracker::new(),
        }
    }

    pub fn size(&self) -> usize {
        self.roster.members.len()
    }

    pub fn others(&self) -> Vec<usize> {
        (0..self.size()).filter(|&rank| rank != self.rank).collect()
    }

    pub(super) fn inbox(&self) -> MutexGuard<'_, Inbox> {
        self.inbox.lock()
    }

    /// This member's own failure.
    pub fn failed(&self, cause: impl Display) -> GroupError {
        GroupError::Failed { rank: self.rank, cause: cause.to_string() }
    }

    pub(super) fn post(&self, to: usize, body: Body, tensor: Option<Tensor>) -> Result<()> {
        let note = Note { group: self.roster.id, from: self.rank, body };
        let sent = self.engine.post.send(&self.roster.members[to], note, tensor);
        sent.map_err(|cause| self.failed(cause))
    }

    /// Sends a note with no tensor, which cannot fail.
    pub(super) fn notify(&self, ranks: &[usize], body: Body) {
        ranks.iter().for_each(|&rank| drop(self.post(rank, body.clone(), None)));
    }

    pub fn say(&self, ranks: &[usize], key: Key, word: Word) {
        self.notify(ranks, Body::Word(key, word));
    }

    /// Says that a word will be waited for.
    pub fn expect(&self, from: usize, key: Key) {
        self.inbox().expect(from, key, Waker::noop());
    }

    /// Waits for a word from each of `ranks`. The caller watches for the group's end.
    pub async fn hear(&self, ranks: &[usize], key: Key, wait: &Wait<'_>) -> Result<Vec<Heard>> {
        let mut next = 0;
        let mut heard = pin!(poll_fn(|cx| {
            let mut inbox = self.inbox();
            while let Some(&rank) = ranks.get(next) {
                if !inbox.has(rank, key) {
                    inbox.expect(rank, key, cx.waker());
                    return Poll::Pending;
                }
                next += 1;
            }
            Poll::Ready(inbox.take(ranks, key))
        }));
        let mut in_order = wait.in_order;
        loop {
            let is_late = tokio::select! {
                biased;
                heard = &mut heard => return Ok(heard),
                is_late = wait.tick() => is_late,
            };
            let missing = self.inbox().missing(ranks, key);
            self.check_present(&missing, |_| true)?;
            if is_late {
                return Err(self.timed_out(wait, missing));
            }
            self.probe(&missing);
            if let Some((said, flag)) = in_order.take_if(|(_, flag)| flag.load(Ordering::Relaxed)) {
                let blocked = Blocked {
                    label: wait.label.to_string(),
                    said,
                    ranks: ranks.to_vec(),
                    is_awaited: flag.clone(),
                    origins: FxHashSet::default(),
                };
                let chases = self.inbox().handle_blocked(key, blocked);
                self.chase(chases);
            }
        }
    }

    /// Waits for work that all of `ranks` have begun, until the deadline or one of them has gone.
    pub async fn attend<T>(
        &self,
        ranks: &[usize],
        wait: &Wait<'_>,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let mut work = pin!(work);
        loop {
            let is_late = tokio::select! {
                biased;
                result = &mut work => return result,
                is_late = wait.tick() => is_late,
            };
            // A rank that has only left has done its part.
            self.check_present(ranks, |stopped| stopped.is_gone)?;
            if is_late {
                return Err(self.timed_out(wait, Vec::new()));
            }
            self.probe(ranks);
        }
    }

    /// Asks whether the next few of `ranks` can be reached. The others do as much for the rest.
    fn probe(&self, ranks: &[usize]) {
        let (before, after) = ranks.split_at(ranks.partition_point(|&rank| rank <= self.rank));
        for &rank in after.iter().chain(before).filter(|&&rank| rank != self.rank).take(PROBED) {
            self.engine.post.probe(&self.roster.members[rank], self.roster.id);
        }
    }

    fn timed_out(&self, wait: &Wait<'_>, missing: Vec<usize>) -> GroupError {
        let (operation, timeout) = (wait.label.to_string(), wait.timeout);
        GroupError::Timeout { rank: self.rank, operation, missing, timeout }
    }

    /// Fails if one of `ranks` has stopped in a way that `counts`.
    fn check_present(&self, ranks: &[usize], counts: fn(&Stopped) -> bool) -> Result<()> {
        let stopped = self.stopped.lock();
        let gone = ranks.iter().filter_map(|rank| stopped.get(rank)).find(|each| counts(each));
        gone.map_or(Ok(()), |gone| Err(gone.error.clone()))
    }

    fn chase(&self, chases: Vec<Chase>) {
        for chase in chases {
            match chase {
                Chase::Tell(rank, key, chain) => self.notify(&[rank], Body::Stuck(key, chain)),
                Chase::Circle(waits) => drop(self.fail(GroupError::Order { waits })),
            }
        }
    }

    pub(super) fn handle_note(&self, note: Note, attachment: Option<Box<dyn Attachment>>) {
        match note.body {
            Body::Invite(_) => {}
            Body::Word(key, _) if is_of_transfers(key) && self.transfers_have_ended() => {}
            Body::Word(key, word) => {
                self.inbox().handle_word(note.from, key, Heard { word, attachment })
            }
            Body::Stuck(key, chain) => {
                let chases = self.inbox().handle_stuck(note.from, key, &chain);
                self.chase(chases);
            }
            Body::Left => {
                let error = self.died(note.from, "it has stopped");
                self.stopped.lock().entry(note.from).or_insert(Stopped { error, is_gone: false });
            }
            Body::Ended(cause) => drop(self.end(cause)),
            Body::TransfersEnded(cause) => self.end_transfers(cause),
        }
    }

    fn died(&self, rank: usize, cause: &str) -> GroupError {
        GroupError::Died {
            rank,
            actor: self.roster.members[rank].name.clone(),
            cause: cause.to_owned(),
        }
    }

    pub(super) fn handle_death(self: &Arc<Self>, rank: usize, cause: &str, in_good_order: bool) {
        let error = self.died(rank, cause);
        if !in_good_order || self.backend.get().is_none() {
            self.end(error);
            return;
        }
        self.end_transfers(error.to_string());
        let mut stopped = self.stopped.lock();
        stopped.insert(rank, Stopped { error: error.clone(), is_gone: true });
        if stopped.values().filter(|each| each.is_gone).count() + 1 == self.size() {
            self.once_idle(|group| drop(group.end(error)));
        }
    }

    /// Tells the others that this rank issues nothing more.
    pub(super) fn leave(self: &Arc<Self>) {
        self.once_idle(|group| group.notify(&group.others(), Body::Left));
    }

    fn once_idle(self: &Arc<Self>, then: impl FnOnce(&Self) + Send + 'static) {
        let group = self.clone();
        self.tasks.close();
        self.engine.control.spawn(async move {
            group.tasks.wait().await;
            then(&group);
        });
    }

    fn transfers_have_ended(&self) -> bool {
        self.library.get().is_some_and(|library| library.transfers.cause().is_some())
    }

    fn end_transfers(&self, cause: String) {
        if let Some(library) = self.library.get() {
            library.transfers.abort(cause);
            self.inbox().discard(is_of_transfers);
        }
    }

    /// Aborts the communicator for objects, at every member.
    pub fn fail_transfers(&self, cause: String) {
        if !self.transfers_have_ended() {
            self.notify(&self.others(), Body::TransfersEnded(cause.clone()));
            self.end_transfers(cause);
        }
    }

    /// Ends the group here. It returns the first cause.
    pub(super) fn end(&self, cause: GroupError) -> GroupError {
        if self.cause.set(cause.clone()).is_ok() {
            self.engine.bury(self.roster.id, cause.clone());
            self.ended.cancel();
            self.inbox().discard(|_| true);
            self.library.get().into_iter().for_each(|library| library.abort(&cause));
        }
        self.cause.get().expect("it is set").clone()
    }

    /// Ends the group everywhere (invariant 1). It returns the first cause.
    pub(super) fn fail(&self, cause: GroupError) -> GroupError {
        if self.cause.get().is_none() {
            self.notify(&self.others(), Body::Ended(cause.clone()));
        }
        self.end(cause)
    }

    /// Runs an operation until the group ends. Its failure ends the group.
    pub(super) async fn guard<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.ended.cancelled() => Err(self.end(GroupError::Destroyed)),
            result = work => result.map_err(|cause| self.fail(cause)),
        }
    }

    /// Runs work that may take long, or call a driver, off the control thread.
    pub(super) async fn blocking<T: Send + 'static, E: Display + Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, E> + Send + 'static,
    ) -> Result<T> {
        let ended = self.engine.control.spawn_blocking(work).await;
        ended.map_err(|panic| self.failed(panic))?.map_err(|cause| self.failed(cause))
    }
}

fn is_of_transfers(key: Key) -> bool {
    matches!(key, Key::Offer(_) | Key::Transfer(..))
}
