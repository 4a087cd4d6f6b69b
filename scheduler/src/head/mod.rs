//! The head's record of a cluster, with no I/O and no clock. It is on no call's path.
//!
//! One [`Head`] owns all the state; the files beside this one each add one group of its handlers.
//!
//! Invariants:
//! 1. Every watch is answered exactly when its process is dead, and at once if it is unknown.
//! 2. A spawner watches its worker, so every spawn is answered by a start or a death.
//! 3. A worker's resources are taken from its placement until it is reaped, when its memory is free.
//! 4. What a query has given goes back when the query is ended, or its asker is gone.
//! 5. A node speaks only for its own workers, and no id stands for two things.

mod blocking;
mod claims;
mod cleanups;
mod copy_search;
mod deaths;
mod faults;
mod handovers;
mod jobs;
mod logs;
mod moves;
mod names;
mod nodes;
mod orderly_stops;
mod processes;
mod replacements;
mod report;
mod restarts;
mod runs;
mod saving;
mod sharing;
mod stopping;
mod stuck;
mod supervisors;
mod tasks;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::ProcessId;

use crate::error::Refusal;
use crate::placement::{NodeId, ReservationId};
use crate::protocol::{FromNode, ToNode};
use crate::records::{Hashed, Sorted};
use crate::{Checkpoints, DeathCause, FromHead, JobId, Name, Query, QueryId, Reply, ToHead};

/// What the shell must do.
#[derive(Debug)]
pub(crate) enum Action {
    Node(NodeId, ToNode),
    /// Tell a process that has its own connection to the head.
    Tell(ProcessId, FromHead),
    Timer(Duration, Timer),
    /// Every node has been told to stop.
    Stop {
        keeps_store: bool,
    },
}

#[derive(Debug)]
#[doc(hidden)]
pub enum Timer {
    /// A job's workers have had another second to stop.
    Grace(JobId),
    /// The workers of this node, or of all, have had another second to stop.
    OrderlyStop(Option<NodeId>),
    /// A worker for tasks may have been idle since this booking of its.
    Idle(ProcessId, u64),
    /// The bookings of these tasks have been parked for a while.
    Parked(blocking::Function),
    /// Claims have waited for another second.
    Tick,
    /// A supervisor that has had this many incarnations has backed off.
    Restart(ProcessId, u32),
    /// The last of a supervisor's incarnations, if it has had this many, has served for a while.
    Steady(ProcessId, u32),
    /// The watchers of this dead process have had their time to tell of copies.
    Search(ProcessId),
}

/// A process, and one of its queries.
type Asker = (ProcessId, QueryId);

/// What an open query has, or waits for.
#[derive(Serialize, Deserialize)]
enum Grant {
    Name(Name),
    Reservation(ReservationId),
    Booking(tasks::Booking),
    Follow(ProcessId),
    Search(ProcessId),
    Replace(ProcessId),
}

#[derive(Default)]
pub(crate) struct Head {
    pub detection: Duration,
    pub now_seconds: u64,
    /// Whether it makes records.
    pub is_stored: bool,
    /// Why those cannot be written now.
    pub store_error: Option<String>,
    /// How many nodes have joined.
    joins: u64,
    nodes: Sorted<NodeId, nodes::Node>,
    /// The names of drained nodes that have left.
    drained: Sorted<String, ()>,
    /// By node. With none, it is the cluster's.
    orderly_stops: BTreeMap<Option<NodeId>, orderly_stops::OrderlyStop>,
    jobs: jobs::Jobs,
    live: Hashed<ProcessId, processes::Process>,
    /// By supervisor. They are large, and change less often than it does.
    recipes: Hashed<ProcessId, Arc<[u8]>>,
    checkpoints: Hashed<ProcessId, Arc<[u8]>>,
    replacements: Sorted<ProcessId, replacements::Replacement>,
    /// The supervisors whose binary the last node that tried could not get, and why.
    programless: BTreeMap<ProcessId, String>,
    /// That of the protocol which its members speak.
    version: Sorted<(), u32>,
    deaths: deaths::Deaths,
    searches: copy_search::Searches,
    handovers: Vec<handovers::Handover>,
    /// Restarts that wait for a node to join, and why.
    stranded: Sorted<ProcessId, String>,
    /// Who waits for the nodes to look for accelerators.
    discoverers: Vec<Asker>,
    claims: claims::Claims,
    names: names::Names,
    grants: Sorted<Asker, Grant>,
    /// What each process has last said of its [backlog](ToHead::Backlog).
    backlogs: BTreeMap<ProcessId, BTreeMap<QueryId, u32>>,
    sharing: sharing::Sharing,
    parking: blocking::Parking,
    logs: logs::Logs,
    actions: VecDeque<Action>,
}

