//! One rank of a non-blocking communicator, on a stream of its own.
//!
//! Invariants:
//!
//! 1. A call only starts work: a thread of NCCL's connects to the peers and then launches the
//!    kernels. Until the communicator's state is "success" it takes no other call, and an idle
//!    stream means nothing.
//! 2. Memory that NCCL was given is reused only after (1) and an idle stream, or after an abort has
//!    returned and the stream has drained.
//! 3. An abort can wait for other ranks and for any kernel on the device, so it runs on a thread of
//!    its own, and nobody waits for it longer than [`ABORT_PATIENCE`].

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use parking_lot::Mutex;

use super::call::{Call, Position};
use super::library::{Config, Library, RawComm, UniqueId};
use crate::cuda::gpu::Gpu;
use crate::cuda::handles::OwnedStream;
use crate::{BoxError, Communicator, DeviceContext, GiveUp, Operation, Region};

const OPERATION: &str = "an NCCL operation";
const SPIN: Duration = Duration::from_micros(200);
const LONGEST_SLEEP: Duration = Duration::from_millis(2);
/// An abort that nothing holds up can take half a second, the period of one of NCCL's threads.
const ABORT_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Comm {
    position: Position,
    /// `None` once it has been aborted.
    handle: Option<Handle>,
}

#[derive(Clone)]
struct Handle {
    nccl: &'static Library,
    raw: RawComm,
    gpu: Gpu,
    stream: Arc<OwnedStream>,
}

// SAFETY: any thread may use a communicator while no other does, and a `Handle` has one user.
unsafe impl Send for Handle {}

impl Comm {
    pub fn join(
        nccl: &'static Library,
        position: Position,
        id: UniqueId,
        mut config: Config,
        give_up: GiveUp<'_>,
    ) -> Result<Self, BoxError> {
        let Position { device, rank, size } = position;
        if rank >= size || c_int::try_from(size).is_err() {
            return Err(format!("NCCL cannot be rank {rank} of {size}").into());
        }
        // NCCL takes its device from the thread's context.
        let gpu = *device.context::<Gpu>()?;
        gpu.bind()?;
        let stream = Arc::new(gpu.context.new_stream()?);
        let mut raw = ptr::null_mut();
        // SAFETY: the pointers are to live locals, with which NCCL is done when it returns.
        let code = unsafe {
            (nccl.ncclCommInitRankConfig)(&mut raw, size as c_int, id, rank as c_int, &mut config)
        };
        // Even a call that failed may have made a communicator, which the drop then aborts.
        let handle = (!raw.is_null()).then(|| Handle { nccl, raw, gpu, stream });
        let comm = Self { position, handle };
        nccl.check("ncclCommInitRankConfig", code)?;
        let handle = comm.handle.as_ref().ok_or("NCCL made no communicator")?;
        poll(give_up, || handle.is_ready("ncclCommInitRankConfig"))?;
        Ok(comm)
    }

    /// Queues each launch once NCCL has taken the one before, and waits for the device once.
    fn launch(
        &mut self,
        launches: &mut [&mut [Operation]],
        give_up: GiveUp<'_>,
    ) -> Result<(), BoxError> {
        let handle = self.handle.as_ref().ok_or("the NCCL communicator has been aborted")?;
        let queued = launches.iter().try_for_each(|operations| {
            let calls = self.position.calls(operations)?;
            // SAFETY: the calls are this position's, and their memory is kept as invariant 2 says.
            unsafe { handle.start(&calls) }?;
            poll(give_up, || handle.is_ready(OPERATION))
        });
        // The state is read again, because a failure can make the kernels return early.
        let is_finished =
            || handle.is_idle().and_then(|idle| Ok(handle.is_ready(OPERATION)? && idle));
        let outcome = queued.and_then(|()| poll(give_up, is_finished));
        if let Some(handle) = self.handle.take_if(|_| outcome.is_err()) {
            handle.abort(launches.iter_mut().flat_map(|operations| operations.iter_mut()));
        }
        outcome
    }
}

impl Communicator for Comm {
    fn run(&mut self, operations: &mut [Operation], give_up: GiveUp<'_>) -> Result<(), BoxError> {
        self.launch(&mut [operations], give_up)
    }

