//! Carries the notes of groups over the link, and their tensors as objects.
//!
//! A parcel is an object whose one holder is its receiver. If the receiver is known to map this
//! process's memory, the note also says where the tensor lies, which spares it the fetch.

use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use stayput_gpu_objects::{Device, Envelope, Hold, Landing, Manifest, ObjectId, Stored, Tensor};
use stayput_transports::group::{Backend, GroupError, Note, Parcel, Post, Roster};
use stayput_transports::link::{Peer, Urgency};

use super::holds::Outgoing;
use super::report::Origin;
use super::{Command, System, Token};
use crate::protocol::{Message, Pushed, WireRefs};
use crate::request::{Asker, ForcedTransport, Form, Formation, Ping};
use crate::runtime::{Runtime, WeakRuntime};
use crate::slot::Slot;
use crate::{Error, ObjectRef, Result};

pub(crate) struct LinkPost(pub WeakRuntime);

impl Post for LinkPost {
    fn spawn(&self, operation: BoxFuture<'static, ()>) {
        if let Some(runtime) = self.0.upgrade() {
            runtime.helping(|| runtime.spawn_in_turns(operation).detach());
        }
    }

    fn send(&self, to: &Arc<Peer>, note: Note, tensor: Option<Tensor>) -> Result<(), String> {
        let parcel = tensor.map(|tensor| Envelope::encode::<_, Error>(&tensor)).transpose();
        let parcel = parcel.map_err(|cause| cause.to_string())?.map(Arc::new);
        if let Some(runtime) = self.0.upgrade() {
            runtime.submit(Command::Note { to: to.clone(), note: Box::new(note), parcel });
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
        runtime.system.clone().spawn(async move {
            if let Err(error @ Error::Unreachable { .. }) = ping.reply().await {
                runtime.courier.groups().handle_silence(group, process, error.to_string());
            }
        });
    }

    fn advise(&self, advice: String) {
        if let Some(runtime) = self.0.upgrade() {
            runtime.submit(Command::Advise(advice));
        }
    }
}

impl Runtime {
    /// Forms a group whose rank 0 is this process.
    ///
    /// Rank 0's library starts as it makes the rendezvous, and keeps to this host unless it has
    /// heard otherwise by then.
    pub(super) async fn form_group(&self, roster: Arc<Roster>) -> Result<Backend, GroupError> {
        if let Some(library) = Device::current().backend().and_then(|it| it.collective_backend())
            && roster.spans_hosts(0)
            && self.is_asked_for(library.name(), &roster).await
        {
            // Joining asks again, and reports a refusal.
            let _ = library.allow_network();
        }
        self.courier.groups().form(roster).await
    }

    /// Whether the user has named a library: as the group's backend, or as a member's transport.
    async fn is_asked_for(&self, library: &str, roster: &Roster) -> bool {
        if let Some(backend) = &roster.forced_backend {
            return backend == library;
        }
        let has_named_it = async |member| {
            let forced = self.ask(member, ForcedTransport {}).reply().await;
            matches!(forced, Ok(Some(name)) if name.eq_ignore_ascii_case(library))
        };
        join_all(roster.members.iter().map(has_named_it)).await.contains(&true)
    }
}

struct Arrived {
    slot: Arc<Slot>,
    pushed: Option<Box<Pushed>>,
}

#[async_trait]
impl Parcel for Arrived {
    fn view(&mut self) -> Option<Tensor> {
        let Pushed { manifest, transport, description } = *self.pushed.take()?;
        let (runtime, kind) = (&self.slot.runtime, Device::CPU.kind());
        let forced = runtime.forced_transport.as_deref();
        let path =
            runtime.courier.choose(self.slot.keeper.id, kind, forced, false, &[]).ok()?.ok()?;
        if path.name() != transport {
            return None;
        }
        let mut landing = Landing::new(manifest).ok()?;
        let lens_bytes = landing.lens_bytes(kind);
        // The object pins the tensor, so a hold on it keeps a view unchanged.
        let sources = lens_bytes.iter().map(|&len| (len, Hold::new(self.slot.clone()))).collect();
        let views =
            path.map(runtime.courier.next_transfer(), &description, sources).now_or_never()?;
        landing.set_views(kind, views.ok()?);
        let len_bytes = lens_bytes.iter().sum::<usize>() as u64;
        runtime.note_transfer(
            &path,
            self.slot.object,
            self.slot.keeper.id,
            len_bytes,
            Instant::now(),
        );
        landing.finish(Vec::new()).ok()?.decode().ok()
    }