impl Head {
    pub fn poll_action(&mut self) -> Option<Action> {
        while self.actions.is_empty() && self.take_decision() {}
        self.actions.pop_front()
    }

    pub fn handle_node_message(&mut self, node: NodeId, message: FromNode) {
        if let FromNode::Message(id, _)
        | FromNode::Launched(id, _)
        | FromNode::Output(id, ..)
        | FromNode::Programless(id, _)
        | FromNode::Exit(id, _) = &message
            && !self.nodes.get(&node).is_some_and(|node| node.workers.contains(id))
        {
            return;
        }
        match message {
            FromNode::Message(from, message) => self.handle_message(from, message),
            FromNode::Launched(id, pid) => {
                self.live.get_mut(&id).into_iter().for_each(|p| p.pid = Some(pid))
            }
            FromNode::Output(id, channel, line) => self.take_output(id, channel, line),
            FromNode::Programless(id, why) => self.note_programless(id, why),
            FromNode::Exit(id, death) => self.handle_exit(id, death),
            FromNode::Begun(asker) => self.note_begun(node, Some(asker)),
            FromNode::Silent(_) => self.note_begun(node, None),
            FromNode::Woken => self.note_woken(node),
            FromNode::Discovered(kind, ids) => self.take_discovery(node, kind, ids),
            FromNode::Leaving => self.note_leaving(node),
        }
    }

    pub fn handle_message(&mut self, from: ProcessId, message: ToHead) {
        if !self.live.contains_key(&from) {
            return;
        }
        match message {
            ToHead::Spawn(id, spec) => self.spawn(from, id, *spec),
            ToHead::Ready(peer) => self.ready(from, peer),
            ToHead::Watch(process) => self.watch(from, process),
            ToHead::Kill(process) => self.kill(process),
            ToHead::Abandon(process, cause) => self.kill_for(process, cause),
            ToHead::Exiting(cause) => self.note_cause(from, cause),
            ToHead::Leave(records) => self.logs.keep_records(records),
            ToHead::Ask(id, query) => self.ask((from, id), *query),
            ToHead::End(id) => self.end((from, id)),
            ToHead::Register(name, named) => self.register(from, name, named),
            ToHead::Unregister(name, actor) => self.names.unregister(&name, actor),
            ToHead::Backlog(lines) => drop(self.backlogs.insert(from, lines.into_iter().collect())),
            ToHead::Blocked(count) => self.note_blocked(from, count as usize),
            ToHead::Advise(advice) => self.advise(from, advice),
            ToHead::Cleanups(cleanup) => self.note_cleanup(from, cleanup),
            ToHead::Idle => {
                self.note_idle(from);
                self.note_retired(from);
            }
            ToHead::Stop(supervisor) => self.end_supervisor(supervisor, DeathCause::Stopped),
            ToHead::Constructed => self.note_constructed(from),
            ToHead::Assembled => self.note_assembled(from),
            ToHead::GiveUp(cause) => self
                .supervisor_of(from)
                .into_iter()
                .for_each(|id| self.end_supervisor(id, cause.clone())),
            ToHead::Status(code) => {
                self.live[&from].job.into_iter().for_each(|job| self.note_status(job, code))
            }
            ToHead::Finish => self.finish(from),
        }
    }

    pub fn handle_timer(&mut self, timer: Timer) {
        match timer {
            Timer::Tick => self.tick(),
            Timer::Parked(function) => self.review_parked(&function),
            Timer::Grace(job) => self.review_cleanups(job),
            Timer::OrderlyStop(node) => self.review_orderly_stop(node),
            Timer::Idle(worker, bookings) => self.retire_if_idle(worker, bookings),
            Timer::Restart(supervisor, incarnations) => self.start_gang(supervisor, incarnations),
            Timer::Steady(supervisor, incarnations) => self.note_steady(supervisor, incarnations),
            Timer::Search(keeper) => self.close_search(keeper),
        }
    }

