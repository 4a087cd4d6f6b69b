//! The driver's program: restartable actors, calls to them on the real course, and other queries.

use std::sync::Arc;
use std::time::Duration;

use stayput_gpu_objects::{ObjectId, ProcessId};
use stayput_scheduler::placement::{Demand, Packing, ReservationId};
use stayput_scheduler::{
    Claim, Death, DeathCause, Incarnation, Life, Name, Named, Query, QueryId, Reply, SpawnSpec,
    Supervision, ToHead,
};

use crate::course::Course;
use crate::links::{Message, Wait};
use crate::processes::peer;
use crate::promises::{Promise, Stage};
use crate::world::{DRIVER, Event, TICK, World};

struct Actor {
    guardian: ProcessId,
    course: Course<usize, usize>,
    follow: Option<QueryId>,
    /// Whether no incarnation can be expected: while the head is away, or for good.
    is_refused: bool,
    is_dead: bool,
    /// The latest incarnation that the driver has heard of.
    latest: u32,
    /// The latest checkpoint that the head has confirmed.
    confirmed: u64,
}

struct Call {
    actor: usize,
    /// Its number on the course, unless it went directly.
    listed: Option<u64>,
    runs_left: u32,
    was_sent: bool,
    has_ended: bool,
}

#[derive(Default)]
pub struct Calls {
    actors: Vec<Actor>,
    calls: Vec<Call>,
    is_gang: bool,
    pub has_drained: bool,
    queries: u64,
    /// The queries that wait for their reply.
    unanswered: Vec<QueryId>,
}

impl Calls {
    pub fn actor_of(&self, guardian: ProcessId) -> Option<usize> {
        self.actors.iter().position(|actor| actor.guardian == guardian)
    }

    pub fn close(&mut self, dead: usize) {
        self.actors.iter_mut().for_each(|actor| actor.course.handle_closing(|it| *it == dead));
    }

    /// `loss` says whether a call that was lost may have run.
    pub fn end_attempt(&mut self, call: usize, loss: Option<bool>) {
        let Call { actor, listed, has_ended, .. } = &mut self.calls[call];
        let course = &mut self.actors[*actor].course;
        *has_ended = !listed.zip(loss).is_some_and(|(number, it)| course.handle_loss(number, it));
        listed.filter(|_| *has_ended).and_then(|number| course.handle_end(number));
    }

    pub fn unsettled(&self) -> Option<&'static str> {
        let is_away = |it: &Actor| !it.is_dead && (it.is_refused || it.course.direct().is_none());
        (self.actors.iter().any(is_away).then_some("an actor neither serves nor is dead"))
            .or(self.calls.iter().any(|call| !call.has_ended).then_some("a call has not ended"))
            .or((!self.unanswered.is_empty()).then_some("a query has no reply"))
    }
}

fn one_cpu() -> Claim {
    let demand = Demand { resources: [("cpu".into(), 1.0)].into(), ..Demand::default() };
    Claim { demand, ..Claim::default() }
}

fn name() -> Name {
    Name { namespace: String::new(), name: "it".into() }
}

impl World {
    fn open_query(&mut self, query: Query) -> QueryId {
        self.calls.queries += 1;
        let id = QueryId(self.calls.queries);
        self.tell_head(DRIVER, ToHead::Ask(id, Box::new(query)));
        id
    }

    pub fn ask(&mut self, query: Query) {
        let id = self.open_query(query);
        self.calls.unanswered.push(id);
    }

    pub fn spawn_actors(&mut self) {
        let guardians = [(); 2].map(|()| ProcessId::from_bits(self.rng.u64(..)));
        self.calls.is_gang = self.rng.u8(..4) == 0;
        for (actor, guardian) in guardians.into_iter().enumerate() {
            let max_restarts = if self.rng.u8(..4) == 0 { 1 } else { u32::MAX };
            self.ask(Query::Supervise(Box::new(Supervision {
                guardian,
                spec: SpawnSpec { claim: one_cpu(), env: Vec::new(), is_detached: false },
                recipe: Arc::default(),
                max_restarts,
                backoff: Duration::from_millis(TICK.into()),
                gang: if self.calls.is_gang { guardians.into() } else { Vec::new() },
                follows: Vec::new(),
            })));
            let (course, follow, is_refused, is_dead, latest, confirmed) = Default::default();
            self.calls.actors.push(Actor {
                guardian,
                course,
                follow,
                is_refused,
                is_dead,
                latest,
                confirmed,
            });
            self.tell_head(DRIVER, ToHead::Watch(guardian));
            self.follow(actor);
        }
    }

