//! A primary context from its first retain to its last release: its streams, the order between
//! them, and its sticky fault (rule 5).

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::devices::Device;
use crate::error::{CONTEXT_IS_DESTROYED, Error, INVALID_HANDLE, NOT_READY, Result, ensure};
use crate::queue::{self, Done, Fault, Queue};

const LEGACY: usize = 0;

pub struct Context {
    pub device: Device,
    /// No other context of the process has had it.
    pub id: u64,
    /// Its `CUctx_flags`, which change nothing here.
    pub flags: AtomicU32,
    fault: Fault,
    queues: Mutex<HashMap<usize, (Queue, Blocking)>>,
}

/// Whether a stream takes turns with the legacy default stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Blocking {
    Yes,
    No,
}

impl Context {
    pub fn new(device: Device) -> Result<Arc<Self>> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let context = Arc::new(Self {
            device,
            id: MADE.fetch_add(1, Relaxed) + 1,
            flags: AtomicU32::new(0),
            fault: Fault::default(),
            queues: Mutex::default(),
        });
        context.start_stream(LEGACY, Blocking::Yes)?;
        Ok(context)
    }

    pub fn check(&self) -> Result {
        match self.fault.get().copied() {
            None => Ok(()),
            Some(CONTEXT_IS_DESTROYED) => Err(Error::new(CONTEXT_IS_DESTROYED, "it was released")),
            Some(code) => Err(Error::quiet(code)),
        }
    }

    pub fn start_stream(self: &Arc<Self>, id: usize, blocking: Blocking) -> Result<Stream> {
        let mut queues = self.queues.lock();
        queues.retain(|_, (queue, _)| !queue.is_drained());
        queues.insert(id, (Queue::start(self.fault.clone())?, blocking));
        Ok(Stream { context: self.clone(), id })
    }

    pub fn legacy_stream(self: &Arc<Self>) -> Stream {
        Stream { context: self.clone(), id: LEGACY }
    }

    /// The calling thread's own default stream, whose id is odd, unlike any handle.
    pub fn per_thread_stream(self: &Arc<Self>) -> Result<Stream> {
        let id = rustix::thread::gettid().as_raw_pid() as usize * 2 + 1;
        let is_started = self.queues.lock().contains_key(&id);
        match is_started {
            true => Ok(Stream { context: self.clone(), id }),
            false => self.start_stream(id, Blocking::Yes),
        }
    }

    pub fn synchronize(&self) -> Result {
        let tails: Vec<_> = self.queues.lock().values().map(|(q, _)| q.tail.clone()).collect();
        self.wait(&tails)
    }

    pub fn wait(&self, operations: &[Done]) -> Result {
        queue::wait(operations);
        self.check()
    }

    pub fn query(&self, operations: &[Done]) -> Result {
        // In this order, work that ends with a fault is never seen to have succeeded.
        let ended = operations.iter().all(|done| done.get().is_some());
        self.check()?;
        if ended { Ok(()) } else { Err(Error::quiet(NOT_READY)) }
    }

    /// Drops the work that has not started, and ends the threads.
    pub fn destroy(&self) {
        let _ = self.fault.set(CONTEXT_IS_DESTROYED);
        self.queues.lock().clear();
    }
}

#[derive(Clone)]
pub struct Stream {
    pub context: Arc<Context>,
    id: usize,
}

impl Stream {
    /// Queues `work` behind the stream's own work and `after`. An error from it is sticky.
    pub fn submit(
        &self,
        name: &'static str,
        after: Option<Done>,
        work: impl FnOnce() -> Result + Send + 'static,
    ) -> Result<Done> {
        let mut queues = self.context.queues.lock();
        let mut waits = self.frontier(&queues);
        waits.extend(after);
        if let Some((_, Blocking::Yes)) = queues.get(&self.id) {
            waits.extend(queues.get(&LEGACY).map(|(legacy, _)| legacy.tail.clone()));
        }
        let queue = queues.get_mut(&self.id);
        let done = queue.and_then(|(queue, _)| queue.push(name, waits, Box::new(work)));
        done.ok_or_else(|| Error::new(INVALID_HANDLE, "the stream was destroyed"))
    }

    /// The work that must end for the stream to be idle. For the legacy stream that includes the
    /// work of every blocking stream.
    fn frontier(&self, queues: &HashMap<usize, (Queue, Blocking)>) -> Vec<Done> {
        let counts =
            |id, blocking| id == self.id || (self.id == LEGACY && blocking == Blocking::Yes);
        let queues = queues.iter().filter(|(id, (_, blocking))| counts(**id, *blocking));
        queues.map(|(_, (queue, _))| queue.tail.clone()).collect()
    }

    pub fn synchronize(&self) -> Result {
        let frontier = self.frontier(&self.context.queues.lock());
        self.context.wait(&frontier)
    }

    pub fn query(&self) -> Result {
        self.context.query(&self.frontier(&self.context.queues.lock()))
    }

    pub fn destroy(&self) {
        if let Some((queue, _)) = self.context.queues.lock().get_mut(&self.id) {
            queue.close();
        }
    }

    /// Checks that an event or a function, made in `owner`, may be used on this stream.
    pub fn accepts(&self, owner: &Arc<Context>) -> Result {
        let same = Arc::ptr_eq(&self.context, owner);
        ensure!(same, INVALID_HANDLE, "the stream belongs to another context");
        Ok(())
    }
}
