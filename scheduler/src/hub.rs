//! The shell around a driver's own head: it routes its actions to the driver and the embedded nodes.
//!
//! Whichever task has news takes the lock and carries out what follows. Nothing here waits.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use stayput_gpu_objects::ProcessId;
use tokio::runtime::Handle;
use tokio::sync::mpsc::UnboundedSender;
use tokio_util::sync::CancellationToken;

use crate::head::{Action, Head};
use crate::placement::{Capacity, NodeId};
use crate::protocol::ToNode;
use crate::{DeathCause, FromHead, JobSpec};

/// Takes a client's messages.
pub(crate) type Sink = Box<dyn FnMut(FromHead) + Send>;

#[derive(Clone)]
pub(crate) struct Hub {
    state: Arc<Mutex<State>>,
    timers: Handle,
    /// Cancelled once every node has been told to stop.
    pub stopping: CancellationToken,
}

#[derive(Default)]
struct State {
    head: Head,
    nodes: FxHashMap<NodeId, UnboundedSender<ToNode>>,
    clients: FxHashMap<ProcessId, Sink>,
}

impl Hub {
    pub fn new(timers: Handle, detection: Duration) -> Self {
        let mut state = State::default();
        state.head.detection = detection;
        Self { state: Arc::new(Mutex::new(state)), timers, stopping: CancellationToken::new() }
    }

    pub fn with<R>(&self, handle: impl FnOnce(&mut Head) -> R) -> R {
        self.update(|state| handle(&mut state.head))
    }

    /// It returns the node's id and its name.
    pub fn add_node(
        &self,
        capacity: Capacity,
        address: IpAddr,
        is_lazy: bool,
        orders: UnboundedSender<ToNode>,
    ) -> (NodeId, String) {
        self.update(|state| {
            let id = state.head.next_node();
            state.nodes.insert(id, orders);
            (id, state.head.handle_node(id, capacity, address, is_lazy))
        })
    }

    /// An embedded node, whose workers have been reaped, joins again. It returns its name.
    pub fn renew_node(
        &self,
        id: NodeId,
        capacity: Capacity,
        address: IpAddr,
        orders: UnboundedSender<ToNode>,
    ) -> String {
        self.update(|state| {
            state.nodes.remove(&id);
            state.head.handle_node_gone(id, true);
            state.head.handle_node_reaped(id);
            self.act(state);
            state.nodes.insert(id, orders);
            state.head.handle_node(id, capacity, address, true)
        })
    }

    pub fn remove_node(&self, id: NodeId, is_reaped: bool) {
        self.update(|state| {
            state.nodes.remove(&id);
            state.head.handle_node_gone(id, is_reaped);
        });
    }

    pub fn add_driver(&self, id: ProcessId, job: JobSpec, node: NodeId, sink: Sink) {
        self.update(|state| {
            state.clients.insert(id, sink);
            state.head.handle_driver(id, job, Some(node));
        });
    }

    pub fn remove_driver(&self, id: ProcessId, cause: DeathCause) {
        self.update(|state| {
            state.clients.remove(&id);
            state.head.handle_exit(id, cause.into());
        });
    }

    fn update<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = change(&mut state);
        self.act(&mut state);
        result
    }

    fn act(&self, state: &mut State) {
        while let Some(action) = state.head.poll_action() {
            match action {
                Action::Node(id, order) => drop(state.nodes.get(&id).map(|node| node.send(order))),
                Action::Tell(id, message) => {
                    if let Some(sink) = state.clients.get_mut(&id) {
                        sink(message);
                    }
                }

                Action::Timer(delay, timer) => {
                    let hub = self.clone();
                    self.timers.spawn(async move {
                        tokio::time::sleep(delay).await;
                        hub.with(|head| head.handle_timer(timer));
                    });
                }
                Action::Stop { .. } => self.stopping.cancel(),
            }
        }
    }
}