    pub fn follow(&mut self, actor: usize) {
        if !self.calls.actors[actor].is_dead {
            let query = self.open_query(Query::Follow(self.calls.actors[actor].guardian));
            let refused = self.calls.actors[actor].follow.replace(query);
            refused.into_iter().for_each(|query| self.tell_head(DRIVER, ToHead::End(query)));
        }
    }

    /// A task, a placement group or a name.
    pub fn ask_something(&mut self) {
        let id = ReservationId(self.calls.queries);
        match self.rng.u8(..3) {
            0 => self.ask(Query::Lease(one_cpu())),
            1 => self.ask(Query::Reserve(id, vec![one_cpu().demand], Packing::Spread)),
            _ => self.ask(Query::Name { name: name(), claim: true }),
        }
    }

    pub fn take_reply(&mut self, query: QueryId, reply: Result<Reply, String>) {
        if let Some(actor) = self.calls.actors.iter().position(|it| it.follow == Some(query)) {
            return self.take_life(actor, reply);
        }
        let Some(at) = self.calls.unanswered.iter().position(|it| *it == query) else { return };
        self.calls.unanswered.swap_remove(at);
        if let Ok(Reply::Done) = reply {
            let guardian = self.calls.actors[0].guardian;
            let named = Named { peer: peer(guardian), actor: ObjectId::new(guardian, 0) };
            self.tell_head(DRIVER, ToHead::Register(name(), named));
        }
        self.tell_head(DRIVER, ToHead::End(query));
    }

    fn take_life(&mut self, actor: usize, reply: Result<Reply, String>) {
        let was_refused =
            std::mem::replace(&mut self.calls.actors[actor].is_refused, reply.is_err());
        let serving = match reply {
            Ok(Reply::Life(Life::Serving { peer, incarnation, fenced })) => {
                let unreaped = Death { is_reaped: false, ..DeathCause::Unknown.into() };
                for old in fenced.into_iter().filter_map(|old| self.find(old)).collect::<Vec<_>>() {
                    self.meet(DRIVER, old);
                    self.take_death(DRIVER, old, &unreaped);
                }
                self.check_succession(actor, incarnation);
                Some(self.index(peer.id)).filter(|&process| self.meet(DRIVER, process))
            }
            Ok(_) => None,
            Err(_) => {
                let wait = if was_refused { 4 * TICK } else { TICK };
                return self.schedule.after(wait, Event::FollowAgain(actor));
            }
        };
        self.calls.actors[actor].course.handle_life(serving);
    }

    /// Whoever knows of an incarnation must take nothing more from an earlier one that still serves.
    fn check_succession(&mut self, actor: usize, incarnation: u32) {
        let latest = std::mem::replace(&mut self.calls.actors[actor].latest, incarnation);
        let is_rival = |&at: &usize| {
            let it = &self.processes[at];
            let serves = it.is_alive && !it.is_retired && it.actor == Some(actor);
            let is_earlier = (0..incarnation)
                .any(|n| self.calls.actors[actor].guardian.derive(n.into()) == it.id);
            serves && is_earlier && !self.processes[DRIVER].knows_dead(at)
        };
        let rival = (0..self.processes.len()).find(is_rival);
        self.check(latest <= incarnation && rival.is_none(), Promise::OnceInOrder, || {
            format!("incarnation {incarnation} serves after {latest}; not fenced: {rival:?}")
        });
    }

    pub fn lose_actor(&mut self, actor: usize, cause: &DeathCause) {
        let is_wanted = matches!(self.stage, Stage::Ending(_)) || self.is_cut_off(DRIVER);
        let shares_fate = |of: usize| of == actor || self.calls.is_gang;
        let was_hit = self.members.iter().any(|member| member.is_given_up)
            || self.processes.iter().any(|it| it.was_hit && it.actor.is_some_and(shares_fate));
        // The first incarnation waits for no node, and the nodes may be slow to join.
        let had_no_node = cause.to_string().contains("no node") || self.calls.has_drained;
        self.check(is_wanted || was_hit || had_no_node, Promise::NoneDiesOfAnother, || {
            format!("an actor: {cause}")
        });
        let actor = &mut self.calls.actors[actor];
        actor.is_dead = true;
        actor.course.handle_life(None);
    }

