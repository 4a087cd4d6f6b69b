//! Which of an actor's calls may fetch their arguments, and which may start. It does no I/O.
//!
//! Invariants:
//! 1. On an ordered lane each caller's calls start in the order sent. No caller delays another.
//! 2. A lane runs at most its limit of calls.
//! 3. An exclusive call runs alone. Once it is next in line, only calls that could start before it
//!    could still do.
//! 4. Arguments fetched for calls that have not started fit the budget, except for two calls on each
//!    lane, both first in their caller's line. So the budget never stops a lane.
//! 5. A call that a running call awaits, and that cannot start until that wait ends, is refused.
//! 6. A batch counts as its first call. Another joins it only when it could otherwise start next in
//!    its caller's line, and only until the batch is full or has been gathered.

mod deadlock;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};
use stayput_gpu_objects::{ObjectId, ProcessId};

use crate::proto::spec::{self, LaneSpec};

/// What the shell must do.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Action<C> {
    /// Find out how large the call's arguments are, once they are finished.
    Size(ObjectId),
    /// Fetch them.
    Fetch(ObjectId),
    /// Run the call on this lane.
    Start(usize, C),
    /// Run the call in the batch that `first` has started.
    Join { first: ObjectId, job: C, is_last: bool },
    /// Fail the call: it can never start.
    Refuse(C),
}

/// Why a call has not ended.
pub(super) enum Standing<'a, C> {
    Running,
    Arguments(&'a C),
    Budget,
    /// This call must start first.
    Behind(ObjectId),
    /// These calls run.
    Queued(Vec<ObjectId>),
    Ended,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Sizing,
    /// Waiting for room in the budget.
    Sized {
        len_bytes: u64,
    },
    Fetching,
    Ready,
}

/// What matters here of a call's method.
#[derive(Clone, Copy)]
pub(super) struct Method {
    pub number: u32,
    pub lane: usize,
    pub exclusive: bool,
    /// How many of its calls make a batch.
    pub batch_limit: usize,
}

impl From<spec::Method> for Method {
    fn from(spec::Method { number, lane, spec }: spec::Method) -> Self {
        let batch_limit = spec.batch.map_or(1, |(limit, _)| limit);
        Self { number, lane, exclusive: spec.exclusive, batch_limit }
    }
}

/// A batch that more calls may join.
struct OpenBatch {
    first: ObjectId,
    method: Method,
    room: usize,
}

struct Waiting<C> {
    payload: C,
    method: Method,
    stage: Stage,
    /// Whether no earlier call has to start first.
    is_first: bool,
    /// Its share of the budget.
    charged_bytes: u64,
    startable_since: Option<u64>,
    /// The calls to this actor whose results it takes.
    needs: Vec<ObjectId>,
}

struct Lane {
    limit: usize,
    ordered: bool,
    running: usize,
    /// Each caller's waiting calls, if the lane is ordered.
    lines: FxHashMap<ProcessId, VecDeque<ObjectId>>,
    /// Calls that are first and ready, with the time at which they became so, and whether each is
    /// exclusive.
    startable: VecDeque<(u64, ObjectId, bool)>,
    /// Calls that are first and sized. Some may have moved on since.
    short_of_budget: VecDeque<ObjectId>,
    /// A call that skipped sizing, which saves a round trip when the lane is keeping up.
    unsized_call: Option<ObjectId>,
    /// A call that is over the budget.
    overdrawn_call: Option<ObjectId>,
}

/// The calls of one actor, each with a payload `C`. Lane 0 is the default lane.
pub(super) struct Mailbox<C> {
    lanes: Vec<Lane>,
    waiting: FxHashMap<ObjectId, Waiting<C>>,
    running: FxHashMap<ObjectId, Method>,
    batches: Vec<OpenBatch>,
    /// The running calls that have joined a batch.
    joined: FxHashSet<ObjectId>,
    exclusive_runs: bool,
    /// Sized calls, oldest first. Some may have moved on since.
    sized: VecDeque<ObjectId>,
    budget_left_bytes: u64,
    waits: deadlock::Waits,
    clock: u64,
    closed: bool,
    actions: VecDeque<Action<C>>,
}

