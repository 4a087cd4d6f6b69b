//! The callee's side: a worker whose actors and tasks are Python's.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};
use std::time::Duration;

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::LocalBoxFuture;
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rustc_hash::FxHashMap;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use stayput::{DeathCause, Device, Error, TensorError, Yield};
use stayput_actor_core::driver::{
    self, ActorSpec, ActorType, Constructed, Failure, Inputs, Instance, Returned, publish,
};
use stayput_actor_core::internal::linked_type;
use stayput_gpu_objects::Envelope;
use stayput_library::python::Outline;

use crate::actors::HEADER;
use crate::errors::{OrRaise, raised};
use crate::hooks::Hook;
use crate::receiving::{Received, to_object};
use crate::sending::{Reader, Sent};
use crate::waiting::wait_for;

/// This process's `stayput._hosts.Worker`.
static WORKER: OnceLock<Py<PyAny>> = OnceLock::new();

#[derive(Clone)]
enum Argument {
    One(Arc<Envelope>),
    /// A Rust caller's list of refs.
    Several(Vec<Argument>),
}

impl Argument {
    fn to_object<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        match self {
            Self::One(envelope) => to_object(py, envelope),
            Self::Several(all) => all
                .iter()
                .map(|it| it.to_object(py))
                .collect::<PyResult<Vec<_>>>()?
                .into_bound_py_any(py),
        }
    }

    fn as_header(&self) -> Option<Arc<Envelope>> {
        let Self::One(envelope) = self else { return None };
        envelope.decode::<(HeaderMark, IgnoredAny)>().ok().map(|_| envelope.clone())
    }
}

/// [`HEADER`], and no other text.
struct HeaderMark;

impl<'de> Deserialize<'de> for HeaderMark {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let is_it = <&str>::deserialize(from)? == HEADER;
        is_it.then_some(Self).ok_or_else(|| serde::de::Error::custom("it is no header"))
    }
}

/// One call, from its start until Python has given its result. Any thread may.
#[pyclass(frozen, module = "stayput._native")]
pub struct Call {
    header: Option<Arc<Envelope>>,
    arguments: Mutex<Vec<Argument>>,
    stream: OnceLock<tokio::sync::Mutex<Yield<Sent>>>,
    result: Mutex<Option<oneshot::Sender<Returned>>>,
    /// What to call if the call is cancelled while it is awaited.
    on_cancel: Mutex<Option<Py<PyAny>>>,
    /// Its identity.
    #[pyo3(get)]
    id: String,
}

impl Call {
    fn reader(&self) -> Reader {
        if self.header.is_some() { Reader::Python } else { Reader::Rust }
    }

    fn end(&self, result: Returned) {
        self.arguments.lock().clear();
        self.result.lock().take().map(|sender| sender.send(result));
    }
}

/// Interrupts a thread, also in a system call.
struct Interrupt(libc::pthread_t);

impl Wake for Interrupt {
    fn wake(self: Arc<Self>) {
        // SAFETY: it is the main thread, which lasts as long as the process.
        unsafe { libc::pthread_kill(self.0, libc::SIGINT) };
    }
}