    pub fn judge_kill(&mut self, worker: usize) {
        let is_over = matches!(self.stage, Stage::Ending(_)) || self.is_cut_off(DRIVER);
        let process = &mut self.processes[worker];
        let is_deserved =
            is_over || !process.is_alive || (self.calls.is_gang && process.actor.is_some());
        process.was_hit = true;
        self.check(is_deserved, Promise::NoneDiesOfAnother, || {
            format!("worker {worker} is killed")
        });
    }

    pub fn call(&mut self) {
        let Some(actor) = self.rng.choice(0..self.calls.actors.len()) else { return };
        let (call, retries) = (self.calls.calls.len(), self.rng.u32(..3));
        let course = &mut self.calls.actors[actor].course;
        let direct = course.direct().copied().filter(|_| retries == 0);
        let listed = direct.is_none().then(|| course.handle_call(call, retries));
        self.calls.calls.push(Call {
            actor,
            listed,
            runs_left: retries + 1,
            was_sent: false,
            has_ended: false,
        });
        self.tally.calls += 1;
        direct.into_iter().for_each(|to| self.attempt(call, to));
    }

    pub fn send_listed(&mut self) {
        for actor in 0..self.calls.actors.len() {
            while let Some((&to, &call)) = self.calls.actors[actor].course.poll_send() {
                self.attempt(call, to);
            }
            let Actor { course, is_refused, is_dead, .. } = &mut self.calls.actors[actor];
            if *is_refused || *is_dead {
                course
                    .take_unsent()
                    .into_iter()
                    .for_each(|call| self.calls.calls[call].has_ended = true);
            }
        }
    }

    fn attempt(&mut self, call: usize, to: usize) {
        let result = self.first_hold(to);
        self.tally.retries +=
            u64::from(std::mem::replace(&mut self.calls.calls[call].was_sent, true));
        self.request(DRIVER, to, &Message::Call { call, result }, Wait::Call(call));
    }

    pub fn incarnate(&mut self, worker: usize, incarnation: &Incarnation) {
        let actor = self.processes[worker].actor.expect("it was started for one");
        let saved = incarnation.checkpoint.as_deref().and_then(|bytes| bytes.try_into().ok());
        let is_latest = saved.map_or(0, u64::from_le_bytes) >= self.calls.actors[actor].confirmed;
        self.check(is_latest || self.is_cut_off(worker), Promise::OnceInOrder, || {
            "an incarnation starts from an older checkpoint than was confirmed".into()
        });
        self.processes[worker].incarnation = incarnation.number;
        self.tally.actor_restarts += u64::from(incarnation.number > 0);
        self.tell_head(worker, ToHead::Constructed);
    }

    pub fn run_call(&mut self, worker: usize, call: usize, result: ObjectId) {
        self.publish(worker, result);
        let process = &mut self.processes[worker];
        let has_run = !process.is_retired;
        let version = u64::from(process.incarnation + 1) << 32 | call as u64;
        if has_run {
            let is_in_order = process.latest_call.replace(call) < Some(call);
            self.check(is_in_order, Promise::OnceInOrder, || format!("call {call} is overtaken"));
            let runs_left = self.calls.calls[call].runs_left.checked_sub(1);
            self.check(runs_left.is_some(), Promise::OnceInOrder, || {
                format!("call {call} runs again")
            });
            self.calls.calls[call].runs_left = runs_left.unwrap_or_default();
            if self.rng.u8(..4) == 0 {
                let checkpoint = Query::Checkpoint(version.to_le_bytes().into());
                self.tell_head(worker, ToHead::Ask(QueryId(version), Box::new(checkpoint)));
            }
        }
        self.send(worker, DRIVER, &Message::Answer { call, has_run });
    }

    pub fn note_checkpoint(&mut self, worker: usize, QueryId(version): QueryId, is_kept: bool) {
        if let Some(actor) = self.processes[worker].actor.filter(|_| is_kept) {
            let confirmed = &mut self.calls.actors[actor].confirmed;
            *confirmed = version.max(*confirmed);
        }
    }

    pub fn take_answer(&mut self, worker: usize, call: usize, has_run: bool) {
        if self.end_wait(DRIVER, worker, Wait::Call(call)) {
            self.calls.end_attempt(call, (!has_run).then_some(false));
        }
    }
}
