//! Hands each message, request, command, timer and piece of the head's news to its part.

use std::sync::Arc;
use std::time::Duration;

use stayput_gpu_objects::ObjectId;
use stayput_gpu_objects::ledger::Note;
use stayput_scheduler::{DeathCause, FromHead, QueryId, ToHead};
use stayput_transports::link::{Peer, Urgency};

use super::report::Report;
use super::{State, System, Token};
use crate::Error;
use crate::proto::faults::Point;
use crate::proto::incarnation::Incarnation;
use crate::proto::message::Message;
use crate::proto::objects::Origin;
use crate::proto::request::{self, Received};
use crate::shell::command::{Command, Timer};
use crate::shell::exchange::Outgoing;
use crate::shell::producer::reply_later;
use crate::shell::proxy_call::results;
use crate::shell::proxy_call::task::Worker;
use crate::shell::slot::Slot;
use crate::shell::spill::Relief;
use crate::shell::turns::note_wake;
use crate::shell::{copy_search, fetch, groups, service};

/// How long a kill waits for the keepers of the refs that its victim has sent here. One may be frozen.
const KILL_PATIENCE: Duration = Duration::from_secs(1);

impl System {
    pub(super) fn handle_message(&mut self, from: &Arc<Peer>, message: Message) {
        if !matches!(message, Message::Finished { refs: None, .. }) {
            note_wake();
        }
        let exchange = &mut self.exchange;
        match message {
            Message::Construct { sequence, options, arguments, refs } => {
                let token = ObjectId::new(from.id, sequence);
                let arguments = exchange.take_arguments(from, token, arguments, refs);
                self.residents.take_construct(exchange, (from, token), *options, arguments);
                exchange.objects.handle_arrival(token);
                // A new task may join a wait that an earlier one has left behind.
                self.tell_blocked(true);
            }
            Message::Call { sequence, header, will_ask, arguments, refs } => {
                exchange.runtime.traps.pass(Point::Call);
                let object = ObjectId::new(from.id, sequence);
                let arguments = exchange.take_arguments(from, object, arguments, refs);
                self.residents.take_call(exchange, (from, object), header, will_ask, arguments);
                exchange.objects.handle_arrival(object);
            }
            Message::Split { tuple, sequence, parts } => {
                let (first, made_by) =
                    (ObjectId::new(from.id, sequence), Report(self).made_by(tuple));
                self.exchange.objects.handle_split(tuple, first, parts, &made_by);
            }
            Message::Subscribe(object) => exchange.objects.handle_wait(object, from.id, None),
            Message::Finished { object, outcome, refs } => {
                exchange.take_outcome(from, object, outcome, refs)
            }
            Message::Ledger(note @ Note::Acquire(object)) => {
                exchange.runtime.traps.pass(Point::Acquire);
                exchange.objects.handle_note(from.id, note);
                results::share(exchange, from, object);
            }
            Message::Ledger(note) => {
                if let Note::Release(_) = note {
                    exchange.runtime.traps.pass(Point::Release);
                }
                exchange.objects.handle_note(from.id, note);
            }
            Message::Introduce(borrower) => {
                exchange.meet(&borrower);
                exchange.objects.handle_note(from.id, Note::Introduce(borrower.id));
            }
            Message::Probe => {}
            Message::Unwatch(id) => self.residents.actors.handle_unwatch((from.id, id)),
            Message::Closing => {
                self.following.followers().for_each(|it| it.handle_closing(from.id))
            }
            Message::Spare(object, refs) => {
                let spares = exchange.adopt(from, refs);
                exchange
                    .slot(object)
                    .inspect(|it| spares.into_iter().for_each(|s| it.add_spare(s)));
            }
            Message::End(object, ending) => {
                exchange.objects.handle_ending(object, ending, exchange.wires.now())
            }
            Message::Revoked(object) => {
                exchange.slot(object).inspect(|slot| slot.revoke(Error::Revoked { object }));
            }
            Message::Request(id, request, refs) => {
                let refs = exchange.adopt(from, refs);
                self.handle_request(request.received(from.clone(), id), refs);
            }
            Message::Reply(id, reply, refs) => {
                let slots = exchange.adopt(from, refs);
                exchange.take_answer(id, reply.map(|reply| (reply, slots)));
            }
            Message::Close { fetch, landed } => {
                if let Some(object) =
                    self.producer.close(&exchange.runtime, (from.id, fetch), landed)
                {
                    exchange.objects.handle_close(object, (from.id, fetch));
                    self.relays.broadcasts.handle_close(object, from.id);
                }
            }
            Message::Note { note, pushed, refs } => {
                groups::take_note(exchange, from, *note, pushed, refs)
            }
        }
    }