impl<C> Mailbox<C> {
    pub fn new<'a>(lanes: impl IntoIterator<Item = &'a LaneSpec>, budget_bytes: u64) -> Self {
        let lane = |spec: &LaneSpec| Lane {
            limit: spec.limit,
            ordered: spec.ordered,
            running: 0,
            lines: FxHashMap::default(),
            startable: VecDeque::new(),
            short_of_budget: VecDeque::new(),
            unsized_call: None,
            overdrawn_call: None,
        };
        Self {
            lanes: lanes.into_iter().map(lane).collect(),
            waiting: FxHashMap::default(),
            running: FxHashMap::default(),
            batches: Vec::new(),
            joined: FxHashSet::default(),
            exclusive_runs: false,
            sized: VecDeque::new(),
            budget_left_bytes: budget_bytes,
            waits: deadlock::Waits::default(),
            clock: 0,
            closed: false,
            actions: VecDeque::new(),
        }
    }

    /// The next thing to do.
    pub fn poll_action(&mut self) -> Option<Action<C>> {
        if self.closed {
            return None;
        }
        self.actions
            .pop_front()
            .or_else(|| self.next_join())
            .or_else(|| self.next_start())
            .or_else(|| self.next_fetch().map(Action::Fetch))
            .or_else(|| {
                self.refuse_deadlocked();
                self.actions.pop_front()
            })
    }

    pub fn running(&self) -> Vec<ObjectId> {
        self.running.keys().chain(&self.joined).copied().collect()
    }

    /// A waiting call's payload.
    pub fn payload(&self, call: ObjectId) -> Option<&C> {
        self.waiting.get(&call).map(|waiting| &waiting.payload)
    }

    /// A call has arrived. Its id names its caller. One that `overtakes` is in no order.
    pub fn handle_call(
        &mut self,
        call: ObjectId,
        method: Method,
        has_objects: bool,
        overtakes: bool,
        payload: C,
    ) {
        let lane = &mut self.lanes[method.lane];
        let is_first = !lane.ordered || overtakes || {
            let line = lane.lines.entry(call.origin()).or_default();
            line.push_back(call);
            line.len() == 1
        };
        let stage = if !has_objects {
            Stage::Ready
        } else if is_first && lane.unsized_call.is_none() {
            lane.unsized_call = Some(call);
            self.actions.push_back(Action::Fetch(call));
            Stage::Fetching
        } else {
            self.actions.push_back(Action::Size(call));
            Stage::Sizing
        };
        self.waiting.insert(
            call,
            Waiting {
                payload,
                method,
                stage,
                is_first,
                charged_bytes: 0,
                startable_since: None,
                needs: Vec::new(),
            },
        );
        self.waits.note_arrival(call);
        if is_first {
            self.advance(call, |_| {});
        }
    }

    pub fn handle_sized(&mut self, call: ObjectId, len_bytes: u64) {
        self.sized.push_back(call);
        self.advance(call, |waiting| waiting.stage = Stage::Sized { len_bytes });
    }

    pub fn handle_fetched(&mut self, call: ObjectId) {
        self.advance(call, |waiting| waiting.stage = Stage::Ready);
    }

    /// A waiting call will not run. It leaves its line at once, and comes back unless it had left.
    pub fn handle_failure(&mut self, call: ObjectId) -> Option<C> {
        let waiting = self.remove(call)?;
        if waiting.startable_since.is_some() {
            self.lanes[waiting.method.lane].startable.retain(|&(_, other, _)| other != call);
        }
        Some(waiting.payload)
    }

    /// The batch that a call has started takes no more.
    pub fn handle_gathered(&mut self, first: ObjectId) {
        self.batches.retain(|batch| batch.first != first);
    }

    pub fn handle_end(&mut self, call: ObjectId) {
        if !self.joined.is_empty() && self.joined.remove(&call) {
            return;
        }
        let method = self.running.remove(&call).expect("only a running call ends");
        self.lanes[method.lane].running -= 1;
        self.exclusive_runs = false;
    }

    /// The actor's state is not to be trusted: nothing more starts.
    pub fn handle_crash(&mut self) {
        self.closed = true;
    }

    /// Likewise, and the calls that have not started come back.
    pub fn handle_death(&mut self) -> Vec<C> {
        self.closed = true;
        let refused = self.actions.drain(..).filter_map(|action| match action {
            Action::Refuse(payload) => Some(payload),
            _ => None,
        });
        refused.chain(self.waiting.drain().map(|(_, waiting)| waiting.payload)).collect()
    }

    pub fn standing(&self, call: ObjectId) -> Standing<'_, C> {
        let Some(waiting) = self.waiting.get(&call) else {
            return if self.running.contains_key(&call) || self.joined.contains(&call) {
                Standing::Running
            } else {
                Standing::Ended
            };
        };
        match waiting.stage {
            _ if !waiting.is_first => {
                Standing::Behind(self.lanes[waiting.method.lane].lines[&call.origin()][0])
            }
            Stage::Sizing | Stage::Fetching => Standing::Arguments(&waiting.payload),
            Stage::Sized { .. } => Standing::Budget,
            Stage::Ready => Standing::Queued(self.running.keys().copied().collect()),
        }
    }

    /// Changes a waiting call, and queues it for whatever it can now do.
    fn advance(&mut self, call: ObjectId, change: impl FnOnce(&mut Waiting<C>)) {
        let Some(waiting) = self.waiting.get_mut(&call) else { return };
        change(waiting);
        let lane = &mut self.lanes[waiting.method.lane];
        match waiting.stage {
            Stage::Ready if waiting.is_first => {
                self.clock += 1;
                waiting.startable_since = Some(self.clock);
                lane.startable.push_back((self.clock, call, waiting.method.exclusive));
            }
            Stage::Sized { .. } if waiting.is_first => lane.short_of_budget.push_back(call),
            _ => {}
        }
    }

    fn remove(&mut self, call: ObjectId) -> Option<Waiting<C>> {
        let waiting = self.waiting.remove(&call)?;
        self.budget_left_bytes += waiting.charged_bytes;
        let lane = &mut self.lanes[waiting.method.lane];
        lane.unsized_call.take_if(|other| *other == call);
        lane.overdrawn_call.take_if(|other| *other == call);
        if let Some(line) = lane.lines.get_mut(&call.origin())
            && let Ok(position) =
                if line.front() == Some(&call) { Ok(0) } else { line.binary_search(&call) }
        {
            line.remove(position);
            match line.front() {
                Some(&next) if waiting.is_first => self.advance(next, |next| next.is_first = true),
                Some(_) => {}
                None => drop(lane.lines.remove(&call.origin())),
            }
        }
        Some(waiting)
    }

    /// When the exclusive call that is next in line became so, if there is one.
    fn exclusive_since(&self) -> Option<u64> {
        let &(since, _, exclusive) = self.lanes[0].startable.front()?;
        exclusive.then_some(since)
    }

    /// Invariant 6.
    fn next_join(&mut self) -> Option<Action<C>> {
        let (index, place) = self.batches.iter().enumerate().find_map(|(index, batch)| {
            let Method { number, lane, exclusive, .. } = batch.method;
            let until = self.exclusive_since().filter(|_| !exclusive).unwrap_or(u64::MAX);
            let mut due = self.lanes[lane].startable.iter().take_while(|it| it.0 < until);
            Some((index, due.position(|it| self.waiting[&it.1].method.number == number)?))
        })?;
        let OpenBatch { first, method, room } = &mut self.batches[index];
        *room -= 1;
        let (first, is_last) = (*first, *room == 0);
        let (_, call, _) = self.lanes[method.lane].startable.remove(place)?;
        if is_last {
            self.handle_gathered(first);
        }
        self.joined.insert(call);
        Some(Action::Join { first, job: self.remove(call)?.payload, is_last })
    }

    fn next_start(&mut self) -> Option<Action<C>> {
        if self.exclusive_runs {
            return None;
        }
        let exclusive_since = self.exclusive_since();
        let may_start = |&index: &usize| {
            let lane = &self.lanes[index];
            lane.startable.front().is_some_and(|&(since, ..)| match exclusive_since {
                Some(_) if index == 0 => self.running.is_empty(),
                Some(exclusive) if since > exclusive => false,
                _ => lane.running < lane.limit,
            })
        };
        // User lanes come first, so that a run of exclusive calls cannot starve them.
        let index = (0..self.lanes.len()).rfind(may_start)?;
        let (_, call, _) = self.lanes[index].startable.pop_front()?;
        let Waiting { payload, method, .. } = self.remove(call).expect("a startable call waits");
        self.lanes[index].running += 1;
        self.exclusive_runs = method.exclusive;
        self.running.insert(call, method);
        if let room @ 1.. = method.batch_limit - 1 {
            self.batches.push(OpenBatch { first: call, method, room });
        }
        Some(Action::Start(index, payload))
    }

    /// Invariant 4.
    fn next_fetch(&mut self) -> Option<ObjectId> {
        if self.sized.is_empty() {
            return None;
        }
        if let Some((call, len_bytes)) = first_sized(&mut self.sized, &self.waiting)
            && len_bytes <= self.budget_left_bytes
        {
            self.budget_left_bytes -= len_bytes;
            self.advance(call, |waiting| {
                (waiting.stage, waiting.charged_bytes) = (Stage::Fetching, len_bytes)
            });
            return Some(call);
        }
        let call = self.lanes.iter_mut().find_map(|lane| {
            let (call, _) = first_sized(&mut lane.short_of_budget, &self.waiting)?;
            lane.overdrawn_call.is_none().then(|| *lane.overdrawn_call.insert(call))
        })?;
        self.advance(call, |waiting| waiting.stage = Stage::Fetching);
        Some(call)
    }
}

/// The first call of `queue` that still waits for the budget, and its size.
fn first_sized<C>(
    queue: &mut VecDeque<ObjectId>,
    waiting: &FxHashMap<ObjectId, Waiting<C>>,
) -> Option<(ObjectId, u64)> {
    loop {
        let call = *queue.front()?;
        if let Some(Waiting { stage: Stage::Sized { len_bytes }, .. }) = waiting.get(&call) {
            return Some((call, *len_bytes));
        }
        queue.pop_front();
    }
}
