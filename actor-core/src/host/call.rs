//! One call on its lane's thread, from its start until its result is with the system lane.

use std::any::Any;
use std::cell::RefCell;
use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use futures::FutureExt;
use stayput_gpu_objects::{Envelope, ObjectId, check_devices};
use stayput_scheduler::DeathCause;
use tracing::{Instrument, Span};

use super::actor::{Constructed, Instance};
use super::background::panic_location;
use super::failure::{Failure, Returned, publish};
use super::inputs::Inputs;
use super::waits::{RUNNING, Running};
use super::{Host, Job, batch};
use crate::proto::error::bounded;
use crate::proto::spec::CONSTRUCTOR;
use crate::shell::hosting::Hosted;
use crate::{Error, Result};

/// The actor, as its default lane has it.
pub(super) type OwnInstance = Rc<RefCell<Option<Constructed>>>;
/// The actor, as user lanes have it.
pub(super) type SharedInstance = Arc<dyn Instance + Send + Sync>;

/// The error is a panic's payload.
type Ended = Result<Returned, Box<dyn Any + Send>>;

pub(super) struct Call {
    pub host: Arc<Host>,
    /// The lane's position, and the thread's in it.
    pub place: (usize, usize),
    pub own: OwnInstance,
    pub shared: Option<SharedInstance>,
    pub job: Box<Job>,
    pub is_cancelled: bool,
    pub start: Instant,
}

impl Call {
    /// This future is made for every call, so all that need not be in it is kept out.
    pub async fn run(mut self) {
        if let Some(batch) = self.job.method.spec.batch {
            return Box::pin(batch::run(self, batch)).await;
        }
        let (start, deadline) = (self.start, self.job.deadline.map(|deadline| deadline.at));
        let ended = match self.job.check_wanted(self.is_cancelled).map(|()| self.job.inputs()) {
            Ok(inputs) => self.execute(inputs, Vec::new(), deadline).await,
            Err(error) => Ok(Err(error.into())),
        };
        let (value, crash) = self.judge(ended);
        self.release(crash.is_some(), &[]);
        let Self { host, job, .. } = self;
        host.runtime.helping_with_call(|| {
            host.deliver(*job, start, value);
            crash.into_iter().for_each(|cause| host.crash(cause));
        });
    }

    /// Runs the method, for this call or else for those of a `batch`.
    pub async fn execute(
        &mut self,
        inputs: Inputs,
        batch: Vec<ObjectId>,
        deadline: Option<Instant>,
    ) -> Ended {
        let (host, call, trace, span) =
            (self.host.clone(), self.job.object, self.trace(), self.span());
        let running = Running { host, call, batch, trace, deadline, saving: RefCell::default() };
        let invoke = pin!(self.invoke(inputs));
        RUNNING.scope(running, AssertUnwindSafe(invoke).catch_unwind()).instrument(span).await
    }

    fn trace(&self) -> ObjectId {
        self.job.lineage.map_or(self.job.object, |lineage| lineage.trace)
    }

    fn span(&self) -> Span {
        let Self { host, job, .. } = self;
        tracing::info_span!(
            target: "stayput", "call", actor = &*host.name, method = job.method.spec.name,
            call = %job.object, parent = job.lineage.map(|lineage| display(lineage.parent)),
            trace = %self.trace()
        )
    }

    /// Runs the method, unless it is cancelled by the time that it waits, and then waits for its
    /// checkpoints.
    async fn invoke(&mut self, inputs: Inputs) -> Returned {
        let Self { host, own, shared, job, .. } = self;
        // Work that an earlier call queued may have failed since.
        check_devices().map_err(Error::from)?;
        let value = {
            let mut method = pin!(run_method(host, own, shared.take(), job.method.number, inputs));
            poll_fn(|context| unless_cancelled(method.as_mut(), context)).await
        };
        let saving = RUNNING.with(|running| running.saving.take());
        if saving.is_empty() {
            return value;
        }
        Box::pin(async move {
            for mut saving in saving {
                saving.reply().await?;
            }
            value
        })
        .await
    }

    /// The result, and why the actor must end if it must.
    pub fn judge(&self, ended: Ended) -> (Result<Arc<Envelope>>, Option<DeathCause>) {
        let (method, panicked) = (self.job.method, ended.is_err());
        let value = outcome((&self.host.name, method.spec.name), ended);
        let fatal = value.as_ref().err().filter(|_| panicked || method.number == CONSTRUCTOR);
        let cause = if panicked { DeathCause::Panicked } else { DeathCause::Crashed };
        // A failed device is the first cause of whatever else went wrong.
        match (self.host.device_failure(), fatal.map(Error::to_string).map(cause)) {
            (Some((error, cause)), _) => (Err(error), Some(cause)),
            (None, crash) => (value, crash),
        }
    }

    /// Gives up its place on the lane. `others` have run in its batch.
    pub fn release(&self, has_crashed: bool, others: &[Box<Job>]) {
        self.host.update(|state| {
            if has_crashed {
                state.mailbox.handle_crash();
                self.host.close();
            }
            for Job { object, .. } in others.iter().chain([&self.job]).map(Box::as_ref) {
                if !state.suspended.is_empty() || !state.cancelled.is_empty() {
                    state.suspended.remove(object);
                    state.cancelled.remove(object);
                }
                state.begun.remove(object);
                state.mailbox.handle_end(*object);
            }
            state.lanes.note_end(self.place);
        });
    }
}

async fn run_method(
    host: &Host,
    own: &OwnInstance,
    shared: Option<SharedInstance>,
    method: u32,
    inputs: Inputs,
) -> Returned {
    if method == CONSTRUCTOR {
        let constructed = (host.construct)(inputs).await?;
        if let Constructed::Shared(shared) = &constructed {
            host.state.lock().lanes.shared = Some(shared.clone());
        }
        own.replace(Some(constructed));
        return publish(());
    }
    let instance = shared.map(Constructed::Shared).or_else(|| own.borrow().clone());
    instance.expect("the constructor runs first").instance().run(method, inputs).await
}

fn unless_cancelled(
    method: Pin<&mut impl Future<Output = Returned>>,
    context: &mut Context<'_>,
) -> Poll<Returned> {
    let polled = method.poll(context);
    if polled.is_ready() {
        return polled;
    }
    RUNNING.with(|running| {
        let mut state = running.host.state.lock();
        if running.is_cancelled(&state) {
            return Poll::Ready(Err(Error::cancelled(running.call).into()));
        }
        state.suspended.extend(running.calls().iter().map(|&call| (call, context.waker().clone())));
        Poll::Pending
    })
}

pub(super) fn outcome((actor, method): (&str, &str), ended: Ended) -> Result<Arc<Envelope>> {
    match ended {
        Ok(Ok(envelope)) => Ok(envelope),
        Ok(Err(Failure::Runtime(error))) => Err(error),
        Ok(Err(Failure::Returned(cause, value))) => Err(Error::Method {
            actor: actor.to_owned(),
            method: method.to_owned(),
            cause: bounded(cause),
            value,
        }),
        Err(payload) => {
            let text = payload
                .downcast_ref::<&str>()
                .copied()
                .or(payload.downcast_ref::<String>().map(String::as_str));
            Err(Error::Panic {
                actor: actor.to_owned(),
                method: method.to_owned(),
                message: bounded(text.unwrap_or("(not text)").to_owned()),
                location: panic_location(),
            })
        }
    }
}
