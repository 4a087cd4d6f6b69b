//! The members of a driver's own cluster: the driver, and nodes that are agents in its process.
//!
//! Their connections cannot break. Only a fault that a test asks for can silence a node, so none needs
//! a heartbeat: the detection time runs from the start of the silence.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::atomic::Ordering;
use std::time::Duration;

use stayput_gpu_objects::ProcessId;
use stayput_transports::Network;
use stayput_transports::link::Secret;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::time::sleep_until;
use tokio_util::task::TaskTracker;

use crate::DeathCause;
use crate::agent::{Agent, Detection, Ended, Site, after};
use crate::config::Config;
use crate::hub::{Connection, Hub};
use crate::membership::{Dismissal, Down, Entrant, Frame, Roll, Up, Uplink};
use crate::output::Printer;
use crate::placement::{Capacity, NodeId};
use crate::protocol::{FromNode, ToNode};

const UNACKED_LIMIT: usize = 64;

/// A member's end of its connection.
pub(crate) struct Inside {
    id: ProcessId,
    uplink: Uplink,
    connection: Connection,
    frames: UnboundedReceiver<Frame<Down>>,
}

impl Inside {
    /// It gives the node's name too, if it is one.
    pub fn join(
        hub: &Hub,
        id: ProcessId,
        entrant: Entrant,
        home: NodeId,
    ) -> (Self, Option<String>) {
        let greet = |roll: &mut Roll, _| {
            roll.handle_entry(id, entrant, Some(home));
            Ok::<_, Infallible>(roll.node_name(id))
        };
        let Ok((name, connection, frames)) = hub.connect(id, greet);
        (Self { id, uplink: Uplink::default(), connection, frames }, name)
    }

    pub fn say(&mut self, message: Up) {
        self.uplink.handle_message(message);
        while let Some(frame) = self.uplink.poll_transmit() {
            self.connection.with(|roll| roll.handle_frame(self.id, frame));
        }
        // The head acknowledges with its letters, and may have none.
        if self.uplink.unacked() >= UNACKED_LIMIT {
            self.connection.with(|roll| roll.acknowledge(self.id));
        }
    }

    /// What the head says next. Cancel safe.
    pub async fn next(&mut self) -> Down {
        loop {
            if let Some(message) = self.uplink.poll_delivery() {
                return message;
            }
            let Some(frame) = self.frames.recv().await else { return std::future::pending().await };
            self.connection.note_written(&frame);
            let is_beat = matches!(frame, Frame::Beat { .. });
            // Only a node that has been dismissed gets an error, and it knows.
            if self.uplink.handle_frame(frame).is_ok() && !is_beat && self.frames.is_empty() {
                self.connection.with(|roll| roll.handle_frame(self.id, self.uplink.beat()));
            }
        }
    }
}

pub(crate) struct Embedded {
    pub id: NodeId,
    pub capacity: Capacity,
    pub config: Config,
    pub hub: Hub,
    pub secret: Secret,
    pub network: Network,
    pub printer: Printer,
    pub executable: std::path::PathBuf,
    pub detection: Detection,
}

impl Embedded {
    /// `former` is its last membership, whose workers it has reaped.
    pub fn join(&mut self, former: Option<ProcessId>) -> Inside {
        let (capacity, address) = (self.capacity.clone(), self.network.advertised);
        let entrant = Entrant::Node { capacity, address, former, is_beside_head: true };
        let (member, name) = Inside::join(&self.hub, ProcessId::random(), entrant, self.id);
        self.capacity.name = name.expect("it is a node");
        member
    }

    /// Runs until it is stopped. After a crash, or once it has been given up, it joins again empty.
    pub async fn run(mut self, mut member: Inside) {
        while self.serve(&mut member).await != Ended::Stopped {
            member = self.join(Some(member.id));
            if self.hub.stopping.is_cancelled() {
                break;
            }
        }
        self.hub.with(|roll| roll.handle_exit(member.id, DeathCause::Stopped));
    }

    async fn serve(&self, member: &mut Inside) -> Ended {
        let ((head, mut news), (pass, mut passed)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let agent = Agent {
            name: self.capacity.name.clone(),
            secret: self.secret.clone(),
            network: self.network.clone(),
            config: self.config.clone(),
            site: Site::Embedded(self.printer.clone(), self.executable.clone()),
            detection: self.detection.clone(),
            head,
            relays: TaskTracker::new(),
            workers: TaskTracker::new(),
        };
        let mut run = pin!(agent.run(&mut passed));
        let ended = tokio::select! {
            biased;
            () = self.carry(member, pass, &mut news) => return run.await,
            ended = &mut run => ended,
        };
        while let Ok(message) = news.try_recv() {
            member.say(Up::Node(message));
        }
        ended
    }

    /// Returns when the node, which the head has given up, comes back.
    async fn carry(
        &self,
        member: &mut Inside,
        pass: UnboundedSender<ToNode>,
        news: &mut UnboundedReceiver<FromNode>,
    ) {
        loop {
            tokio::select! {
                order = member.next() => if let Down::Node(order) = order {
                    drop(pass.send(order));
                },
                Some(message) = news.recv() => {
                    let silence = if let FromNode::Silent(time) = message { Some(time) } else { None };
                    member.say(Up::Node(message));
                    if let Some(time) = silence && !self.outlive(member, time).await {
                        return;
                    }
                }
            }
        }
    }

    /// Keeps a silence, which the end of the cluster cuts short. False if the head has given the
    /// node up.
    async fn outlive(&self, member: &mut Inside, silence: Duration) -> bool {
        let detection = Duration::from_millis(self.detection.load(Ordering::Relaxed));
        let (end, stopping) = (after(silence), &self.hub.stopping);
        if silence <= detection {
            stopping.run_until_cancelled(sleep_until(end)).await;
            member.say(Up::Node(FromNode::Woken));
            return true;
        }
        stopping.run_until_cancelled(sleep_until(after(detection))).await;
        self.hub.with(|roll| roll.dismiss(member.id, Dismissal::Silent));
        stopping.run_until_cancelled(sleep_until(end)).await;
        false
    }
}