    fn handle_request(&mut self, request: Received, mut refs: Vec<Arc<Slot>>) {
        use request::*;
        let Self { exchange, producer, residents, relays, .. } = self;
        let runtime = exchange.runtime.clone();
        match request {
            Received::Fetch(Fetch { object, routes }, asker) => {
                producer.leases.handle_fetch((asker.peer.id, asker.id), object, routes);
                exchange.objects.handle_wait(object, asker.peer.id, Some(asker.id));
            }
            Received::Describe(Describe { fetch, route }, asker) => {
                let mut outgoing = Vec::new();
                let offer = producer.offer(exchange, (asker.peer.id, fetch), route, &mut outgoing);
                exchange.reply_with(asker, offer, outgoing);
            }
            Received::Prepare(Prepare { fetch, transfer }, asker) => producer.start_work(
                &runtime,
                ((asker.peer.id, fetch), transfer),
                asker,
                |it| async move { it.path.prepare(it.id, &it.sources).await },
            ),
            Received::Transmit(Transmit { fetch, transfer }, asker) => producer.start_work(
                &runtime,
                ((asker.peer.id, fetch), transfer),
                asker,
                |it| async move { it.path.send(it.id, &it.sources).await },
            ),
            Received::Probe(Probe { transport, is_asked, contact }, asker) => {
                let consumer = asker.peer.id;
                reply_later(&exchange.runtime, asker, async move {
                    runtime.transports.answer_probe(consumer, &transport, is_asked, contact).await
                });
            }
            Received::Check(Check { transport }, asker) => {
                let check = async move { runtime.transports.check(&transport).await };
                reply_later(&exchange.runtime, asker, check);
            }
            Received::ForcedTransport(_, asker) => {
                exchange.reply(asker, runtime.config.transport.clone())
            }

            Received::Derive(derive, asker) => service::derive(exchange, derive, asker),
            Received::Pin(Pin { object, supervisor, is_pinned: false }, asker) => {
                exchange.objects.handle_note(supervisor.id, Note::Release(object));
                exchange.reply(asker, ());
            }
            Received::Pin(Pin { object, supervisor, .. }, asker) => {
                exchange.meet(&supervisor);
                exchange.objects.holds().handle_pin(object, supervisor.id);
                exchange.reply(asker, ());
            }
            Received::Replicate(_, asker) => exchange.runtime.spawn(async move {
                let value = fetch::value(&refs.remove(0), None).await;
                runtime
                    .reply_with_ref(asker, value.map(|it| Slot::publish_shared(&runtime, Ok(it))));
            }),
            Received::GiveCopy(GiveCopy { object }, asker) => {
                copy_search::give_copy(exchange, object, asker)
            }
            Received::Rebuild(rebuild, asker) => {
                let rebuilding = results::rebuild(exchange, rebuild);
                exchange.reply(asker, rebuilding);
            }
            Received::Yield(item, asker) => runtime.streams.take_item(item, refs.remove(0), asker),

            Received::Join(join, asker) => relays.join(
                exchange,
                producer.leases.object((asker.peer.id, join.fetch)),
                join,
                asker,
            ),
            Received::Company(Company { fetch }, asker) => {
                if let Some(object) = producer.leases.object((asker.peer.id, fetch)) {
                    relays.await_company(exchange, object, asker);
                }
            }
            Received::GiveRelay(GiveRelay { object }, asker) => {
                relays.give_relay(exchange, object, asker)
            }
            Received::Chunk(chunk, asker) => relays.give_chunk(exchange, chunk, asker),

            Received::Form(Form { formation }, asker) => {
                let token = groups::form_on_request(&runtime, *formation, asker);
                self.tokens.extend(token.map(|token| (token, Token::Group)));
            }
            Received::Leave(Leave { group }, asker) => {
                runtime.transports.groups().destroy(group);
                exchange.reply(asker, ());
            }
            Received::DefaultGroup(_, asker) => {
                exchange.reply(asker, runtime.transports.groups().default_group())
            }

            Received::Attach(attach, asker) => residents.attach(exchange, attach, asker),
            Received::Detach(Detach { actor }, asker) => {
                residents.detach(exchange, actor);
                exchange.reply(asker, ());
            }
            Received::StopCalling(StopCalling { supervisor }, asker) => {
                self.following.get(supervisor).inspect(|it| it.stop_calling(asker.peer.clone()));
                // Through the queue, behind the calls that are in it.
                runtime.reply(asker, Ok(()), Vec::new());
            }
            Received::Kill(Kill { actor }, asker) => {
                residents.actors.handle_crash(actor, DeathCause::Killed);
                while residents.act(exchange) {}
                exchange.reply(asker, ());
            }
            Received::Stop(Stop { actor }, asker) => {
                residents.actors.handle_watch(actor, (asker.peer.id, asker.id));
                residents.actors.handle_stop(actor);
            }
            Received::Outlive(Outlive { actor }, asker) => {
                let token = residents.token_of(actor);
                residents.actors.handle_watch(token, (asker.peer.id, asker.id));
            }

            Received::Ping(_, asker) => exchange.reply(asker, ()),
            Received::Stats(_, asker) => {
                let stats = Report(self).stats();
                self.exchange.reply(asker, Box::new(stats));
            }
            Received::Inspect(Inspect { wanted }, asker) => {
                let inspection = Report(self).inspect(&wanted);
                self.exchange.reply(asker, Box::new(inspection));
            }
            Received::Explain(Explain { object }, asker) => {
                let explained = Report(self).explain(object);
                self.exchange.reply(asker, explained);
            }
            Received::Stack(Stack { call }, asker) => {
                let thread = Report(self).running().find(|it| it.0 == call).map(|it| it.2);
                drop(runtime.clone().blocking(move || {
                    runtime.reply(asker, Ok(thread.map_or(Vec::new(), |it| it.stack())), Vec::new())
                }));
            }
            Received::Trap(Trap { point, effect }, asker) => {
                runtime.traps.set(point, effect);
                exchange.reply(asker, ());
            }
            Received::Impair(Impair { from, impairment, duration }, asker) => {
                exchange.wires.impair(from, impairment, duration);
                exchange.reply(asker, ());
            }
        }
    }

