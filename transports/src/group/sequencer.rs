//! Runs a process's device operations in the [order](super::order) agreed on.
//!
//! The user's collectives and the runtime's transfers, of all groups, go through the same one. One
//! communicator runs at a time. Small launches that follow each other on it go to its library in one
//! call, so that the host does not wait for the device between them.

use std::iter;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use stayput_gpu_objects::{Operation, ProcessId};
use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot};

use super::library::Channel;
use super::order::{BatchId, Company, Order, Timestamp};
use crate::TransportError;

/// How long the next operation waits for an abort, which may block for good.
const ABORT_GRACE: Duration = Duration::from_secs(1);

/// Up to this size, a launch and a wait cost more than the bytes do. A larger operation is not held
/// together with others, whose results it would delay.
const SMALL_BYTES: usize = 1 << 20;
/// The most launches in one call, all of whose results come at its end.
const LAUNCHES_LIMIT: usize = 64;

pub(super) fn is_small(operations: &[Operation]) -> bool {
    operations.iter().map(Operation::len_bytes).sum::<usize>() <= SMALL_BYTES
}

pub(super) struct Sequencer {
    order: Mutex<Order<Job>>,
    changed: Notify,
    batches: AtomicU64,
    control: Handle,
    started: std::sync::Once,
}

struct Job {
    channel: Arc<Channel>,
    operations: Vec<Operation>,
    reply: oneshot::Sender<Result<Vec<Operation>, TransportError>>,
}

/// A proposed timestamp, withdrawn on drop.
pub(super) struct Place<'a> {
    sequencer: &'a Sequencer,
    timestamp: Option<Timestamp>,
}

impl Sequencer {
    pub fn new(me: ProcessId, control: Handle) -> Arc<Self> {
        Arc::new(Self {
            order: Mutex::new(Order::new(me)),
            changed: Notify::new(),
            batches: AtomicU64::new(0),
            control,
            started: std::sync::Once::new(),
        })
    }

    /// Only operations on one channel may share an id.
    pub fn next_batch(&self) -> BatchId {
        self.batches.fetch_add(1, Ordering::Relaxed)
    }

    pub fn propose(self: &Arc<Self>, company: Company) -> (Place<'_>, Timestamp) {
        self.started.call_once(|| drop(self.control.spawn(self.clone().run())));
        let timestamp = self.order.lock().propose(company);
        (Place { sequencer: self, timestamp: Some(timestamp) }, timestamp)
    }

    /// The next launch, and the small ones that follow it on its channel.
    fn take_queued(&self) -> Option<(Arc<Channel>, Vec<Vec<Job>>)> {
        let mut order = self.order.lock();
        let first = order.pop(|_| true)?;
        let channel = first[0].channel.clone();
        let may_follow =
            |job: &Job| Arc::ptr_eq(&job.channel, &channel) && is_small(&job.operations);
        let following = iter::from_fn(|| order.pop(may_follow));
        let limit = if channel.can_merge { LAUNCHES_LIMIT } else { 1 };
        let launches = iter::once(first).chain(following).take(limit).collect();
        Some((channel, launches))
    }

    async fn run(self: Arc<Self>) {
        loop {
            let Some((channel, launches)) = self.take_queued() else {
                self.changed.notified().await;
                continue;
            };
            let given_up = async {
                channel.aborted().await;
                tokio::time::sleep(ABORT_GRACE).await;
            };
            let running = channel.clone();
            tokio::select! {
                _ = self.control.spawn_blocking(move || run_all(&running, launches)) => {}
                () = given_up => {}
            }
        }
    }
}

impl Job {
    /// The peer and the direction, if all its operations are messages that have the same.
    fn route(&self) -> Option<(usize, bool)> {
        let route = self.operations.first()?.route()?;
        self.operations.iter().all(|operation| operation.route() == Some(route)).then_some(route)
    }
}

/// The launches as the library gets them. Each has a job.
///
/// A library may connect two ranks at their first message in each direction, and block until both
/// do just that. So such a message runs alone, since the peer's batch may differ from this one.
/// Later ones on one route keep their order within a launch, so they can share it whatever the peer
/// does. Those on different routes would not.
fn arrange(channel: &Channel, launches: Vec<Vec<Job>>) -> Vec<Vec<Job>> {
    let (mut arranged, mut open_route) = (Vec::<Vec<Job>>::new(), None);
    for jobs in launches {
        let route =
            jobs[0].route().filter(|route| jobs.iter().all(|job| job.route() == Some(*route)));
        let mut joins_last = route.is_some() && route == open_route;
        for job in jobs {
            let is_first = job.operations.first().is_some_and(|it| channel.is_first_message(it));
            match arranged.last_mut().filter(|_| joins_last && !is_first) {
                Some(last) => last.push(job),
                None => arranged.push(vec![job]),
            }
            joins_last = !is_first;
        }
        open_route = route.filter(|_| joins_last);
    }
    arranged
}

/// The jobs' memory stays here until the library is done with it.
fn run_all(channel: &Channel, launches: Vec<Vec<Job>>) {
    let mut replies = Vec::new();
    let mut flatten = |Job { operations, reply, .. }| {
        replies.push((operations.len(), reply));
        operations
    };
    let launches = arrange(channel, launches).into_iter();
    let mut launches =
        Vec::from_iter(launches.map(|jobs| jobs.into_iter().flat_map(&mut flatten).collect()));
    let result = channel.run(&mut launches);
    let mut operations = launches.into_iter().flatten();
    for (count, reply) in replies {
        let own = operations.by_ref().take(count).collect();
        let _ = reply.send(result.clone().map(|()| own));
    }
}

impl Place<'_> {
    /// Runs the operations in their turn, and gives them back.
    pub async fn run(
        mut self,
        timestamps: Vec<Timestamp>,
        channel: Arc<Channel>,
        operations: Vec<Operation>,
    ) -> Result<Vec<Operation>, TransportError> {
        let (reply, ended) = oneshot::channel();
        let proposed = self.timestamp.take().expect("it has not been dropped");
        self.sequencer.order.lock().settle(
            proposed,
            timestamps,
            Job { channel, operations, reply },
        );
        self.sequencer.changed.notify_one();
        ended.await.unwrap_or_else(|_| Err("its library panicked".into()))
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        if let Some(timestamp) = self.timestamp {
            self.sequencer.order.lock().withdraw(timestamp);
            self.sequencer.changed.notify_one();
        }
    }
}
