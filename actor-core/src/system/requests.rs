//! Hands each request to its handler, and sends the replies.

use std::sync::Arc;

use stayput_scheduler::DeathCause;
use stayput_transports::link::{Peer, Urgency};
use tokio_util::task::AbortOnDropHandle;

use super::System;
use super::holds::Outgoing;
use crate::Result;
use crate::error::bounded;
use crate::protocol::Message;
use crate::request::{self, AnyReply, Asker, OneRef, Received, Request, RequestId};
use crate::slot::Slot;

impl System {
    pub(super) fn handle_request(&mut self, request: Received, mut refs: Vec<Arc<Slot>>) {
        use request::*;
        match request {
            Received::Fetch(fetch, asker) => self.open_fetch(fetch, asker),
            Received::Describe(describe, asker) => self.describe_again(describe, asker),
            Received::Prepare(prepare, asker) => self.prepare(prepare, asker),
            Received::Transmit(transmit, asker) => self.transmit(transmit, asker),
            Received::Probe(Probe { transport, is_asked, contact }, asker) => {
                let (runtime, consumer) = (self.runtime.clone(), asker.peer.id);
                let probe = async move {
                    runtime.courier.answer_probe(consumer, &transport, is_asked, contact).await
                };
                self.reply_later(asker, probe).map(AbortOnDropHandle::detach);
            }
            Received::Check(Check { transport }, asker) => {
                let runtime = self.runtime.clone();
                let check = async move { runtime.courier.check(&transport).await };
                self.reply_later(asker, check).map(AbortOnDropHandle::detach);
            }
            Received::ForcedTransport(_, asker) => {
                self.reply(asker, self.runtime.forced_transport.clone())
            }

            Received::Derive(derive, asker) => self.derive(derive, asker),
            Received::Pin(Pin { object, guardian }, asker) => {
                let _ = self.meet(&guardian);
                self.ledger.handle_pin(object, guardian.id);
                self.reply(asker, ());
            }
            Received::Replicate(Replicate {}, asker) => {
                let (object, runtime) = (refs.remove(0), self.runtime.clone());
                tokio::spawn(async move {
                    let value = crate::fetch::value(&object, None).await;
                    let copy = value.map(|value| Slot::publish_shared(&runtime, Ok(value)));
                    runtime.reply_with_ref(asker, copy);
                });
            }
            Received::GiveCopy(GiveCopy { object }, asker) => self.give_copy(object, asker),
            Received::Rebuild(Rebuild { object, lost }, asker) => {
                let rebuilding = self.rebuild(object, lost);
                self.reply(asker, rebuilding);
            }
            Received::Yield(item, asker) => self.runtime.take_item(item, refs.remove(0), asker),

            Received::Join(join, asker) => {
                let joined = self.join(asker.peer.id, join);
                self.reply(asker, joined);
            }
            Received::Company(Company { fetch }, asker) => self.await_company(fetch, asker),
            Received::GiveRelay(GiveRelay { object }, asker) => self.give_relay(object, asker),
            Received::Chunk(chunk, asker) => self.give_chunk(chunk, asker),

            Received::Form(Form { formation }, asker) => self.form_group(*formation, asker),
            Received::Leave(Leave { group }, asker) => {
                self.runtime.courier.groups().destroy(group);
                self.reply(asker, ());
            }
            Received::DefaultGroup(DefaultGroup {}, asker) => {
                self.reply(asker, self.runtime.courier.groups().default_group())
            }

            Received::Attach(attach, asker) => self.attach(attach, asker),
            Received::Detach(Detach { actor }, asker) => {
                self.detach(actor);
                self.reply(asker, ());
            }
            Received::Kill(Kill { actor }, asker) => {
                self.end_packed(actor, DeathCause::Killed);
                self.reply(asker, ());
            }
            Received::Stop(Stop { actor }, asker) => {
                self.report_end(actor, asker);
                self.stop_actor(actor);
            }
            Received::Outlive(Outlive { actor }, asker) => {
                let token = self.token_of(actor);
                self.report_end(token, asker);
            }

            Received::Ping(Ping {}, asker) => self.reply(asker, ()),
            Received::Stats(Stats {}, asker) => self.reply(asker, Box::new(self.stats())),
            Received::Inspect(Inspect { wanted }, asker) => {
                self.reply(asker, Box::new(self.inspect(&wanted)))
            }
            Received::Trap(Trap { point, effect }, asker) => {
                self.runtime.traps.set(point, effect);
                self.reply(asker, ());
            }
            Received::Impair(Impair { from, impairment, duration }, asker) => {
                self.mesh.impair(from, impairment, duration);
                self.reply(asker, ());
            }
        }
    }

    fn derive(&mut self, derive: request::Derive, asker: Asker<request::Derive>) {
        let request::Derive { object, service } = derive;
        if !self.ledger.keeps(object) {
            return self.refuse(asker, self.lost(object, "its last holder has gone"));
        }
        let (object, runtime) = (self.hold_own(object), self.runtime.clone());
        let Some(service) = service else {
            return self.reply_with(asker, OneRef, vec![Outgoing::Lent(object)]);
        };
        tokio::spawn(async move {
            let derived = crate::service::run(object, service).await;
            runtime.reply_with_ref(asker, derived);
        });
    }

    pub(super) fn reply<R: Request>(&mut self, to: Asker<R>, reply: R::Reply) {
        self.reply_with(to, reply, Vec::new());
    }

    pub(super) fn reply_with<R: Request>(
        &mut self,
        to: Asker<R>,
        reply: R::Reply,
        refs: Vec<Outgoing>,
    ) {
        self.send_reply(&to.peer, to.id, Box::new(Ok(R::wrap(reply))), refs);
    }

    pub(super) fn refuse<R>(&mut self, to: Asker<R>, error: crate::Error) {
        self.send_reply(&to.peer, to.id, Box::new(Err(error)), Vec::new());
    }

    pub(super) fn send_reply(
        &mut self,
        to: &Arc<Peer>,
        id: RequestId,
        reply: Box<Result<AnyReply>>,
        refs: Vec<Outgoing>,
    ) {
        if self.meet(to).is_ok() {
            let refs = self.lend(to, refs);
            self.send(to, Message::Reply(id, reply, refs), Urgency::Now);
        }
    }

    /// Runs a transport's work on the courier's threads, and replies with its result.
    pub(super) fn reply_later<T, R: Request<Reply = Result<T, String>>>(
        &mut self,
        to: Asker<R>,
        work: impl Future<Output = Result<T, String>> + Send + 'static,
    ) -> Option<AbortOnDropHandle<()>> {
        let runtime = self.runtime.clone();
        let reply = move |result: R::Reply| runtime.reply(to, Ok(result.map_err(bounded)), vec![]);
        match self.runtime.courier.threads() {
            Ok(threads) => Some(AbortOnDropHandle::new(threads.spawn(async { reply(work.await) }))),
            Err(cause) => {
                reply(Err(cause));
                None
            }
        }
    }
}