    fn ask(&mut self, asker: Asker, query: Query) {
        let is_observer = matches!(self.live[&asker.0].kind, processes::Kind::Observer);
        let reply = match query {
            // An observer would be told at once of what a crash could still undo.
            Query::Drain(_)
            | Query::Undrain(_)
            | Query::KillJob(_)
            | Query::Submit(..)
            | Query::StopNode(_)
            | Query::Stop(Checkpoints::Keep)
                if is_observer && self.store_error.is_some() =>
            {
                Err(self.store_error.clone().unwrap_or_default().into())
            }
            _ if self.grants.contains_key(&asker) => Err("its number is in use".into()),
            Query::Reserve(id, ..) if self.claims.reservations.contains_key(&id) => {
                Err("its id is in use".into())
            }
            Query::Name { name, claim } => return self.look_up(asker, name, claim),
            Query::Reserve(id, bundles, packing) => {
                return self.reserve(asker, id, bundles, packing);
            }
            Query::Booking(claim) => return self.booking(asker, claim, false),
            Query::SharedBooking(claim) => return self.booking(asker, claim, true),
            Query::KeepBookings(waiting) => {
                self.check_keeping(asker.0, waiting as usize).map(|()| Reply::Done)
            }
            Query::LastBooking => self.spend(asker.0).map(|()| Reply::Done),
            Query::RemoveGroup(id) => {
                self.remove_group(id);
                Ok(Reply::Done)
            }
            Query::Discover(kind) => return self.await_discovery(asker, kind),
            Query::Snapshot => Ok(Reply::Snapshot(Box::new(self.snapshot()))),
            Query::Log(id, from) => {
                Ok(Reply::Log(self.logs.read(id, from, self.live.contains_key(&id))))
            }
            Query::Records => Ok(Reply::Records(self.logs.records())),
            Query::Drain(node) => self.drain(&node).map(|()| Reply::Done),
            Query::Undrain(node) => self.undrain(&node).map(|()| Reply::Done),
            Query::Submit(spec, node) => self.submit(asker.0, *spec, node).map(Reply::Submitted),
            Query::KillJob(job) => self.kill_job(job).map(|()| Reply::Done),
            Query::StopNode(node) => self.let_go(&node).map(|id| {
                self.tell_to_stop(id);
                Reply::Done
            }),
            Query::Follow(supervisor) => return self.follow(asker, supervisor),
            Query::Supervise(terms) => return self.supervise(asker, *terms),
            Query::Replace { terms, only_if_stuck } => {
                return self.replace(asker, *terms, only_if_stuck);
            }
            Query::Checkpoint(bytes) => self.checkpoint(asker.0, bytes).map(|()| Reply::Done),
            Query::CopySearch(copy_search) => return self.copy_search(asker, copy_search),
            Query::Fault(fault) => return self.inject(asker, fault),
            Query::OrderlyStop(node, checkpoints) => {
                match self.begin_orderly_stop(asker, node, checkpoints) {
                    Ok(()) => return,
                    Err(reason) => Err(reason),
                }
            }
            Query::Stop(checkpoints) => self.check_stop(checkpoints).map(|()| {
                self.stop_cluster(checkpoints);
                Reply::Done
            }),
        };
        self.reply(asker, reply);
    }

    /// Invariant 4.
    fn end(&mut self, asker: Asker) {
        match self.grants.remove(&asker) {
            Some(Grant::Name(name)) => self.leave_name(asker, &name),
            Some(Grant::Reservation(id)) => self.claims.unreserve(id),
            Some(Grant::Booking(booking)) => self.end_booking(asker, booking),
            Some(Grant::Follow(supervisor)) => self.unfollow(asker, supervisor),
            Some(Grant::Search(keeper)) => self.searches.withdraw(asker, keeper),
            Some(Grant::Replace(supervisor)) => self.withdraw_replacement(supervisor),
            None => {}
        }
    }

    fn reply(&mut self, (process, id): Asker, reply: Result<Reply, Refusal>) {
        self.tell(process, FromHead::Reply(id, reply));
    }

    fn tell(&mut self, id: ProcessId, message: FromHead) {
        let Some(process) = self.live.get(&id) else { return };
        self.actions.extend(match process.node {
            _ if !process.is_worker() => Some(Action::Tell(id, message)),
            Some(node) => Some(Action::Node(node, ToNode::Tell(id, message))),
            None => None,
        });
    }
}