#[pymethods]
impl Call {
    /// `None` for a call from Rust.
    fn header<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let read =
            |header: &Envelope| header.decode::<(HeaderMark, Received)>().or_raise()?.1.bind(py);
        self.header.as_deref().map(read).transpose()
    }

    /// Makes the objects anew each time.
    fn arguments<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let values = self.arguments.lock().clone();
        values.iter().map(|value| value.to_object(py)).collect()
    }

    /// Takes the last argument for the stream that [`send`](Self::send) yields to.
    fn open_stream(&self, limit: usize) -> PyResult<()> {
        let Some(Argument::One(last)) = self.arguments.lock().pop() else {
            return Err(PyValueError::new_err("the call has no stream"));
        };
        let mut stream: Yield<Sent> = last.decode().or_raise()?;
        stream.set_limit(limit);
        self.stream.get_or_init(|| stream.into());
        Ok(())
    }

    fn send(&self, item: &Bound<'_, PyAny>) -> PyResult<()> {
        let value = Sent::new(item, self.reader())?;
        let sent =
            async { self.stream.get().expect("it was opened").lock().await.send(value).await };
        wait_for(item.py(), sent)?.or_raise()
    }

    fn finish(&self, value: &Bound<'_, PyAny>) -> PyResult<()> {
        self.end(publish(Sent::new(value, self.reader())?));
        Ok(())
    }

    fn finish_several(&self, values: Vec<Bound<'_, PyAny>>) -> PyResult<()> {
        let sent = values.iter().map(|value| Sent::new(value, self.reader()));
        let mut sent = sent.collect::<PyResult<Vec<_>>>()?.into_iter();
        self.end(publish(Sent::of_several(&mut sent, values.len())));
        Ok(())
    }

    fn fail(&self, traceback: String, pickled: Vec<u8>) {
        self.end(Err(raised(traceback, pickled)));
    }

    /// Fails it as a call to an actor that has ended itself.
    fn fail_as_ended(&self, actor: &str, reason: String) {
        self.end(Err(Error::ended(actor, DeathCause::Crashed(reason), true).into()));
    }

    /// For a call that another thread runs.
    fn on_cancel(&self, callback: Py<PyAny>) {
        let earlier = self.on_cancel.lock().replace(callback);
        drop(earlier);
    }

    /// For a task, which the main thread runs: that gets SIGINT if the call is cancelled.
    fn interrupt_on_cancel(&self) {
        // SAFETY: it has no preconditions.
        let thread = unsafe { libc::pthread_self() };
        // SAFETY: neither has any.
        if unsafe { libc::gettid() == libc::getpid() } {
            driver::wake_on_cancel(Waker::from(Arc::new(Interrupt(thread))));
        }
    }
}

/// Without this a lane's thread would be a new one to Python for each call, and lose its locals.
fn keep_thread_state(_attached: Python<'_>) {
    thread_local!(static IS_KEPT: Cell<bool> = const { Cell::new(false) });
    if !IS_KEPT.replace(true) {
        // SAFETY: the thread is attached, so this only counts one more user of its state.
        unsafe { pyo3::ffi::PyGILState_Ensure() };
    }
}

/// A call that has been handed to Python.
struct Running(Option<Py<Call>>, oneshot::Receiver<Returned>);

impl Running {
    fn start(
        mut inputs: Inputs,
        start: impl for<'py> FnOnce(&Bound<'py, Call>) -> PyResult<()>,
    ) -> Result<Self, Failure> {
        let (mut arguments, (sender, result)) =
            (inputs.take_rest(Argument::One, Argument::Several)?, oneshot::channel());
        let header = arguments.first().and_then(Argument::as_header);
        arguments.drain(..header.iter().len());
        let (arguments, sender, (stream, on_cancel)) =
            (arguments.into(), Some(sender).into(), Default::default());
        let id = driver::running_call().map(|id| id.to_string()).unwrap_or_default();
        let call = Call { header, arguments, stream, result: sender, on_cancel, id };
        Python::attach(|py| {
            keep_thread_state(py);
            let call = Bound::new(py, call).and_then(|call| start(&call).map(|()| call));
            let call = call.map_err(|error| raised(error.to_string(), Vec::new()))?;
            let is_running = call.get().result.lock().is_some();
            Ok(Self(is_running.then(|| call.unbind()), result))
        })
    }

    async fn result(mut self) -> Returned {
        let result = (&mut self.1).await;
        result.expect("this holds the call until it has ended")
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let Some(call) = self.0.take() else { return };
        Python::attach(|py| {
            let (call, is_cancelled) = (call.bind(py).get(), call.get().result.lock().is_some());
            let callback = call.on_cancel.lock().take();
            if let Some(Err(error)) = callback.filter(|_| is_cancelled).map(|it| it.call0(py)) {
                error.write_unraisable(py, None);
            }
        });
    }
}

