//! Snapshots of the head's state.

use stayput_gpu_objects::ProcessId;

use super::processes::{Kind, Process};
use super::tasks::Booking;
use super::{Grant, Head};
use crate::placement::Subject;
use crate::{
    DeathCause, NodeInfo, ProcessInfo, ProcessState, ReservationInfo, Role, Snapshot, WaitingTasks,
};

const WAITING_TASKS_LISTED: usize = 1000;

impl Head {
    pub(super) fn describe(
        &self,
        id: ProcessId,
        process: &Process,
        death: Option<&DeathCause>,
    ) -> Option<ProcessInfo> {
        let is_submitted = process.job.and_then(|job| self.submitted(job)) == Some(id);
        let state = match (death, &process.kind) {
            (Some(cause), _) => ProcessState::Dead(cause.clone()),
            (None, Kind::Supervisor(_)) if let Some(why) = self.why_stuck(id) => {
                ProcessState::Waiting(why)
            }
            (None, Kind::Supervisor(_)) if self.replacements.contains_key(&id) => {
                ProcessState::Waiting("it is being replaced".into())
            }
            (None, Kind::Supervisor(it)) => ProcessState::Waiting(match it.terms.gang.len() {
                ..2 => "it backs off before it is restarted".into(),
                _ if it.incarnations == 0 => "it starts with the rest of its gang".into(),
                _ => "it backs off before it is restarted with its gang".into(),
            }),
            (None, Kind::Actor { claim, .. }) if process.node.is_none() => {
                let why = self.stranded.get(&id).cloned();
                ProcessState::Waiting(
                    why.unwrap_or_else(|| self.claims.why_waiting(Subject::Claim(*claim))),
                )
            }
            _ if is_submitted && process.pid.is_some() => ProcessState::Running,
            _ if process.peer.is_none() => ProcessState::Starting,
            _ => ProcessState::Running,
        };
        let (role, spec, restarts, supervisor) = match &process.kind {
            // Its incarnation stands for it, while it has one.
            Kind::Supervisor(it) if death.is_some() || it.current.is_some() => return None,
            Kind::Supervisor(it) => {
                (Role::Actor, Some(&it.terms.spec), Some(it.restarts), Some(id))
            }
            _ if is_submitted => (Role::Driver, None, None, None),
            Kind::Actor { spawner, spec, restarts, .. } => {
                (Role::Actor, Some(&**spec), *restarts, restarts.map(|_| *spawner))
            }
            _ => (process.role()?, None, None, None),
        };
        Some(ProcessInfo {
            id,
            name: process.name.clone(),
            role,
            job: process.job?,
            node: process.node.and_then(|node| Some(self.nodes.get(&node)?.name.clone())),
            pid: process.pid,
            state,
            demand: spec.map(|spec| spec.claim.demand.to_string()).unwrap_or_default(),
            is_detached: process.is_detached,
            restarts,
            supervisor,
            is_former: supervisor.is_some_and(|it| {
                it != id && self.supervisor_of(id).or(self.candidate_for(id)).is_none()
            }),
            peer: process.peer.clone().filter(|_| death.is_none() && supervisor != Some(id)),
        })
    }

    pub fn snapshot(&self) -> Snapshot {
        let nodes = self.nodes.iter().map(|(&id, node)| NodeInfo {
            name: node.name.clone(),
            address: node.address,
            labels: node.capacity.labels.clone(),
            resources: self.claims.placer.usage(id),
            workers: node.workers.len(),
            is_draining: node.is_draining,
        });
        let live = self.live.iter().filter_map(|(&id, process)| self.describe(id, process, None));
        let mut processes: Vec<_> = live.chain(self.deaths.listed.iter().cloned()).collect();
        processes.sort_by_cached_key(|info| {
            let (label, number) = info.name.rsplit_once('#').unwrap_or_default();
            (info.job, label.to_owned(), number.parse::<u64>().ok())
        });
        let reservations = self.claims.reservations.iter().map(|(&id, each)| ReservationInfo {
            owner: self.live[&each.asker.0].name.clone(),
            bundles: each.bundles.iter().map(ToString::to_string).collect(),
            packing: each.packing,
            nodes: each
                .nodes
                .clone()
                .ok_or_else(|| self.claims.why_waiting(Subject::Reservation(id))),
        });
        let waiting = self.grants.iter().filter_map(|(&(asker, query), grant)| match grant {
            Grant::Booking(booking) if booking.worker.is_none() => {
                let behind = self.backlogs.get(&asker).and_then(|lines| lines.get(&query));
                Some((asker, query, 1 + behind.map_or(0, |&it| it as usize), booking))
            }
            _ => None,
        });
        let explain = |(asker, query, count, booking): (_, _, _, &Booking)| {
            let reason = match self.is_parked(booking) {
                true => "many like tasks are blocked, each in a process of its own".into(),
                false => self.claims.why_waiting(Subject::Claim(booking.id)),
            };
            WaitingTasks { asker, query, count, reason }
        };
        Snapshot {
            nodes: nodes.collect(),
            jobs: self.job_infos(),
            processes,
            mishaps: self.deaths.mishaps.iter().cloned().collect(),
            names: self
                .names
                .actors
                .iter()
                .map(|(name, named)| (name.clone(), named.clone()))
                .collect(),
            reservations: reservations.collect(),
            absent_drained: self.drained.keys().cloned().collect(),
            store_error: self.store_error.clone(),
            waiting_task_count: waiting.clone().map(|(_, _, count, _)| count).sum(),
            waiting_tasks: waiting.take(WAITING_TASKS_LISTED).map(explain).collect(),
        }
    }
}
