//! This process's dealings with others: its messages, its waits and its timers. `refs.rs` adds the
//! refs and values that those carry.

mod refs;

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

pub use refs::Outgoing;
use rustc_hash::FxHashMap;
use stayput_gpu_objects::{ObjectId, ProcessId};
use stayput_scheduler::{ToHead, is_supervisor};
use stayput_transports::link::{Peer, Urgency};
use tokio::sync::oneshot;

use super::command::{Answer, Ask, Command, Timer};
use super::io::Wires;
use super::proxy_call::ProxyCall;
use super::runtime::Runtime;
use super::slot::{Outcome, Promise, Slot};
use super::supervision::Follower;
use crate::proto::calls::{self, Calls};
use crate::proto::message::Message;
use crate::proto::objects::Objects;
use crate::proto::outbox::{self, Outbox, Wait};
use crate::proto::peers::{self, Met, Peers};
use crate::proto::request::{AnyReply, AnyRequest, Asker, Ping, Request, RequestId};
use crate::proto::timers::{Time, Timers};
use crate::{Error, Result};

/// What waits for the reply to a request.
enum Waiter {
    Asker(oneshot::Sender<Result<Answer>>),
    Outbox(Wait),
}

pub struct Exchange {
    pub runtime: Runtime,
    pub wires: Box<dyn Wires>,
    pub peers: Peers,
    pub objects: Objects<Arc<ProxyCall>>,
    calls: Calls<Promise, Waiter>,
    outbox: Outbox,
    /// Messages to this process itself.
    loopback: VecDeque<Message>,
    /// The slots of the objects whose refs have crossed the link, and so may come again.
    slots: FxHashMap<ObjectId, Weak<Slot>>,
    /// An object's timers last while it is kept or waited for here.
    timers: Timers<ObjectId, Timer>,
    /// When the control thread will look at those.
    alarm: Option<Time>,
    is_ticking: bool,
}

impl Exchange {
    pub fn new(runtime: Runtime, wires: Box<dyn Wires>) -> Self {
        let (calls, loopback, slots, timers, alarm, is_ticking) = Default::default();
        Self {
            peers: Peers::new(runtime.me.clone()),
            objects: Objects::new(runtime.me.clone()),
            outbox: Outbox::new(runtime.me.id),
            runtime,
            wires,
            calls,
            loopback,
            slots,
            timers,
            alarm,
            is_ticking,
        }
    }

    /// Does what its own machines ask for. It gives a message that this process has sent itself.
    #[inline]
    pub fn settle(&mut self) -> Option<Message> {
        loop {
            if let Some(action) = self.calls.poll_action() {
                match action {
                    calls::Action::Lose(promise, error) => {
                        promise.keep(Outcome::Unheard(Box::new(error)))
                    }
                    calls::Action::Fail(waiter, error) => self.wake(waiter, Err(error)),
                }
            } else if let Some(action) = self.peers.poll_action() {
                self.act_for_peers(action);
            } else {
                return self.loopback.pop_front();
            }
        }
    }

    fn act_for_peers(&mut self, action: peers::Action) {
        match action {
            peers::Action::Probe(peer) => self.send(&peer, Message::Probe, Urgency::Now),
            peers::Action::Redial(process) => self.wires.redial(process),
            peers::Action::GiveUp(peer) => {
                self.calls.handle_silence(peer.id, &self.unreachable(&peer, true))
            }
            peers::Action::Forgive(process) => self.runtime.transports.forgive(process),
            peers::Action::Forget(process) => self.objects.holds().forget_death(process),
        }
    }

    pub fn holds_nothing_back(&self) -> bool {
        self.outbox.holds_nothing_back()
    }

    /// Starts watching a process. False if it is known to be dead.
    #[inline]
    pub fn meet(&mut self, peer: &Arc<Peer>) -> bool {
        match self.peers.handle_meeting(peer) {
            Met::Known => {}
            Met::New => {
                self.runtime.transports.meet(peer.id);
                self.wires.tell_head(ToHead::Watch(peer.id));
            }
            Met::Dead => {
                self.end_following(peer);
                return false;
            }
        }
        true
    }

    /// `peer` has just died.
    pub fn fail_waits(&mut self, peer: &Peer) {
        self.end_following(peer);
        self.calls.handle_death(peer.id, &self.peers.died(peer, true));
    }

    fn end_following(&self, dead: &Peer) {
        if is_supervisor(dead) {
            Follower::of(&self.runtime, dead).fail_waiting(self.peers.died(dead, false), true);
        }
    }

    /// Fails if `peer` is dead, or has been given up and not heard since.
    fn reach(&mut self, peer: &Arc<Peer>, may_have_run: bool) -> Result<()> {
        if !self.meet(peer) {
            return Err(self.peers.died(peer, may_have_run));
        }
        if self.peers.has_given_up(peer.id) {
            self.peers.handle_heard(peer.id, self.wires.heard(peer.id));
        }
        match self.peers.has_given_up(peer.id) {
            true => Err(self.unreachable(peer, may_have_run)),
            false => Ok(()),
        }
    }

    fn unreachable(&self, peer: &Peer, may_have_run: bool) -> Error {
        let was_ever_heard = self.wires.heard(peer.id) > 0;
        self.peers.unreachable(peer, was_ever_heard, self.runtime.detection(), may_have_run)
    }