    async fn fetch(self: Box<Self>, buffer: Option<Tensor>) -> Result<Tensor, String> {
        let fetch = ObjectRef::<Tensor>::new(self.slot).fetch();
        match buffer {
            Some(buffer) => fetch.into_buffers(buffer).await.map_err(|cause| cause.to_string()),
            None => fetch.await.map_err(|cause| cause.to_string()),
        }
    }
}

impl System {
    pub(super) fn send_note(
        &mut self,
        to: &Arc<Peer>,
        note: Box<Note>,
        parcel: Option<Arc<Envelope>>,
    ) {
        if self.meet(to).is_err() {
            return;
        }
        let (mut outgoing, mut pushed) = (Vec::new(), None);
        if let Some(envelope) = parcel {
            pushed = self.push(to, &envelope);
            let object = self.runtime.own_object_id();
            self.ledger.handle_birth(object, to.id);
            self.origins.insert(object, Origin::Parcel);
            self.store.insert(object, Stored::Value(envelope));
            outgoing.push(Outgoing::Granted(object));
        }
        let refs = self.lend(to, outgoing);
        self.send(to, Message::Note { note, pushed, refs }, Urgency::Now);
    }

    fn push(&self, to: &Peer, envelope: &Envelope) -> Option<Box<Pushed>> {
        let path = self.mapped_by.get(&to.id)?;
        let (manifest, regions) = Manifest::of(envelope);
        let [source] = &Manifest::sources(&regions, Device::CPU.kind())[..] else { return None };
        // A third process's memory can be trusted only after the checks of a fetch.
        if source.borrowed().is_some() {
            return None;
        }
        let transfer = self.runtime.courier.next_transfer();
        let description = path.describe(transfer, std::slice::from_ref(source));
        path.release(transfer);
        self.runtime.courier.count(path, source.len_bytes() as u64, 0);
        Some(Box::new(Pushed {
            manifest,
            transport: path.name().into(),
            description: description.ok()?,
        }))
    }

    pub(super) fn take_note(
        &mut self,
        from: &Arc<Peer>,
        note: Note,
        pushed: Option<Box<Pushed>>,
        refs: WireRefs,
    ) {
        let parcel =
            self.adopt(from, refs).pop().map(|slot| Box::new(Arrived { slot, pushed }) as _);
        self.runtime.courier.groups().handle_note(note, parcel);
    }

    pub(super) fn watch_members(&mut self, members: &[Arc<Peer>]) {
        for member in members {
            if let Err(death) = self.meet(member) {
                let cause = death.cause.to_string();
                self.runtime.courier.groups().handle_death(member.id, &cause, false);
            }
        }
    }

    /// Forms a group as its rank 0. If the asker is gone by then, so is the token, and the group.
    pub(super) fn form_group(&mut self, formation: Formation, asker: Asker<Form>) {
        let Formation { members, timeout, backend: forced_backend, is_default } = formation;
        let runtime = self.runtime.clone();
        let token = Slot::publish(&runtime, Envelope::encode(&()));
        let roster =
            Arc::new(Roster { id: token.object, members, timeout, forced_backend, is_default });
        if !is_default {
            self.tokens.insert(token.object, Token::Group);
        }
        tokio::spawn(async move {
            let formed = runtime.form_group(roster.clone()).await;
            let held = (formed.is_ok() && !is_default).then_some(token).into_iter().collect();
            runtime.reply(
                asker,
                formed.map(|backend| (roster, backend)).map_err(Error::from),
                held,
            );
        });
    }
}
