//! Carries out what the machines ask for, and passes a death on to each of them.

use std::sync::Arc;

use stayput_gpu_objects::ledger::Note;
use stayput_gpu_objects::{Envelope, Hold, ObjectId, ProcessId};
use stayput_scheduler::{Death, DeathCause, QueryId, ToHead, is_supervisor};
use stayput_transports::link::{Peer, Urgency};

use super::{Replier, System, Token};
use crate::proto::faults::Point;
use crate::proto::message::{Ending, Message, WireOutcome};
use crate::proto::{bookings, following, objects};
use crate::shell::command::{Command, Timer};
use crate::shell::proxy_call::ProxyCall;
use crate::shell::proxy_call::task::Worker;
use crate::shell::supervision::{Follower, handle_object};
use crate::shell::turns::note_wake;

impl System {
    /// Handles all that the last event has caused inside this process.
    pub(super) fn settle(&mut self) {
        loop {
            if let Some(action) = self.exchange.objects.poll_action() {
                self.act_for_objects(action);
            } else if let Some(action) = self.following.poll_action() {
                self.act_for_following(action);
            } else if let Some(action) = self.head.bookings.poll_action() {
                self.act_for_bookings(action);
            } else if !self.residents.act(&mut self.exchange) {
                match self.exchange.settle() {
                    Some(message) => {
                        self.handle_message(&self.exchange.runtime.me.clone(), message)
                    }
                    None => return,
                }
            }
        }
    }

    fn act_for_objects(&mut self, action: objects::Action<Arc<ProxyCall>>) {
        use objects::Action::*;
        if !matches!(action, Send(..)) {
            note_wake();
        }
        let exchange = &mut self.exchange;
        match action {
            Send(to, note, urgency) => match exchange.peers.live(to).cloned() {
                Some(peer) if is_supervisor(&peer) => self.tell_supervisor(&peer, note),
                Some(peer) => exchange.send(&peer, Message::Ledger(note), urgency),
                None => {}
            },
            Watch(process) if exchange.peers.live(process).is_some() => {}
            Watch(process) => exchange.wires.tell_head(ToHead::Watch(process)),
            Tell(to, object, value) => {
                if let Some(peer) = exchange.peers.listening(to) {
                    exchange.send_outcome(&peer, object, &value, false);
                }
            }
            TellStored(to, object, len_bytes) => {
                let outcome = WireOutcome::Stored { len_bytes, home: exchange.runtime.me.id };
                self.send_to(to, Message::Finished { object, outcome, refs: None });
            }
            TellRevoked(to, object) => self.send_to(to, Message::Revoked(object)),
            Lease(fetch, value) => self.producer.lease(exchange, fetch, *value),
            SplitMoved { tuple, first, parts } => {
                let (hold, len_bytes, home) = tuple.as_moved().expect("it stands for another");
                // The parts are held only once the queued split is taken, so these queue behind it.
                for (part, slot) in exchange.slot_of(hold).parts(parts).enumerate() {
                    let value = Ok(Arc::new(Envelope::moved(Hold::new(slot), len_bytes, home)));
                    exchange
                        .runtime
                        .submit(Command::Published { object: first.after(part), value });
                }
            }
            Restore(object, parked) => self.pressure.restore(&exchange.runtime, object, parked),
            Expire(members, at) => {
                let ending = Ending::Expiry(at.saturating_sub(exchange.wires.now()));
                members.iter().for_each(|it| exchange.send_ending(&exchange.slot_of(it), ending));
            }
            SetTimer(at, object, ending) => {
                exchange.set_timer(at, Some(object), Timer::Ending(object, ending))
            }
            CancelCall { token, call, upstream } => {
                self.residents
                    .actors
                    .get(token)
                    .inspect(|it| it.host.clone().cancel(call, upstream));
            }
            CancelProxyCall { proxy_call, upstream } => proxy_call.cancel(upstream),
            ForgetProxyCall(proxy_call) => proxy_call.forget(),
            Freed(object) => self.forget(object),
        }
    }

    fn send_to(&mut self, process: ProcessId, message: Message) {
        if let Some(peer) = self.exchange.peers.listening(process) {
            self.exchange.send(&peer, message, Urgency::Now);
        }
    }