    pub(super) fn handle_command(&mut self, command: Command) {
        if !matches!(command, Command::Call { .. } | Command::Dropped { chained: None, .. }) {
            note_wake();
        }
        if let Command::Spawn { .. } | Command::Query { .. } = command {
            self.end_idle_bookings();
        }
        let Self { exchange, residents, head, .. } = self;
        match command {
            Command::Construct { object, options, arguments, promise } => {
                let sequence = object.sequence();
                let message =
                    |arguments, refs| Message::Construct { sequence, options, arguments, refs };
                exchange.send_call(object, arguments, promise, message);
            }
            Command::Call { object, header, arguments, promise } => {
                let (sequence, will_ask) = (object.sequence(), promise.will_ask());
                let message =
                    |arguments, refs| Message::Call { sequence, header, will_ask, arguments, refs };
                exchange.send_call(object, arguments, promise, message);
            }
            Command::ProxyCall { object, proxy_call } => {
                exchange.objects.handle_own_birth(object);
                exchange.objects.handle_origin(object, Origin::ProxyCall(proxy_call));
            }
            Command::Attempted(object, attempt) => results::take_attempt(exchange, object, attempt),
            Command::Publish { object, value } => exchange.publish(object, value.map_err(|it| *it)),
            Command::Published { object, value } => {
                results::take_value(exchange, object, value.map_err(|it| *it))
            }
            Command::Split { keeper, tuple, first, parts } => {
                let holds = exchange.objects.holds();
                (0..parts).for_each(|part| holds.handle_first_hold(first.after(part), keeper.id));
                let split = Message::Split { tuple, sequence: first.sequence(), parts };
                exchange.send(&keeper, split, Urgency::Now);
            }
            Command::Subscribe { object, promise } => exchange.subscribe(object, promise),
            Command::Hold(slot) => exchange.count_covered(&slot),
            Command::Dropped { object, .. } => {
                self.pressure.note_dropped(object);
                exchange.drop_slot(object);
            }
            Command::End(slot, ending) => exchange.send_ending(&slot, ending),
            Command::CopySearch(slot, reply) => self.searches.await_copy(exchange, slot, reply),
            Command::Searched(object) => self.searches.end(object),
            Command::ReaderEnded(reader) => self.producer.leases.handle_end(reader),

            Command::Cached(object, slot) => self.pressure.note_cached(object, slot),
            Command::Relieve { device, len_bytes, may_spill, reply } => {
                let _ = reply.send(match self.pressure.evict(exchange, device, len_bytes) {
                    true => Relief::Evicted,
                    false if may_spill => {
                        Relief::Spill(exchange.objects.victims(device, len_bytes))
                    }
                    false => Relief::Spill(Vec::new()),
                });
            }
            Command::Spilled(victim, _done) => exchange.objects.handle_spilled(*victim),
            Command::Restored { object, value, is_overdrawn } => {
                exchange.objects.handle_restored(object, value.map_err(|it| *it), is_overdrawn)
            }
            Command::Holders { subject, answer } => answer(Report(self).holders(subject)),

            Command::Ask(ask) => exchange.ask(ask),
            Command::Withdraw { id, leases_from, landed } => {
                exchange.withdraw(id);
                if let Some(producer) = leases_from {
                    exchange.send(&producer, Message::Close { fetch: id, landed }, Urgency::Lazy);
                }
            }
            Command::Reply { to, id, reply, refs } => {
                exchange.send_reply(&to, id, reply, refs.into_iter().map(Outgoing::Lent).collect())
            }
            Command::Note { to, note, attachment } => {
                groups::send_note(exchange, &self.producer, &to, note, attachment)
            }
            Command::Watch(members) => groups::watch(exchange, &members),

            Command::Head(message) => exchange.wires.tell_head(message),
            Command::Spawn { id, spec, reply } => {
                head.spawns.insert(id, reply);
                exchange.wires.tell_head(ToHead::Spawn(id, spec));
            }
            Command::Kill(process) if exchange.objects.ledger().owes(process) => {
                head.kills.push(process);
                exchange.after(KILL_PATIENCE, Timer::Kill(process));
            }
            Command::Kill(process) => exchange.wires.tell_head(ToHead::Kill(process)),
            Command::Query { id, query, reply } => {
                head.queries.insert(id, reply);
                exchange.wires.tell_head(ToHead::Ask(id, query));
            }
            Command::EndQuery(id) => {
                head.queries.remove(&id);
                exchange.wires.tell_head(ToHead::End(id));
            }
            Command::Book { ticket, want, reply } => {
                head.bookings.handle_want(ticket, *want, reply, exchange.wires.now())
            }
            Command::Unbook { ticket, fit } => {
                head.bookings.handle_end(ticket, fit, exchange.wires.now())
            }
            Command::Tie { token, query } => {
                self.tokens.insert(token, Token::Query { _open: query });
            }
            Command::Blocked(call, begins) => {
                head.blocked.note(call, begins);
                self.tell_blocked(false);
            }

            Command::Ready { spawner, main } => residents.open(spawner, main),
            Command::Finish { actor, object, caller, value } => {
                residents.finish_call(exchange, (actor, object), &caller, value.map_err(|it| *it))
            }
            Command::HandedOver => {
                residents.incarnation().into_iter().for_each(Incarnation::handle_retirement)
            }
            Command::EndPacked(actor, cause) => residents.actors.handle_crash(actor, cause),
            Command::Stopping => residents.actors.handle_stopping(),
            Command::Stopped(actor, failure) => residents.actors.handle_stopped(actor, failure),
            Command::Retire(cause) => self.retire(cause),

            Command::After(delay, timer) => exchange.after(delay, timer),
            Command::Timer(timer) => self.handle_timer(timer),
            Command::Run(task) => drop(task.run()),
            Command::Shutdown => self.state = State::ShutDown,
        }
    }

