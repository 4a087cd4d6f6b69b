//! The driver and the workers: each one's real system lane, and the checks on the head's news.

use std::mem::take;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use rustc_hash::FxHashMap;
use stayput_actor_core::shell::command::Command;
use stayput_actor_core::shell::runtime::{Runtime, Setup};
use stayput_actor_core::shell::system::{Cue, System};
use stayput_actor_core::shell::turns::{Standing, Turn};
use stayput_gpu_objects::ProcessId;
use stayput_scheduler::membership::{FromNode, Up};
use stayput_scheduler::{Death, DeathCause, FromHead, Incarnation, Life, Reply, ToHead};
use stayput_transports::link::Peer;
use stayput_transports::{Network, TransportSet};

use crate::actor::Worker;
use crate::collectives::Turns;
use crate::kernel::{Env, Port, Requests};
use crate::links::Way;
use crate::memory::transports;
use crate::promises::{Promise, Stage};
use crate::schedule::Time;
use crate::values::CHUNK_BYTES;
use crate::world::{DETECTION, DRIVER, Event, World};

pub struct Process {
    pub id: ProcessId,
    pub member: usize,
    pub worker: Worker,
    /// The supervisor of the actor that it is an incarnation of.
    pub supervisor: Option<ProcessId>,
    pub is_alive: bool,
    pub is_ready: bool,
    is_retired: bool,
    /// As an incarnation: its number, and the checkpoint that it was given.
    started: Option<(u32, Option<u64>)>,
    has_served: bool,
    /// Whether it runs nothing any more, and so has lent its CPU out.
    pub is_idle: bool,
    /// Whether it was killed, by a fault or by the head.
    pub was_hit: bool,
    pub frozen_until: Time,
    /// By the other process.
    pub ways: Vec<Way>,
    pub turns: Turns,
    tasks: FuturesUnordered<BoxFuture<'static, ()>>,
    is_woken: Arc<Woken>,
    pub alarm: Option<Time>,
    /// By supervisor, the latest incarnation that it has heard of.
    latest: FxHashMap<ProcessId, u32>,
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Process {
    pub fn way(&mut self, to: usize) -> &mut Way {
        if self.ways.len() <= to {
            self.ways.resize_with(to + 1, Way::default);
        }
        &mut self.ways[to]
    }

    /// Runs its tasks and its lane until neither has work. `None` if the lane has panicked.
    fn run(&mut self, mut cue: Option<Cue>) -> Option<Standing> {
        let Worker { env, runtime } = &self.worker;
        loop {
            let standing = runtime.take_turn(cue.take())?;
            let new = take(&mut env.port().requests.tasks);
            if new.is_empty() && !self.is_woken.0.swap(false, Ordering::Relaxed) {
                match standing.turn {
                    Turn::Unfinished => continue,
                    Turn::Idle | Turn::Done => return Some(standing),
                }
            }
            self.tasks.extend(new);
            let waker = Waker::from(self.is_woken.clone());
            let mut context = Context::from_waker(&waker);
            while let Poll::Ready(Some(())) = self.tasks.poll_next_unpin(&mut context) {}
        }
    }
}

/// Even a dead one keeps its memory until the run is over, as others' mappings would.
impl Drop for Process {
    fn drop(&mut self) {
        let Worker { env, runtime } = &self.worker;
        runtime.close();
        self.tasks.clear();
        drop(runtime.turns.take_system());
        let mut port = env.port();
        let left = (take(&mut port.requests), take(&mut port.holdings));
        drop(port);
        drop(left);
    }
}

impl World {
    pub fn add_process(
        &mut self,
        id: ProcessId,
        member: usize,
        supervisor: Option<ProcessId>,
    ) -> usize {
        let at = self.processes.len();
        let me =
            Arc::new(Peer { id, name: format!("p{at}"), address: (Ipv4Addr::LOCALHOST, 1).into() });
        let env = Env { kernel: self.kernel.clone(), me: at };
        let (peer, machine) = (me.clone(), self.members[member].machine);
        let (has_ended, end_signs, links, inbox, requests, holdings) = Default::default();
        let port = Port { peer, machine, has_ended, end_signs, links, inbox, requests, holdings };
        env.lock().ports.push(port);
        let runtime = Runtime::new(Setup {
            me,
            transports: TransportSet::with_started(id, transports(&env)),
            context: stayput_scheduler::Context {
                node: (member != DRIVER).then(|| member.to_string()),
                detection: Duration::from_millis(DETECTION.into()),
                ..Default::default()
            },
            local: None,
            config: Default::default(),
            network: Network::LOOPBACK,
            chunk_bytes: CHUNK_BYTES,
            platform: Box::new(env.clone()),
        });
        runtime.turns.install(System::new(runtime.clone(), Box::new(env.clone()), drop));
        let (is_ready, is_retired, was_hit, frozen_until, ways, tasks, is_woken, alarm, latest) =
            Default::default();
        self.processes.push(Process {
            id,
            member,
            worker: Worker { env, runtime },
            supervisor,
            is_alive: true,
            is_ready,
            is_retired,
            started: None,
            has_served: false,
            is_idle: false,
            was_hit,
            frozen_until,
            ways,
            turns: Turns::new(id),
            tasks,
            is_woken,
            alarm,
            latest,
        });
        at
    }