    fn forget(&mut self, freed: ObjectId) {
        self.exchange.runtime.traps.pass(Point::Free);
        self.exchange.drop_timers(freed);
        self.relays.forget(freed);
        if let Some(Token::Group) = self.tokens.remove(&freed) {
            self.exchange.runtime.transports.groups().destroy(freed);
        }
        self.residents.actors.handle_freed(freed);
    }

    fn tell_supervisor(&mut self, supervisor: &Peer, note: Note) {
        let runtime = &self.exchange.runtime;
        match note {
            Note::Acquire(_) => {
                let query = QueryId(runtime.next_request());
                self.following.handle_acquire(
                    supervisor.id,
                    Follower::of(runtime, supervisor),
                    query,
                );
            }
            Note::Release(_) => self.following.handle_release(supervisor.id),
            _ => {}
        }
    }

    fn act_for_following(&mut self, action: following::Action<Arc<Follower>>) {
        use following::Action::*;
        let exchange = &mut self.exchange;
        match action {
            Tell(message) => exchange.wires.tell_head(message),
            Fence(predecessor) if exchange.peers.death(predecessor).is_some() => {}
            Fence(predecessor) => {
                let cause = DeathCause::NodeLost("(unnamed)".into());
                exchange.wires.tell_head(ToHead::Watch(predecessor));
                self.handle_death(predecessor, Death { is_reaped: false, ..cause.into() });
            }
            Life { supervisor, follower, serving } => {
                // Watched from now on, so that no call goes to it once its death is known.
                follower.handle_life(serving.filter(|peer| exchange.meet(peer)));
                exchange.objects.handle_note(supervisor, Note::Acquired(handle_object(supervisor)));
            }
            Stuck(follower, why) => follower.handle_stuck(why),
            Refused(follower, error) => follower.fail_waiting(error, false),
            AskLater(query) => {
                exchange.after(2 * exchange.runtime.tick_length(), Timer::FollowAgain(query))
            }
        }
    }

    /// Gives idle workers back, ahead of whatever the head is told next.
    pub(super) fn end_idle_bookings(&mut self) {
        self.head.bookings.handle_other_need();
        while let Some(action) = self.head.bookings.poll_action() {
            self.act_for_bookings(action);
        }
    }

    /// Tells the head how many tasks wait here, if that is news or if it is to hear `again`.
    pub(super) fn tell_blocked(&mut self, again: bool) {
        let count = self.residents.actors.all().take(self.head.blocked.count()).count();
        if let Some(count) = self.head.blocked.news(count, again) {
            self.exchange.wires.tell_head(ToHead::Blocked(count));
        }
    }

    fn act_for_bookings(&mut self, action: bookings::Action<Replier<Worker>, Worker>) {
        use bookings::Action::*;
        let Self { exchange, head, .. } = self;
        match action {
            Tell(message) => exchange.wires.tell_head(message),
            Answer(replier, reply) => drop(replier.send(reply)),
            Ask(it) => head.bookings.handle_asked(it, QueryId(exchange.runtime.next_request())),
            Later(delay, timer) => exchange.after(delay, Timer::Bookings(timer)),
        }
    }

    pub(super) fn handle_death(&mut self, process: ProcessId, death: Death) {
        let exchange = &mut self.exchange;
        let (peer, cause) = (exchange.peers.live(process).cloned(), death.cause.clone());
        if process != exchange.runtime.me.id && exchange.peers.death(process).is_none() {
            self.producer.quarantine(exchange, process);
        }
        if !exchange.peers.handle_death(process, death) {
            return;
        }
        let (runtime, in_good_order) = (exchange.runtime.clone(), cause == DeathCause::Stopped);
        exchange.wires.forget(process);
        self.following.followers().for_each(|follower| follower.handle_closing(process));
        self.following.handle_release(process);
        runtime.transports.groups().handle_death(process, &cause.to_string(), in_good_order);
        runtime.transports.forget(process);
        runtime.journal.lock().forget(process);
        exchange.objects.handle_death(process);
        if !in_good_order && !peer.as_deref().is_some_and(is_supervisor) {
            self.searches.start_all(exchange, process);
        }
        peer.into_iter().for_each(|peer| exchange.fail_waits(&peer));
        self.head.bookings.handle_other_need();
        self.head.spawns.remove(&process).map(|reply| reply.send(Err(cause)));
        self.residents.actors.handle_death(process);
    }
}