    fn handle_timer(&mut self, timer: Timer) {
        let exchange = &mut self.exchange;
        match timer {
            Timer::Tick => exchange.tick(),
            Timer::Ending(object, ending) => exchange.objects.handle_due(object, ending),
            Timer::Overdue(object, deadline) => exchange.fail_overdue(object, deadline),
            Timer::Kill(process) => {
                let due = self.head.kills.extract_if(.., |it| *it == process);
                due.for_each(|process| exchange.wires.tell_head(ToHead::Kill(process)));
            }
            Timer::FollowAgain(refused) => {
                self.following.handle_retry(refused, QueryId(exchange.runtime.next_request()))
            }
            Timer::Bookings(timer) => self.head.bookings.handle_timer(timer, exchange.wires.now()),
            Timer::Span => {
                self.residents.incarnation().into_iter().for_each(Incarnation::handle_span)
            }
            Timer::Progress => self.residents.check_progress(),
            Timer::Pass(point) => exchange.runtime.traps.pass(point),
            Timer::Wake(waker) => drop(waker),
            Timer::GraceOver => self.state = State::ShutDown,
        }
    }

    pub(super) fn handle_news(&mut self, news: FromHead) {
        let Self { exchange, residents, head, .. } = self;
        match news {
            FromHead::Started(peer) => {
                drop(head.spawns.remove(&peer.id).map(|it| it.send(Ok(peer))))
            }
            FromHead::Died(process, death) => self.handle_death(process, death),
            FromHead::Reply(id, reply) if self.following.has_asked(id) => {
                self.following.handle_reply(id, reply)
            }
            FromHead::Reply(id, reply) if head.bookings.has_asked(id) => {
                head.bookings.handle_reply(id, reply.and_then(Worker::booked), exchange.wires.now())
            }
            FromHead::Reply(id, reply) if head.bookings.has_asked_leave(id) => {
                head.bookings.handle_leave(id, reply.is_ok(), exchange.wires.now())
            }
            FromHead::Reply(id, reply) => drop(head.queries.remove(&id).map(|it| it.send(reply))),
            FromHead::Incarnate(orders) => residents.incarnate(&exchange.runtime, *orders),
            FromHead::Assemble(members) => residents.assemble(&exchange.runtime, members),
            FromHead::Retire => match residents.incarnation() {
                Some(incarnation) => incarnation.handle_retirement(),
                None => residents.actors.handle_let_go(),
            },
            FromHead::HandOver(callers) => residents.hand_over(&exchange.runtime, callers),
            FromHead::JobEnded => residents.actors.handle_job_end(),
            FromHead::RunHooks => residents.actors.handle_hooks(),
            // The session takes these.
            FromHead::Output(..) | FromHead::Killed | FromHead::Finished | FromHead::CutShort => {}
        }
    }
}