    pub fn find(&self, id: ProcessId) -> Option<usize> {
        self.processes.iter().position(|process| process.id == id)
    }

    pub fn index(&self, id: ProcessId) -> usize {
        self.find(id).expect("it has been started")
    }

    /// Any that the head has heard of and that runs, whether or not it has been given up.
    pub fn pick_process(&mut self) -> Option<usize> {
        let (start, count) = (self.rng.usize(..self.processes.len()), self.processes.len());
        let runs = |it: &Process| it.is_alive && it.is_ready;
        (start..start + count).map(|at| at % count).find(|&at| runs(&self.processes[at]))
    }

    /// Whether others may have been told of its death before it had done all that it owed them.
    pub fn is_cut_off(&self, process: usize) -> bool {
        let process = &self.processes[process];
        process.was_hit || self.members[process.member].is_given_up
    }

    /// Takes a step inside a process, and does what follows from it there.
    pub fn within(&mut self, at: usize, step: impl FnOnce(&mut Self) -> Option<Cue>) {
        if !self.processes[at].is_alive {
            return;
        }
        self.kernel.lock().now = self.schedule.now;
        let cue = step(self);
        let mut standing = self.processes[at].run(cue);
        while standing.is_some() && self.let_go(at) {
            standing = self.processes[at].run(None);
        }
        self.kernel.lock().reuse_buffers(at);
        let broken = self.kernel.lock().broken.take();
        broken
            .into_iter()
            .for_each(|(promise, how)| self.check(false, promise, || format!("at p{at}: {how}")));
        let Some(Standing { alarm, may_end, .. }) = standing else {
            return self
                .check(false, Promise::NoneDiesOfAnother, || format!("p{at}'s lane panics"));
        };

        let env = self.processes[at].worker.env.clone();
        let Requests { sleeps, to_head, redials, .. } = take(&mut env.port().requests);
        sleeps
            .into_iter()
            .for_each(|(delay, waker)| self.schedule.after(delay, Event::Wake(at, waker)));
        to_head.into_iter().for_each(|message| self.tell_head(at, message));
        redials.into_iter().for_each(|other| self.replace_pipe(at, self.index(other)));
        if let Some(alarm) = alarm.map(|alarm| alarm.as_millis() as Time)
            && self.processes[at].alarm.is_none_or(|earlier| alarm < earlier)
        {
            self.processes[at].alarm = Some(alarm);
            self.schedule.after(alarm.saturating_sub(self.schedule.now), Event::Alarm(at, alarm));
        }
        self.abort_operations(at);
        self.take_turn(at);
        self.flush(at);
        if may_end && env.port().links.values().all(|it| it.is_dead || it.session.is_flushed()) {
            self.end_worker(at, DeathCause::Stopped);
        }
    }

    /// Once its work is over, a program drops all that it gets. True if it had anything.
    fn let_go(&mut self, at: usize) -> bool {
        let process = &self.processes[at];
        if self.stage == Stage::Busy && !process.is_retired {
            return false;
        }
        let holdings = &mut process.worker.env.port().holdings;
        let keeps_actors = at == DRIVER && !matches!(self.stage, Stage::Ending(_));
        let actors = if keeps_actors { Vec::new() } else { take(&mut holdings.actors) };
        actors.len() + take(&mut holdings.refs).len() + take(&mut holdings.tensors).len() > 0
    }

    pub fn tell_head(&mut self, from: usize, message: ToHead) {
        self.processes[from].is_idle |= matches!(message, ToHead::Idle);
        let Process { id, member, .. } = self.processes[from];
        match from {
            DRIVER => self.say(member, Up::Client(message)),
            _ => self.say(member, Up::Node(FromNode::Message(id, message))),
        }
    }

    pub fn boot(&mut self, at: usize) {
        let Process { worker, supervisor, is_ready, .. } = &mut self.processes[at];
        *is_ready = true;
        if at == DRIVER {
            worker.runtime.submit(Command::Head(ToHead::Ready(worker.runtime.me.clone())));
            worker.spawn_actors(self.supervisors, self.is_gang);
        } else {
            worker.runtime.runs_tasks.get_or_init(|| supervisor.is_none());
            worker
                .runtime
                .submit(Command::Ready { spawner: *supervisor, main: Box::new(worker.clone()) });
        }
    }

    /// The kernel tells those who have asked.
    pub fn end_process(&mut self, at: usize) {
        self.processes[at].is_alive = false;
        let mut port = self.processes[at].worker.env.port();
        port.has_ended = true;
        if !take(&mut port.end_signs).is_empty() {
            (0..self.processes.len()).for_each(|it| self.schedule.after(0, Event::Stir(it)));
        }
    }

