//! Carries the notes of groups over the link, and their tensors as objects.
//!
//! An attachment is an object whose one holder is its receiver. If the receiver is known to map this
//! process's memory, the note also says where the tensor lies, which spares it the fetch. To another
//! host, a small tensor travels in the note.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::{BoxFuture, join_all, pending};
use stayput_gpu_objects::{Buffers, Device, Envelope, Hold, Landing, ObjectId, Tensor};
use stayput_scheduler::ToHead;
use stayput_transports::TransportError;
use stayput_transports::group::{Attachment, Backend, GroupError, Note, Post, Roster};
use stayput_transports::link::{Peer, Urgency};

use super::command::Command;
use super::exchange::{Exchange, Outgoing};
use super::producer::Producer;
use super::runtime::{Runtime, WeakRuntime};
use super::slot::Slot;
use super::{fetch, journal};
use crate::proto::message::{Message, Pushed, WireRefs};
use crate::proto::objects::Origin;
use crate::proto::request::{Asker, ForcedTransport, Form, Formation, Ping};
use crate::{Error, Result};

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

const IN_NOTE_BYTES: usize = 16 << 10;

pub struct LinkPost(pub WeakRuntime);

impl Post for LinkPost {
    fn spawn(&self, operation: BoxFuture<'static, ()>) {
        if let Some(runtime) = self.0.upgrade() {
            runtime.helping(|| runtime.spawn_in_turns(operation).detach());
        }
    }

    fn send(
        &self,
        to: &Arc<Peer>,
        note: Note,
        tensor: Option<Tensor>,
    ) -> Result<(), TransportError> {
        let attachment = tensor.map(|tensor| Envelope::encode::<_, Error>(&tensor)).transpose();
        let attachment = attachment.map_err(|cause| cause.to_string())?.map(Arc::new);
        if let Some(runtime) = self.0.upgrade() {
            runtime.submit(Command::Note { to: to.clone(), note: Box::new(note), attachment });
        }
        Ok(())
    }

    fn watch(&self, peers: &[Arc<Peer>]) {
        if let Some(runtime) = self.0.upgrade() {
            runtime.submit(Command::Watch(peers.to_vec()));
        }
    }

    fn probe(&self, peer: &Arc<Peer>, group: ObjectId) {
        let Some(runtime) = self.0.upgrade() else { return };
        let (mut ping, process) = (runtime.ask(peer, Ping {}), peer.id);
        runtime.clone().spawn(async move {
            if let Err(error @ Error::Unreachable { .. }) = ping.reply().await {
                runtime.transports.groups().handle_silence(group, process, error.to_string());
            }
        });
    }

    fn advise(&self, advice: String) {
        if let Some(runtime) = self.0.upgrade() {
            runtime.submit(Command::Head(ToHead::Advise(advice)));
        }
    }
}

/// Forms a group whose rank 0 is this process.
///
/// Rank 0's library starts as it makes the rendezvous, and keeps to this host unless it has
/// heard otherwise by then.
pub(super) async fn form(runtime: &Runtime, roster: Arc<Roster>) -> Result<Backend, GroupError> {
    if let Some(library) = Device::current().backend().and_then(|it| it.collective_backend())
        && roster.spans_hosts(0)
        && is_asked_for(runtime, library.name(), &roster).await
    {
        // Joining asks again, and reports a refusal.
        let _ = library.allow_network();
    }
    runtime.transports.groups().form(roster).await
}

/// Whether the user has named a library: as the group's backend, or as a member's transport.
async fn is_asked_for(runtime: &Runtime, library: &str, roster: &Roster) -> bool {
    if let Some(backend) = &roster.forced_backend {
        return backend == library;
    }
    let has_named_it = async |member| {
        let forced = runtime.ask(member, ForcedTransport {}).reply().await;
        matches!(forced, Ok(Some(name)) if name.eq_ignore_ascii_case(library))
    };
    join_all(roster.members.iter().map(has_named_it)).await.contains(&true)
}

struct Arrived {
    slot: Arc<Slot>,
    pushed: Option<Box<Pushed>>,
}

#[async_trait]
impl Attachment for Arrived {
    fn view(&mut self) -> Option<Tensor> {
        let Pushed::Place { manifest, transport, description } = *self.pushed.take()? else {
            return None;
        };
        let (runtime, kind) = (&self.slot.runtime, Device::CPU.kind());
        let forced = runtime.config.transport.as_deref();
        let path =
            runtime.transports.choose(self.slot.keeper.id, kind, forced, false, &[]).ok()?.ok()?;
        if path.name() != transport {
            return None;
        }
        let mut landing = Landing::new(*manifest).ok()?;
        let lens_bytes = landing.lens_bytes(kind);
        // The object pins the tensor, so a hold on it keeps a view unchanged.
        let sources = lens_bytes.iter().map(|&len| (len, Hold::new(self.slot.clone()))).collect();
        let views =
            path.map(runtime.transports.next_transfer(), &description, sources).now_or_never()?;
        landing.set_views(kind, views.ok()?);
        let len_bytes = lens_bytes.iter().sum::<usize>() as u64;
        journal::note_transfer(
            runtime,
            &path,
            self.slot.object,
            self.slot.keeper.id,
            len_bytes,
            Instant::now(),
        );
        landing.finish(Vec::new()).ok()?.decode().ok()
    }