    fn run_each(
        &mut self,
        launches: &mut [Vec<Operation>],
        give_up: GiveUp<'_>,
    ) -> Result<(), BoxError> {
        self.launch(&mut Vec::from_iter(launches.iter_mut().map(Vec::as_mut_slice)), give_up)
    }

    fn can_merge(&self) -> bool {
        true
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        if let Some(handle) = self.handle.take() {
            handle.abort([]);
        }
    }
}

impl Handle {
    /// # Safety
    ///
    /// As for [`Call::issue`].
    unsafe fn start(&self, calls: &[Call]) -> Result<(), BoxError> {
        let (nccl, stream) = (self.nccl, self.stream.raw());
        self.gpu.bind()?;
        // SAFETY: the caller's promise. The group is this thread's, so it is ended whatever fails.
        unsafe {
            nccl.check("ncclGroupStart", (nccl.ncclGroupStart)())?;
            let issued = calls.iter().try_for_each(|call| call.issue(nccl, self.raw, stream));
            let ended = (nccl.ncclGroupEnd)();
            issued?;
            nccl.check("ncclGroupEnd", ended).map(drop)
        }
    }

    /// Whether NCCL's own thread has done with the last call.
    fn is_ready(&self, call: &str) -> Result<bool, BoxError> {
        let mut state = 0;
        // SAFETY: the communicator is live, and so is the integer.
        let code = unsafe { (self.nccl.ncclCommGetAsyncError)(self.raw, &mut state) };
        self.nccl.check("ncclCommGetAsyncError", code)?;
        self.nccl.check(call, state)
    }

    fn is_idle(&self) -> Result<bool, BoxError> {
        Ok(self.stream.is_idle()?)
    }

    /// Ends the communicator. If that takes too long, the operations' memory goes to the aborting
    /// thread, which keeps it until the device has done with it, or else for good.
    fn abort<'a>(self, operations: impl IntoIterator<Item = &'a mut Operation>) {
        let kept = Arc::new(Mutex::new(Vec::new()));
        let (stopped, has_stopped) = mpsc::channel();
        let abort = {
            let kept = kept.clone();
            move || {
                if self.stop() {
                    let _ = stopped.send(());
                } else {
                    mem::forget(kept);
                }
            }
        };
        if thread::Builder::new().name("stayput-nccl-abort".into()).spawn(abort.clone()).is_ok() {
            drop(abort);
        } else {
            abort();
        }
        if has_stopped.recv_timeout(ABORT_PATIENCE).is_err() {
            kept.lock().extend(operations.into_iter().flat_map(take_memory).flatten());
        }
    }

    /// Whether the device is known to run nothing more of this communicator's.
    fn stop(self) -> bool {
        // A context that has faulted must not keep NCCL's threads and sockets alive.
        let _ = self.gpu.bind();
        // SAFETY: the communicator is live, and this is its last use.
        let code = unsafe { (self.nccl.ncclCommAbort)(self.raw) };
        let aborted = self.nccl.check("ncclCommAbort", code).is_ok_and(|complete| complete);
        aborted && poll(&|| false, || self.is_idle()).is_ok() || self.gpu.check().is_err()
    }
}

fn take_memory(operation: &mut Operation) -> [Option<Region>; 2] {
    let (source, target) = match operation {
        Operation::Send { source, .. } | Operation::Broadcast { source } => (Some(source), None),
        Operation::Receive { target, .. } | Operation::BroadcastFrom { target, .. } => {
            (None, Some(target))
        }
        Operation::AllReduce { source, target, .. }
        | Operation::AllGather { source, target }
        | Operation::ReduceScatter { source, target, .. } => (Some(source), Some(target)),
        Operation::Reduce { source, target, .. } => (Some(source), target.as_mut()),
    };
    [source.cloned(), target.map(|target| target.take().freeze())]
}

/// Spins, and then sleeps for a sixteenth of the time so far, which bounds the delay that it adds.
fn poll(
    give_up: GiveUp<'_>,
    mut is_done: impl FnMut() -> Result<bool, BoxError>,
) -> Result<(), BoxError> {
    let start = Instant::now();
    while !is_done()? {
        if give_up() {
            return Err("gave up waiting for the other NCCL ranks".into());
        }
        match start.elapsed() {
            waited if waited < SPIN => thread::yield_now(),
            waited => thread::sleep(LONGEST_SLEEP.min(waited / 16)),
        }
    }
    Ok(())
}
