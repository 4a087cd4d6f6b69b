//! What the system lane needs of the world. The simulator brings its own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{BoxFuture, LocalBoxFuture};
use stayput_gpu_objects::ProcessId;
use stayput_scheduler::{Control, FromHead, ToHead};
use stayput_transports::TransportSet;
use stayput_transports::link::{Impairment, Inbox, Mesh, Peer, Traffic, Urgency};
use tokio::runtime::Handle;

use crate::proto::message::Message;
use crate::proto::timers::Time;

/// The clock, the link and the way to the head. The link's part is described at [`Mesh`].
pub trait Wires: Send {
    fn now(&self) -> Time;
    fn tell_head(&self, message: ToHead);
    /// Ends when the head has all that it was told.
    fn close(&mut self) -> LocalBoxFuture<'static, ()>;

    fn send(&self, to: &Arc<Peer>, message: &Message, urgency: Urgency);
    fn transmit(&self);
    fn receive(&self, inbox: &mut Inbox<Message>);
    fn read_rings_of(&self, process: ProcessId);
    fn has_delivered(&self, process: ProcessId) -> bool;
    fn heard(&self, process: ProcessId) -> u64;
    fn redial(&self, process: ProcessId);
    fn forget(&self, process: ProcessId);
    fn impair(&self, from: ProcessId, impairment: Impairment, duration: Duration);
    /// Over QUIC, and through shared memory.
    fn traffic(&self) -> (Traffic, Traffic);
}

/// Threads, and the kernel's word on other processes.
pub trait Platform: Send + Sync {
    fn spawn(&self, on: &Handle, work: BoxFuture<'static, ()>);
    fn spawn_blocking(&self, on: &Handle, work: Box<dyn FnOnce() + Send>);
    /// Ends when a process can have no view of this host's memory. `None` if that is so already.
    fn end_of(
        &self,
        transports: &TransportSet,
        process: ProcessId,
    ) -> Option<BoxFuture<'static, ()>>;
}

pub(super) struct Sockets {
    pub start: Instant,
    pub mesh: Mesh<Message>,
    pub head: Option<Control<ToHead, FromHead>>,
}

impl Wires for Sockets {
    fn now(&self) -> Time {
        self.start.elapsed()
    }

    fn tell_head(&self, message: ToHead) {
        if let Some(head) = &self.head {
            head.send(message);
        }
    }

    fn close(&mut self) -> LocalBoxFuture<'static, ()> {
        self.head.take().expect("it is closed once").close().boxed_local()
    }

    fn send(&self, to: &Arc<Peer>, message: &Message, urgency: Urgency) {
        self.mesh.send(to, message, urgency);
    }

    fn transmit(&self) {
        self.mesh.transmit();
    }

    fn receive(&self, inbox: &mut Inbox<Message>) {
        self.mesh.receive(inbox);
    }

    fn read_rings_of(&self, process: ProcessId) {
        self.mesh.read_rings_of(process);
    }

    fn has_delivered(&self, process: ProcessId) -> bool {
        self.mesh.has_delivered(process)
    }

    fn heard(&self, process: ProcessId) -> u64 {
        self.mesh.heard(process)
    }

    fn redial(&self, process: ProcessId) {
        self.mesh.redial(process);
    }

    fn forget(&self, process: ProcessId) {
        self.mesh.forget(process);
    }

    fn impair(&self, from: ProcessId, impairment: Impairment, duration: Duration) {
        self.mesh.impair(from, impairment, duration);
    }

    fn traffic(&self) -> (Traffic, Traffic) {
        (self.mesh.traffic(), self.mesh.shortcut_traffic())
    }
}

pub(super) struct Linux;

impl Platform for Linux {
    fn spawn(&self, on: &Handle, work: BoxFuture<'static, ()>) {
        on.spawn(work);
    }

    fn spawn_blocking(&self, on: &Handle, work: Box<dyn FnOnce() + Send>) {
        on.spawn_blocking(work);
    }

    fn end_of(
        &self,
        transports: &TransportSet,
        process: ProcessId,
    ) -> Option<BoxFuture<'static, ()>> {
        let presence = transports.presence_of(process);
        (!presence.has_ended()).then(|| async move { presence.ended().await }.boxed())
    }
}
