//! The time between a request to stop a node, or the cluster, and the killing of its workers.
//!
//! As at a job's end, calls get a second. Then the actors that have a hook are stopped, and the other
//! workers live on until a second has passed with no cleanup. An orderly stop goes on if its asker leaves,
//! and is not stored: a head that starts again has a cluster that still runs.

use std::collections::BTreeSet;
use std::time::Duration;

use stayput_gpu_objects::ProcessId;

use super::cleanups::{GRACE, out_of_time};
use super::supervisors::Phase;
use super::{Action, Asker, Head, Timer};
use crate::placement::NodeId;
use crate::{Checkpoints, Cleanup, DeathCause, FromHead, Refusal, Reply, Stopped};

pub(super) struct OrderlyStop {
    asker: Asker,
    /// For the cluster's.
    checkpoints: Checkpoints,
    /// Its nodes' workers, and the members of their gangs that retire with them.
    workers: BTreeSet<ProcessId>,
    /// Whether any had a cleanup at the last review.
    was_busy: bool,
    waited: Duration,
    failures: Vec<String>,
}

impl Head {
    pub(super) fn is_cluster_stopping(&self) -> bool {
        self.orderly_stops.contains_key(&None)
    }

    /// With no name it is the cluster's. The asker is answered when the nodes are told to stop.
    pub(super) fn begin_orderly_stop(
        &mut self,
        asker: Asker,
        name: Option<String>,
        checkpoints: Checkpoints,
    ) -> Result<(), Refusal> {
        let node = name.as_ref().map(|name| self.find_node(name)).transpose()?;
        if self.is_cluster_stopping() || self.orderly_stops.contains_key(&node) {
            return Err(
                "an earlier stop waits for on_stop hooks; add --now to cut them short".into()
            );
        }
        if node.is_none() {
            self.check_stop(checkpoints)?;
        }
        let workers = self.workers_of(node);
        let is_stored = node.is_some() || checkpoints == Checkpoints::Keep;
        match &self.store_error {
            Some(error) if is_stored => return Err(error.clone().into()),
            // No worker would hear that it is to stop.
            Some(error) if workers.iter().any(|&worker| self.cleanup_of(worker).is_some()) => {
                return Err(format!("{error}; or add --now to stop without on_stop hooks").into());
            }
            _ => {}
        }
        if let Some(name) = name {
            self.let_go(&name)?;
        }
        let is_empty = workers.is_empty();
        let (workers, was_busy, waited, failures) = Default::default();
        let orderly_stop = OrderlyStop { asker, checkpoints, workers, was_busy, waited, failures };
        self.orderly_stops.insert(node, orderly_stop);
        match is_empty {
            true => self.end_orderly_stop(node),
            false => self.await_orderly_stop(node),
        }
        Ok(())
    }

    /// Those that are ready, on this node or on all.
    fn workers_of(&self, node: Option<NodeId>) -> BTreeSet<ProcessId> {
        let nodes = self.nodes.iter().filter(|(id, _)| node.is_none_or(|node| node == **id));
        let is_ready = |worker: &_| self.live.get(worker).is_some_and(|it| it.peer.is_some());
        nodes.flat_map(|(_, node)| &node.workers).copied().filter(is_ready).collect()
    }

    fn await_orderly_stop(&mut self, node: Option<NodeId>) {
        for worker in self.workers_of(node) {
            if self.orderly_stops.get_mut(&node).is_some_and(|it| it.workers.insert(worker)) {
                self.tell(worker, FromHead::JobEnded);
            }
        }
        self.actions.push_back(Action::Timer(GRACE, Timer::OrderlyStop(node)));
    }

    /// An incarnation that does not serve yet has nothing to save. To cancel its constructor would
    /// end its actor for good.
    fn awaited_cleanup(&self, worker: ProcessId) -> Option<(Cleanup, Duration)> {
        let phase =
            self.supervisor_of(worker).and_then(|id| self.supervisor(id)).map(|it| it.phase);
        let has_served = matches!(phase, None | Some(Phase::Serving | Phase::Retiring));
        self.cleanup_of(worker).filter(|_| has_served)
    }

    fn awaited(&self, node: Option<NodeId>) -> Vec<(ProcessId, Duration)> {
        let workers = self.orderly_stops.get(&node).into_iter().flat_map(|it| &it.workers);
        workers.filter_map(|&worker| Some((worker, self.awaited_cleanup(worker)?.1))).collect()
    }