    /// Nothing is sent to a process that is known to be dead.
    pub fn send(&mut self, to: &Arc<Peer>, message: Message, urgency: Urgency) {
        if to.id == self.runtime.me.id {
            self.loopback.push_back(message);
        } else if self.meet(to) {
            match self.outbox.handle_message(to, message, |it| self.wires.has_delivered(it)) {
                Some(message) => self.wires.send(to, &message, urgency),
                None => self.act_for_outbox(),
            }
        }
    }

    fn act_for_outbox(&mut self) {
        while let Some(action) = self.outbox.poll_action() {
            match action {
                outbox::Action::Ping(keeper, wait) => {
                    let id = RequestId(self.runtime.next_request());
                    let ping = Some((Box::new(Ping {}.into()), Vec::new()));
                    self.request(&keeper, id, ping, false, Waiter::Outbox(wait));
                }
                outbox::Action::Send(to, message) if self.peers.live(to.id).is_some() => {
                    self.wires.send(&to, &message, Urgency::Now)
                }
                outbox::Action::Send(..) => {}
            }
        }
    }

    pub fn ask(&mut self, Ask { to, id, request, refs, is_patient, reply }: Ask) {
        self.request(&to, id, request.map(|it| (it, refs)), is_patient, Waiter::Asker(reply));
    }

    fn request(
        &mut self,
        to: &Arc<Peer>,
        id: RequestId,
        request: Option<(Box<AnyRequest>, Vec<Arc<Slot>>)>,
        is_patient: bool,
        waiter: Waiter,
    ) {
        let reached = (to.id, self.reach(to, true));
        if self.calls.handle_request(id, reached, is_patient, waiter)
            && let Some((request, refs)) = request
        {
            let refs = self.lend(to, refs.into_iter().map(Outgoing::Lent).collect());
            self.send(to, Message::Request(id, request, refs), Urgency::Now);
        }
    }

    pub fn withdraw(&mut self, id: RequestId) {
        if let Some(peer) = self.calls.handle_withdrawal(id).and_then(|it| self.peers.listening(it))
        {
            self.send(&peer, Message::Unwatch(id), Urgency::Now);
        }
    }

    pub fn take_answer(&mut self, id: RequestId, answer: Result<Answer>) {
        if let Some(waiter) = self.calls.handle_reply(id) {
            self.wake(waiter, answer);
        }
    }

    fn wake(&mut self, waiter: Waiter, answer: Result<Answer>) {
        match waiter {
            Waiter::Asker(reply) => drop(reply.send(answer)),
            Waiter::Outbox(wait) => {
                self.outbox.handle_pong(wait);
                self.act_for_outbox();
            }
        }
    }

    pub fn reply<R: Request>(&mut self, to: Asker<R>, reply: R::Reply) {
        self.reply_with(to, reply, Vec::new());
    }

    pub fn reply_with<R: Request>(&mut self, to: Asker<R>, reply: R::Reply, refs: Vec<Outgoing>) {
        self.send_reply(&to.peer, to.id, Box::new(Ok(R::wrap(reply))), refs);
    }

    pub fn refuse<R>(&mut self, to: Asker<R>, error: Error) {
        self.send_reply(&to.peer, to.id, Box::new(Err(error)), Vec::new());
    }

    pub fn send_reply(
        &mut self,
        to: &Arc<Peer>,
        id: RequestId,
        reply: Box<Result<AnyReply>>,
        refs: Vec<Outgoing>,
    ) {
        if self.meet(to) {
            let refs = self.lend(to, refs);
            self.send(to, Message::Reply(id, reply, refs), Urgency::Now);
        }
    }

    pub fn after(&mut self, delay: Duration, timer: Timer) {
        self.set_timer(self.wires.now().saturating_add(delay), None, timer);
    }

    pub fn set_timer(&mut self, at: Time, owner: Option<ObjectId>, timer: Timer) {
        self.timers.handle_timer(at, owner, timer);
        if self.alarm.is_none_or(|alarm| at < alarm) {
            self.alarm = Some(at);
            self.runtime.wake_control();
        }
    }

    pub fn drop_timers(&mut self, object: ObjectId) {
        let is_open =
            |it: &Self| it.objects.ledger().keeps(object) || it.calls.call(object).is_some();
        if self.timers.has_owned() && !is_open(self) {
            self.timers.handle_cancel(object);
        }
    }

    /// Each timer that is due takes its place among the commands.
    pub fn fire_timers(&mut self) {
        let now = self.wires.now();
        while let Some(timer) = self.timers.poll_due(now) {
            self.runtime.submit(Command::Timer(timer));
        }
    }

    /// When to [fire](Self::fire_timers) them next. An earlier timer wakes the control thread.
    pub fn set_alarm(&mut self) -> Option<Time> {
        self.alarm = self.timers.earliest();
        self.alarm
    }

    /// The clock runs only while something is waited for.
    pub fn keep_ticking(&mut self) {
        let is_idle = |it: &Self| it.calls.is_idle() && it.objects.is_idle() && it.peers.is_idle();
        if !self.is_ticking && !is_idle(self) {
            self.is_ticking = true;
            self.after(self.runtime.tick_length(), Timer::Tick);
        }
    }

    /// A process that is itself frozen gets no ticks, and so blames nobody when it wakes.
    pub fn tick(&mut self) {
        self.is_ticking = false;
        self.peers
            .handle_tick(self.calls.awaited(), |process: ProcessId| self.wires.heard(process));
        self.objects.handle_tick();
    }
}
