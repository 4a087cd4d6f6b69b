//! A node inside a driver: an agent, joined to the head by a pair of queues.
//!
//! Only a fault that a test asks for can silence it, so it needs no heartbeat: the detection time
//! runs from the start of the silence.

use std::pin::pin;
use std::sync::atomic::Ordering;
use std::time::Duration;

use stayput_transports::Network;
use stayput_transports::link::Secret;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::time::sleep_until;
use tokio_util::task::TaskTracker;

use crate::agent::{Agent, Detection, Ended, Site, after};
use crate::config::Config;
use crate::hub::Hub;
use crate::output::Printer;
use crate::placement::{Capacity, NodeId};
use crate::protocol::{FromNode, ToNode};

pub(crate) struct Embedded {
    pub id: NodeId,
    pub capacity: Capacity,
    pub config: Config,
    pub hub: Hub,
    pub secret: Secret,
    pub network: Network,
    pub printer: Printer,
    pub detection: Detection,
}

impl Embedded {
    /// Runs until it is stopped. After a crash, or once it has been given up, it joins again empty.
    pub async fn run(mut self, mut orders: UnboundedReceiver<ToNode>) {
        while self.serve(orders).await != Ended::Stopped {
            let order;
            (order, orders) = mpsc::unbounded_channel();
            let (capacity, address) = (self.capacity.clone(), self.network.advertised);
            self.capacity.name = self.hub.renew_node(self.id, capacity, address, order);
            if self.hub.stopping.is_cancelled() {
                break;
            }
        }
        self.hub.remove_node(self.id, true);
    }

    async fn serve(&self, orders: UnboundedReceiver<ToNode>) -> Ended {
        let ((head, mut news), (pass, mut passed)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let agent = Agent {
            name: self.capacity.name.clone(),
            secret: self.secret.clone(),
            network: self.network.clone(),
            config: self.config.clone(),
            site: Site::Embedded(self.printer.clone()),
            detection: self.detection.clone(),
            head,
            relays: TaskTracker::new(),
        };
        let mut run = pin!(agent.run(&mut passed));
        let ended = tokio::select! {
            biased;
            () = self.carry(orders, pass, &mut news) => return run.await,
            ended = &mut run => ended,
        };
        while let Ok(message) = news.try_recv() {
            self.report(message);
        }
        ended
    }

    fn report(&self, message: FromNode) {
        self.hub.with(|head| head.handle_node_message(self.id, message));
    }

    /// Returns when the node, which the head has given up, comes back.
    async fn carry(
        &self,
        mut orders: UnboundedReceiver<ToNode>,
        pass: UnboundedSender<ToNode>,
        news: &mut UnboundedReceiver<FromNode>,
    ) {
        loop {
            tokio::select! {
                Some(order) = orders.recv() => drop(pass.send(order)),
                Some(message) = news.recv() => {
                    let silence = if let FromNode::Silent(time) = message { Some(time) } else { None };
                    self.report(message);
                    if let Some(time) = silence && !self.outlive(time).await {
                        return;
                    }
                }
                else => std::future::pending().await,
            }
        }
    }

    /// Keeps a silence, which the end of the cluster cuts short. False if the head has given the
    /// node up.
    async fn outlive(&self, silence: Duration) -> bool {
        let detection = Duration::from_millis(self.detection.load(Ordering::Relaxed));
        let (end, stopping) = (after(silence), &self.hub.stopping);
        if silence <= detection {
            stopping.run_until_cancelled(sleep_until(end)).await;
            self.report(FromNode::Woken);
            return true;
        }
        stopping.run_until_cancelled(sleep_until(after(detection))).await;
        self.hub.remove_node(self.id, false);
        stopping.run_until_cancelled(sleep_until(end)).await;
        false
    }
}
