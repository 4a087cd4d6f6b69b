//! Hands each message and each command to its handler.

use std::sync::Arc;

use stayput_gpu_objects::ObjectId;
use stayput_gpu_objects::ledger::Note;
use stayput_scheduler::{ToHead, is_guardian};
use stayput_transports::link::{Peer, Urgency};

use super::holds::Outgoing;
use super::{Command, System, Token, report};
use crate::chaos::Point;
use crate::protocol::Message;

impl System {
    pub(super) fn handle_message(&mut self, from: &Arc<Peer>, message: Message) {
        match message {
            Message::Construct { sequence, options, arguments, refs } => {
                let (token, arguments) = self.take_arguments(from, sequence, arguments, refs);
                self.take_construct(from, token, *options, arguments);
            }
            Message::Call { sequence, header, will_ask, arguments, refs } => {
                self.runtime.traps.pass(Point::Call);
                let (object, arguments) = self.take_arguments(from, sequence, arguments, refs);
                self.take_call(from, object, header, will_ask, arguments);
            }
            Message::Split { tuple, sequence, parts } => {
                self.take_split(tuple, ObjectId::new(from.id, sequence), parts)
            }
            Message::Subscribe(object) => self.await_object(object, from.id, None),
            Message::Finished { object, outcome, refs } => {
                self.take_outcome(from, object, outcome, refs)
            }
            Message::Ledger(note @ Note::Acquire(object)) => {
                self.runtime.traps.pass(Point::Acquire);
                self.ledger.handle_note(from.id, note);
                self.share(from, object);
            }
            Message::Ledger(note) => {
                if let Note::Release(object) = note {
                    self.runtime.traps.pass(Point::Release);
                    self.note_release(object);
                }
                self.ledger.handle_note(from.id, note);
            }
            Message::Introduce(borrower) => {
                let _ = self.meet(&borrower);
                self.ledger.handle_note(from.id, Note::Introduce(borrower.id));
            }
            Message::Probe => {}
            Message::Unwatch(id) => self.actors.mourners.withdraw(from.id, id),
            Message::Closing => self.following.close(from.id),
            Message::Spare(object, refs) => self.take_spare(from, object, refs),
            Message::End(object, ending) => self.take_ending(object, ending),
            Message::Revoked(object) => self.take_revocation(object),
            Message::Request(id, request, refs) => {
                let refs = self.adopt(from, refs);
                self.handle_request(request.received(from.clone(), id), refs);
            }
            Message::Reply(id, reply, refs) => {
                let slots = self.adopt(from, refs);
                self.answer(id, reply.map(|reply| (reply, slots)));
            }
            Message::Close { fetch, landed } => self.close_fetch(from.id, fetch, landed),
            Message::Note { note, pushed, refs } => self.take_note(from, *note, pushed, refs),
        }
    }