    pub fn take_news(&mut self, to: usize, news: FromHead) {
        let mut serving = None;
        match &news {
            _ if !self.processes[to].is_alive => return,
            FromHead::Died(id, death) => self.check_death(*id, death),
            FromHead::Incarnate(incarnation) => self.note_start(to, incarnation),
            FromHead::Reply(_, Ok(Reply::Life(Life::Serving { peer, incarnation, .. }))) => {
                serving = Some((self.index(peer.id), *incarnation));
            }
            FromHead::Retire | FromHead::HandOver(_) => self.processes[to].is_retired = true,
            // Forming a group needs devices' libraries, and is left to the tests on real processes.
            FromHead::Assemble(_) => return self.tell_head(to, ToHead::Assembled),
            FromHead::Finished => return self.end_member(DRIVER, true),
            _ => {}
        }
        self.within(to, |_| Some(Cue::News(news)));
        serving.into_iter().for_each(|(at, number)| self.check_succession(to, at, number));
    }

    /// Whether the driver may have let go of one.
    fn are_actors_over(&self) -> bool {
        let has_failed_spawn = self.kernel.lock().facts.has_failed_spawn;
        matches!(self.stage, Stage::Ending(_)) || self.is_cut_off(DRIVER) || has_failed_spawn
    }

    fn check_death(&mut self, id: ProcessId, death: &Death) {
        if let Some(dead) = self.find(id) {
            let is_right =
                !self.processes[dead].is_alive || (!death.is_reaped && self.is_cut_off(dead));
            self.check(is_right, Promise::RightBytes, || format!("p{dead} runs, and is {death:?}"));
        } else if self.supervisors.contains(&id) {
            let is_wanted = self.are_actors_over();
            let shares_fate = |supervisor| supervisor == id || self.is_gang;
            let was_hit = self.members.iter().any(|member| member.is_given_up)
                || self
                    .processes
                    .iter()
                    .any(|it| it.was_hit && it.supervisor.is_some_and(shares_fate));
            // The first incarnation waits for no node, and the nodes may be slow to join.
            let had_no_node = death.cause.to_string().contains("no node") || self.has_drained;
            self.check(is_wanted || was_hit || had_no_node, Promise::NoneDiesOfAnother, || {
                format!("an actor: {}", death.cause)
            });
        }
    }

    fn note_start(&mut self, worker: usize, incarnation: &Incarnation) {
        let saved = incarnation.checkpoint.as_deref().and_then(|bytes| bytes.try_into().ok());
        self.processes[worker].started = Some((incarnation.number, saved.map(u64::from_le_bytes)));
        self.tally.actor_restarts += u64::from(incarnation.number > 0);
    }

    /// Whoever knows of an incarnation must take nothing more from an earlier one that still serves.
    fn check_succession(&mut self, at: usize, serving: usize, incarnation: u32) {
        let supervisor = self.processes[serving].supervisor.expect("it is an incarnation");
        let latest = self.processes[at].latest.insert(supervisor, incarnation);
        let confirmed = self.kernel.lock().facts.checkpoints.get(&supervisor).copied();
        let of_earlier = confirmed.filter(|version| version >> 32 <= incarnation.into());
        let is_latest = |(number, saved)| number == incarnation && saved >= of_earlier;
        self.check(
            self.processes[serving].started.is_some_and(is_latest),
            Promise::OnceInOrder,
            || "an incarnation serves from an older checkpoint than was confirmed".into(),
        );
        self.processes[serving].has_served = true;
        let is_rival = |&other: &usize| {
            let it = &self.processes[other];
            let is_earlier = (0..incarnation).any(|n| supervisor.derive(n.into()) == it.id)
                || (it.has_served
                    && it.supervisor == Some(supervisor)
                    && it.started < Some((incarnation, None)));
            other != at
                && it.is_alive
                && !it.is_retired
                && is_earlier
                && !self.knows_dead(at, other)
        };
        // A reply to a query that has been ended counts for nothing.
        let has_handle = self.processes[at]
            .worker
            .env
            .port()
            .holdings
            .actors
            .iter()
            .any(|it| it.keeper.id == supervisor);
        let rival = (0..self.processes.len()).find(is_rival).filter(|_| has_handle && at == DRIVER);
        self.check(latest <= Some(incarnation) && rival.is_none(), Promise::OnceInOrder, || {
            format!("incarnation {incarnation} serves after {latest:?}; not fenced: {rival:?}")
        });
    }

    pub fn judge_kill(&mut self, worker: usize) {
        let (is_over, has_replaced) =
            (self.are_actors_over(), self.kernel.lock().facts.has_replaced);
        let process = &mut self.processes[worker];
        let is_superseded = has_replaced && process.supervisor.is_some() && !process.has_served;
        let is_deserved = is_over
            || is_superseded
            || !process.is_alive
            || (self.is_gang && process.supervisor.is_some());
        process.was_hit = true;
        self.check(is_deserved, Promise::NoneDiesOfAnother, || format!("p{worker} is killed"));
    }
}
