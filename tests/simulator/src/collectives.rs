//! Operations that several processes run on their devices together, in the real order.
//!
//! A device runs one at a time, and one ends only when all its processes are in it. So processes
//! that disagree on the order hang, as they do in a device library.

use stayput_gpu_objects::ProcessId;
use stayput_scheduler::ToHead;
use stayput_transports::group::order::{Company, Order, Timestamp};

use crate::world::{Event, World};

pub struct Operation {
    members: Vec<usize>,
    entered: usize,
}

/// One process's part in an operation that is not settled.
struct Part {
    operation: usize,
    own: Option<Timestamp>,
    proposals: Vec<Timestamp>,
}

pub struct Turns {
    order: Order<usize>,
    parts: Vec<Part>,
    /// How many operations it has arrived at and not left.
    open: usize,
    running: Option<usize>,
}

impl Turns {
    pub fn new(me: ProcessId) -> Self {
        Self { order: Order::new(me), parts: Vec::new(), open: 0, running: None }
    }

    pub fn is_idle(&self) -> bool {
        self.open == 0
    }

    fn part(&mut self, operation: usize) -> usize {
        self.parts.iter().position(|part| part.operation == operation).unwrap_or_else(|| {
            self.parts.push(Part { operation, own: None, proposals: Vec::new() });
            self.parts.len() - 1
        })
    }
}

impl World {
    /// Two at once, on sets that may overlap.
    pub fn begin_operations(&mut self) {
        for _ in 0..2 {
            let mut members: Vec<_> = (0..3).filter_map(|_| self.pick_process()).collect();
            members.sort_unstable();
            members.dedup();
            for &process in &members {
                let event = Event::Arrive { process, operation: self.operations.len() };
                self.schedule.after(self.rng.u32(..4), event);
            }
            self.operations.push(Operation { members, entered: 0 });
        }
    }

    pub fn arrive(&mut self, process: usize, operation: usize) {
        let turns = &mut self.processes[process].turns;
        let (timestamp, at) = (turns.order.propose(Company::Alone), turns.part(operation));
        (turns.parts[at].own, turns.open) = (Some(timestamp), turns.open + 1);
        for other in self.operations[operation].members.clone() {
            if other != process {
                self.tell_head(process, ToHead::Watch(self.processes[other].id));
                let (latency, (from, to)) = (self.latency(), (process, other));
                self.schedule.after(latency, Event::Proposal { from, to, operation, timestamp });
            }
        }
        self.take_proposal(process, operation, timestamp);
    }

    pub fn take_proposal(&mut self, process: usize, operation: usize, timestamp: Timestamp) {
        let turns = &mut self.processes[process].turns;
        let at = turns.part(operation);
        turns.parts[at].proposals.push(timestamp);
        if turns.parts[at].proposals.len() == self.operations[operation].members.len() {
            let Part { own, proposals, .. } = turns.parts.remove(at);
            turns.order.settle(own.expect("its own is among them"), proposals, operation);
        }
    }

    fn has_lost_a_member(&self, process: usize, operation: usize) -> bool {
        self.operations[operation].members.iter().any(|&it| self.knows_dead(process, it))
    }

    pub fn abort_operations(&mut self, process: usize) {
        for at in (0..self.processes[process].turns.parts.len()).rev() {
            let Part { operation, own, .. } = self.processes[process].turns.parts[at];
            if let Some(own) = own.filter(|_| self.has_lost_a_member(process, operation)) {
                let turns = &mut self.processes[process].turns;
                turns.parts.remove(at);
                turns.order.withdraw(own);
                turns.open -= 1;
            }
        }
    }

    pub fn take_turn(&mut self, process: usize) {
        while !self.processes[process].turns.is_idle() {
            let turns = &mut self.processes[process].turns;
            let is_new = turns.running.is_none();
            turns.running = turns.running.or_else(|| turns.order.pop(|_| true)?.pop());
            let Some(running) = turns.running else { return };
            let operation = &mut self.operations[running];
            operation.entered += usize::from(is_new);
            let is_complete = operation.entered == operation.members.len();
            if !is_complete && !self.has_lost_a_member(process, running) {
                return;
            }
            let turns = &mut self.processes[process].turns;
            (turns.running, turns.open) = (None, turns.open - 1);
            if is_complete && is_new {
                self.tally.collectives += 1;
                self.operations[running]
                    .members
                    .clone()
                    .into_iter()
                    .for_each(|it| self.take_turn(it));
            }
        }
    }
}