    async fn fetch(self: Box<Self>, buffer: Option<Tensor>) -> Result<Tensor, TransportError> {
        let fetch = async {
            let Some(buffer) = buffer else {
                return Ok(fetch::value(&self.slot, None).await?.decode()?);
            };
            let buffers = Buffers::take(buffer).map_err(|(_, error)| error)?;
            Ok(fetch::into_buffers(self.slot, None, buffers, pending()).await.0?.decode()?)
        };
        Ok(fetch.await.map_err(|error: Error| error.to_string())?)
    }
}

struct InNote(Result<Tensor, TransportError>);

#[async_trait]
impl Attachment for InNote {
    fn view(&mut self) -> Option<Tensor> {
        self.0.clone().ok()
    }

    async fn fetch(self: Box<Self>, _: Option<Tensor>) -> Result<Tensor, TransportError> {
        self.0
    }
}

fn in_note(runtime: &Runtime, to: &Peer, envelope: &Envelope) -> Option<Pushed> {
    let is_far = to.address.ip() != runtime.me.address.ip() && runtime.config.transport.is_none();
    let is_small = is_far && envelope.len_bytes() <= IN_NOTE_BYTES as u64;
    let tensor: Tensor = is_small.then(|| envelope.decode().ok())??;
    Some(Pushed::Bytes(tensor.dtype(), tensor.shape().into(), tensor.as_bytes().ok()?.into()))
}

pub(super) fn send_note(
    exchange: &mut Exchange,
    producer: &Producer,
    to: &Arc<Peer>,
    note: Box<Note>,
    attachment: Option<Arc<Envelope>>,
) {
    if !exchange.meet(to) {
        return;
    }
    let small = attachment.as_ref().and_then(|it| in_note(&exchange.runtime, to, it));
    let (mut outgoing, mut pushed) = (Vec::new(), small.map(Box::new));
    if let Some(envelope) = attachment.filter(|_| pushed.is_none()) {
        pushed = producer.push(&exchange.runtime, to.id, &envelope).map(Box::new);
        let object = exchange.runtime.own_object_id();
        exchange.objects.handle_birth(object, to.id);
        exchange.objects.handle_origin(object, Origin::Attachment);
        exchange.objects.handle_value(object, Ok(envelope));
        outgoing.push(Outgoing::Granted(object));
    }
    let refs = exchange.lend(to, outgoing);
    exchange.send(to, Message::Note { note, pushed, refs }, Urgency::Now);
}

pub(super) fn take_note(
    exchange: &mut Exchange,
    from: &Arc<Peer>,
    note: Note,
    pushed: Option<Box<Pushed>>,
    refs: WireRefs,
) {
    let slot = exchange.adopt(from, refs).pop();
    let attachment = match pushed.as_deref() {
        Some(Pushed::Bytes(dtype, shape, bytes)) => {
            let tensor = Tensor::from_bytes(*dtype, shape, bytes);
            Some(Box::new(InNote(tensor.map_err(|cause| cause.to_string().into()))) as _)
        }
        _ => slot.map(|slot| Box::new(Arrived { slot, pushed }) as _),
    };
    exchange.runtime.transports.groups().handle_note(note, attachment);
}

/// Reports the deaths of a group's members to it.
pub(super) fn watch(exchange: &mut Exchange, members: &[Arc<Peer>]) {
    for member in members {
        exchange.meet(member);
        if let Some(death) = exchange.peers.death(member.id) {
            let cause = death.cause.to_string();
            exchange.runtime.transports.groups().handle_death(member.id, &cause, false);
        }
    }
}

/// Forms a group as its rank 0, and gives the token that it lasts as long as, unless it is the
/// default. If the asker is gone by then, so is the token.
pub(super) fn form_on_request(
    runtime: &Runtime,
    Formation { members, timeout, backend: forced_backend, is_default }: Formation,
    asker: Asker<Form>,
) -> Option<ObjectId> {
    let (former, token) = (runtime.clone(), Slot::publish(runtime, Envelope::encode(&())));
    let id = token.object;
    let roster = Arc::new(Roster { id, members, timeout, forced_backend, is_default });
    runtime.spawn(async move {
        let formed = form(&former, roster.clone()).await;
        let held = (formed.is_ok() && !is_default).then_some(token).into_iter().collect();
        former.reply(asker, formed.map(|backend| (roster, backend)).map_err(Error::from), held);
    });
    (!is_default).then_some(id)
}
