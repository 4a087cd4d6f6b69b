//! One call on its lane's thread, from its start until its result is with the system lane.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::panic::{self, AssertUnwindSafe};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use futures::FutureExt;
use stayput_gpu_objects::{Envelope, ObjectId, check_devices};
use stayput_scheduler::DeathCause;
use tracing::{Instrument, Span};

use super::actor::{Constructed, Failure, Inputs, Instance};
use super::waits::{RUNNING, Running};
use super::{Host, Job};
use crate::proto::error::bounded;
use crate::proto::spec::CONSTRUCTOR;
use crate::shell::hosting::Hosted;
use crate::shell::journal::Ran;
use crate::{Error, Result};

thread_local! {
    static PANIC_LOCATION: Cell<Option<String>> = const { Cell::new(None) };
}

/// The actor, as its default lane has it.
pub(super) type OwnInstance = Rc<RefCell<Option<Constructed>>>;
/// The actor, as user lanes have it.
pub(super) type SharedInstance = Arc<dyn Instance + Send + Sync>;

type Returned = Result<Envelope, Failure>;

/// Has a method's panic reported with its place in the source.
pub(super) fn note_panic_locations() {
    let previous = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        let _ = PANIC_LOCATION
            .try_with(|location| location.set(info.location().map(ToString::to_string)));
        previous(info);
    }));
}

pub(super) struct Call {
    pub host: Arc<Host>,
    /// The lane's position, and the thread's in it.
    pub place: (usize, usize),
    pub own: OwnInstance,
    pub shared: Option<SharedInstance>,
    pub job: Box<Job>,
    pub is_cancelled: bool,
}

impl Call {
    /// This future is made for every call, so all that need not be in it is kept out.
    pub async fn run(mut self) {
        let (start, span) = (Instant::now(), self.span());
        let (host, call, trace) = (self.host.clone(), self.job.object, self.trace());
        let running = Running { host, call, trace, saving: RefCell::default() };
        let ended = {
            let invoke = pin!(self.invoke());
            RUNNING.scope(running, AssertUnwindSafe(invoke).catch_unwind()).instrument(span).await
        };
        self.end(start, ended);
    }

    fn trace(&self) -> ObjectId {
        self.job.lineage.map_or(self.job.object, |lineage| lineage.trace)
    }

    fn span(&self) -> Span {
        let Self { host, job, .. } = self;
        tracing::info_span!(
            target: "stayput", "call", actor = &*host.name, method = host.method(job).name,
            call = %job.object, parent = job.lineage.map(|lineage| display(lineage.parent)),
            trace = %self.trace()
        )
    }

    /// Runs the method, unless it is cancelled by the time that it waits, and then waits for its
    /// checkpoints.
    async fn invoke(&mut self) -> Returned {
        let Self { host, own, shared, job, is_cancelled, .. } = self;
        let call = job.object;
        if *is_cancelled {
            return Err(Error::Cancelled { object: call }.into());
        }
        // Work that an earlier call queued may have failed since.
        check_devices().map_err(Error::from)?;
        let value = {
            let mut method = pin!(run_method(host, own, shared.take(), job));
            poll_fn(|context| unless_cancelled(host, call, method.as_mut(), context)).await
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

    fn end(self, start: Instant, ended: Result<Returned, Box<dyn Any + Send>>) {
        let Self { host, place, job, .. } = self;
        let (spec, panicked) = (host.method(&job), ended.is_err());
        let Job { object, caller, method, lineage, .. } = *job;
        let value = outcome((&host.name, spec.name), ended);
        host.runtime.journal.lock().note_call(Ran {
            call: object,
            lineage,
            actor: host.name.clone(),
            method: spec.name,
            lane: host.spec.lanes[spec.lane].name,
            start,
            end: Instant::now(),
            failed: value.is_err(),
        });
        let fatal = value.as_ref().err().filter(|_| panicked || method == CONSTRUCTOR);
        let cause = if panicked { DeathCause::Panicked } else { DeathCause::Crashed };
        // A failed device is the first cause of whatever else went wrong.
        let (value, crash) = match (host.device_failure(), fatal.map(Error::to_string).map(cause)) {
            (Some((error, cause)), _) => (Err(error), Some(cause)),
            (None, crash) => (value, crash),
        };
        host.update(|state| {
            if crash.is_some() {
                state.mailbox.handle_crash();
                host.close();
            }
            if !state.suspended.is_empty() || !state.cancelled.is_empty() {
                state.suspended.remove(&object);
                state.cancelled.remove(&object);
            }
            state.lanes.note_end(place);
            state.mailbox.handle_end(object);
        });
        host.runtime.helping_with_call(|| match value {
            Ok(envelope) => host.finish_after_work(object, caller, envelope),
            Err(error) => {
                host.finish(object, caller, Err(error));
                crash.into_iter().for_each(|cause| host.crash(cause));
            }
        });
    }
}

async fn run_method(
    host: &Host,
    own: &OwnInstance,
    shared: Option<SharedInstance>,
    job: &mut Job,
) -> Returned {
    let mut inputs = || Inputs::new(std::mem::take(&mut job.arguments), job.fetched.take());
    if job.method == CONSTRUCTOR {
        let constructed = (host.construct)(inputs()).await?;
        if let Constructed::Shared(shared) = &constructed {
            host.state.lock().lanes.shared = Some(shared.clone());
        }
        own.replace(Some(constructed));
        return crate::host::actor::publish(());
    }
    let instance = shared.map(Constructed::Shared).or_else(|| own.borrow().clone());
    instance.expect("the constructor runs first").instance().run(job.method, inputs()).await
}

fn unless_cancelled(
    host: &Host,
    call: ObjectId,
    method: Pin<&mut impl Future<Output = Returned>>,
    context: &mut Context<'_>,
) -> Poll<Returned> {
    let polled = method.poll(context);
    if polled.is_pending() {
        let mut state = host.state.lock();
        if state.cancelled.contains(&call) {
            return Poll::Ready(Err(Error::Cancelled { object: call }.into()));
        }
        state.suspended.insert(call, context.waker().clone());
    }
    polled
}

pub(super) fn outcome(
    (actor, method): (&str, &str),
    ended: Result<Returned, Box<dyn Any + Send>>,
) -> Result<Envelope> {
    match ended {
        Ok(Ok(envelope)) => Ok(envelope),
        Ok(Err(Failure::Runtime(error))) => Err(error),
        Ok(Err(Failure::Returned(cause))) => Err(Error::Method {
            actor: actor.to_owned(),
            method: method.to_owned(),
            cause: bounded(cause),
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
                location: PANIC_LOCATION.take().unwrap_or_else(|| "an unknown place".to_owned()),
            })
        }
    }
}