    pub(super) fn handle_command(&mut self, command: Command) {
        match command {
            Command::Construct { object, options, arguments, promise } => {
                let sequence = object.sequence();
                let message =
                    |arguments, refs| Message::Construct { sequence, options, arguments, refs };
                self.send_call(object, arguments, promise, message);
            }
            Command::Call { object, header, arguments, promise } => {
                let (sequence, will_ask) = (object.sequence(), promise.will_ask());
                let message =
                    |arguments, refs| Message::Call { sequence, header, will_ask, arguments, refs };
                self.send_call(object, arguments, promise, message);
            }
            Command::Errand { object, errand } => {
                self.ledger.handle_first_hold(object, self.runtime.me.id);
                self.ledger.handle_birth(object, self.runtime.me.id);
                self.origins.insert(object, report::Origin::Errand(errand));
            }
            Command::Attempted(object, attempt) => self.take_attempt(object, attempt),
            Command::Publish { object, value } => self.publish(object, value),
            Command::Published { object, value } => self.take_published(object, value),
            Command::Split { keeper, tuple, first, parts } => {
                (0..parts)
                    .for_each(|part| self.ledger.handle_first_hold(first.after(part), keeper.id));
                self.send(
                    &keeper,
                    Message::Split { tuple, sequence: first.sequence(), parts },
                    Urgency::Now,
                );
            }
            Command::Subscribe { object, promise } => self.subscribe(object, promise),
            Command::Dropped { object, .. } => self.drop_slot(object),
            Command::Cached(object, slot) => drop(self.pressure.cached.insert(object, slot)),
            Command::Relieve { device, len_bytes, may_spill, reply } => {
                let _ = reply.send(self.relieve(device, len_bytes, may_spill));
            }
            Command::Spilled(victim, _done) => {
                self.store.park(victim.object, victim.used, victim.parked)
            }
            Command::Restored { object, value, is_overdrawn } => {
                self.take_restored(object, value, is_overdrawn)
            }
            Command::Hold(slot) => self.count_covered(&slot),
            Command::End(slot, ending) => self.send_ending(&slot, ending),
            Command::EndNow { object, ending, tries } => self.end_now(object, ending, tries),
            Command::Overdue(object, deadline) => self.fail_overdue(object, deadline),
            Command::Salvage(slot, reply) => self.salvage(slot, reply),
            Command::Searched(object) => drop(self.searches.remove(&object)),
            Command::ReaderEnded(reader) => drop(self.departed.remove(&reader)),
            Command::Delivered { to, wait } => self.send_held(to, wait),
            Command::Pass(point) => self.runtime.traps.pass(point),
            Command::Tick => self.handle_tick(),
            Command::FollowAgain(guardian, refused) => self.follow_again(guardian, refused),
            Command::StopIfQuiet { calls, spans } => self.stop_if_quiet(Some(calls), spans),
            Command::Ask(ask) => self.ask(ask),
            Command::Withdraw { id, leases_from, landed } => {
                if let (None, Some((keeper, _))) =
                    (self.asked.remove(&id), self.mourning.remove(&id))
                    && !is_guardian(&keeper)
                {
                    self.send(&keeper, Message::Unwatch(id), Urgency::Now);
                }
                if let Some(producer) = leases_from {
                    self.send(&producer, Message::Close { fetch: id, landed }, Urgency::Lazy);
                }
            }
            Command::Reply { to, id, reply, refs } => {
                self.send_reply(&to, id, reply, refs.into_iter().map(Outgoing::Lent).collect())
            }
            Command::Note { to, note, parcel } => self.send_note(&to, note, parcel),
            Command::Watch(members) => self.watch_members(&members),
            Command::Holders { subject, answer } => answer(self.holders(subject)),
            Command::Spawn { id, spec, reply } => {
                self.peers.starting.insert(id, reply);
                self.head.send(ToHead::Spawn(id, spec));
            }
            Command::Head(message) => self.head.send(message),
            Command::Kill { process, tries } => self.kill(process, tries),
            Command::Query { id, query, reply } => {
                self.queries.insert(id, reply);
                self.head.send(ToHead::Ask(id, query));
            }
            Command::EndQuery(id) => {
                self.queries.remove(&id);
                self.head.send(ToHead::End(id));
            }
            Command::Tie { token, query } => {
                drop(self.tokens.insert(token, Token::Query { _open: query }))
            }
            Command::Blocked(is_blocked) => {
                self.waits = if is_blocked { self.waits + 1 } else { self.waits - 1 };
                if self.waits == usize::from(is_blocked) {
                    self.head.send(ToHead::Blocked(is_blocked));
                }
            }
            Command::Advise(advice) => self.head.send(ToHead::Advise(advice)),
            Command::Ready { spawner, main } => self.open_for_actors(spawner, main),
            Command::Finish { actor, object, caller, value } => {
                self.finish_call(actor, object, &caller, value.map_err(|error| *error))
            }
            Command::EndPacked(actor, cause) => self.end_packed(actor, cause),
            Command::Stopping => self.note_stopping(),
            Command::Stopped(actor, failure) => self.note_stopped(actor, failure),
            Command::Retire(cause) => self.retire(cause),
            Command::Run(task) => drop(task.run()),
            Command::Shutdown => self.shut_down = true,
        }
    }
}