struct Hosted {
    spec: &'static ActorSpec,
    is_actor: bool,
}

fn worker(py: Python<'_>) -> &Bound<'_, PyAny> {
    WORKER.get().expect("it is set before any call").bind(py)
}

impl Instance for Hosted {
    fn run(&self, method: u32, inputs: Inputs) -> LocalBoxFuture<'_, Returned> {
        let name = self.spec.methods[method as usize].name;
        Box::pin(async move {
            let run = |call: &Bound<'_, Call>| match self.is_actor {
                true => worker(call.py())
                    .call_method1(pyo3::intern!(call.py(), "run_method"), (name, call))
                    .map(drop),
                false => worker(call.py())
                    .call_method1(pyo3::intern!(call.py(), "run_task"), (call,))
                    .map(drop),
            };
            Running::start(inputs, run)?.result().await
        })
    }

    fn stop(&self) -> LocalBoxFuture<'_, Result<(), Failure>> {
        let stop = || Python::attach(|py| worker(py).call_method0("stop").map(drop));
        let stopped = async move { if self.is_actor { stop() } else { Ok(()) } };
        stopped
            .map(|result| result.map_err(|error| raised(error.to_string(), Vec::new())))
            .boxed_local()
    }
}

fn actor_type(key: &str) -> Option<ActorType> {
    let outline = Outline::from_key(key)?;
    let (is_actor, spec) = (outline.is_actor, outline.spec());
    let construct = move |inputs| -> LocalBoxFuture<'static, _> {
        Box::pin(async move {
            if is_actor {
                let construct = |call: &Bound<'_, Call>| {
                    worker(call.py()).call_method1("construct", (call,)).map(drop)
                };
                Running::start(inputs, construct)?.result().await?;
            }
            Ok(Constructed::Shared(Arc::new(Hosted { spec, is_actor })))
        })
    };
    Some(ActorType { spec, construct: Box::leak(Box::new(construct)) })
}

/// `None` if that thread runs no Python, or something keeps the GIL for long.
fn stack_of(thread: u64) -> Option<Vec<String>> {
    static STACK_OF: Hook = Hook::named("stack_of");
    let ask = move |py: Python<'_>| STACK_OF.get(py).ok()?.call1((thread,)).ok()?.extract().ok();
    let (tell, told) = std::sync::mpsc::channel();
    std::thread::Builder::new().spawn(move || tell.send(Python::try_attach(ask))).ok()?;
    told.recv_timeout(Duration::from_secs(1)).ok()??
}

/// Hosts actors and tasks until the process ends. `gpus` has the ids of those that it was given.
#[pyfunction]
pub fn serve(py: Python<'_>, worker: Py<PyAny>, gpus: Vec<String>) {
    WORKER.get_or_init(|| worker);
    driver::INTERPRETER.get_or_init(|| stack_of);
    let types = Mutex::new(FxHashMap::default());
    let catalogue = move |key: &str| {
        let mut types = types.lock();
        if !types.contains_key(key) {
            types.insert(key.to_owned(), linked_type(key).or_else(|| actor_type(key))?);
        }
        types.get(key).copied()
    };
    // GPUs that `init` was only told of are a resource and nothing more.
    let assign = move |kind: &str, count| -> Result<(), TensorError> {
        let is_real = gpus.iter().any(|id| id.parse::<u32>().is_err());
        if is_real {
            Device::assign_by_id(kind, &gpus)
        } else {
            Device::assign(kind, count).or(Ok(()))
        }
    };
    py.detach(|| driver::serve(Box::new(catalogue), assign))
}

#[pyfunction]
pub fn make_task_last(py: Python<'_>) -> PyResult<()> {
    wait_for(py, driver::make_task_last())?.or_raise()
}

#[pyfunction]
pub fn is_cancelled() -> bool {
    stayput::is_cancelled()
}