    pub(super) fn review_orderly_stop(&mut self, node: Option<NodeId>) {
        let open = self.awaited(node);
        let Some(orderly_stop) = self.orderly_stops.get_mut(&node) else { return };
        let was_busy = std::mem::replace(&mut orderly_stop.was_busy, !open.is_empty());
        // The first second is not counted, since no hook is asked for until then.
        let waited = orderly_stop.waited;
        orderly_stop.waited += GRACE;
        if open.iter().map(|it| it.1).max().map_or(!was_busy, |longest| waited >= longest) {
            for (worker, time) in open {
                let cause = out_of_time(time, "it was told to stop");
                self.note_failed_cleanup(worker, &cause);
                self.note_cause(worker, cause);
                self.forget_cleanup(worker);
            }
            return self.end_orderly_stop(node);
        }
        for (worker, _) in open {
            self.ask_for_hooks(node, worker);
        }
        self.await_orderly_stop(node);
    }

    /// A restartable actor's gang ends as one that moves, and so uses up no restart.
    fn ask_for_hooks(&mut self, node: Option<NodeId>, worker: ProcessId) {
        let retired = self.supervisor_of(worker).map(|id| self.retire_gang(id)).unwrap_or_default();
        for member in retired {
            if self.orderly_stops.get_mut(&node).is_some_and(|it| it.workers.insert(member)) {
                self.tell(member, FromHead::JobEnded);
            }
        }
        // An incarnation that has a cause may have been evicted before it served.
        if self.live[&worker].cause.is_none() || self.supervisor_of(worker).is_none() {
            self.tell(worker, FromHead::RunHooks);
        }
    }

    /// A worker's cleanup is over, or will not be done, for this reason.
    pub(super) fn note_failed_cleanup(&mut self, worker: ProcessId, cause: &DeathCause) {
        if self.orderly_stops.is_empty()
            || *cause == DeathCause::Stopped
            || self.awaited_cleanup(worker).is_none()
        {
            return;
        }
        let process = &self.live[&worker];
        let Some(job) = process.job else { return };
        for orderly_stop in
            self.orderly_stops.values_mut().filter(|it| it.workers.contains(&worker))
        {
            orderly_stop.failures.push(format!("{} of job {job}: {cause}", process.name));
        }
    }

    fn end_orderly_stop(&mut self, node: Option<NodeId>) {
        let Some(orderly_stop) = self.orderly_stops.get(&node) else { return };
        let Some(id) = node else {
            // The stop was not told to discard what its hooks have written.
            let keeps = orderly_stop.checkpoints == Checkpoints::Guard
                && self.is_stored
                && !self.detached_with_checkpoints().is_empty();
            return self.stop_cluster(if keeps {
                Checkpoints::Keep
            } else {
                orderly_stop.checkpoints
            });
        };
        self.tell_to_stop(id);
    }

    /// The node, or the cluster, is being killed. Its orderly stop is over, if it has one.
    pub(super) fn close_orderly_stop(&mut self, node: Option<NodeId>, keeps_store: bool) {
        let cut = DeathCause::Crashed("another stop did not wait for its on_stop hook".into());
        let open = self.awaited(node);
        let Some(OrderlyStop { asker, checkpoints, workers, mut failures, .. }) =
            self.orderly_stops.remove(&node)
        else {
            return;
        };
        for process in open.iter().map(|(worker, _)| &self.live[worker]) {
            failures.extend(process.job.map(|job| format!("{} of job {job}: {cut}", process.name)));
        }
        let is_guarded = node.is_none() && checkpoints == Checkpoints::Guard;
        let checkpointed = if is_guarded { self.detached_with_checkpoints() } else { Vec::new() };
        self.reply(asker, Ok(Reply::Stopped(Stopped { failures, checkpointed, keeps_store })));
        // A gang starts again only when its members on other nodes have ended too.
        for worker in workers {
            let is_elsewhere = node.is_some() && self.node_of(worker) != node;
            if is_elsewhere && self.supervisor_of(worker).is_some() {
                self.kill_for(worker, DeathCause::Crashed("a node of its gang was stopped".into()));
            }
        }
    }
}
