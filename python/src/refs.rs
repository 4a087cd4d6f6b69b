//! Refs: making, reading, awaiting and cancelling them.

use std::hash::{Hash, Hasher};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::channel::mpsc;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyType};
use stayput_actor_core::driver;

use crate::errors::OrRaise;
use crate::hooks::Hook;
use crate::receiving::to_object;
use crate::sending::{Reader, Sent};
use crate::streams::Stream;
use crate::value::{Value, split};
use crate::waiting::{wait_for, wait_within};

static AWAIT: Hook = Hook::named("await_ref");
static FUTURE: Hook = Hook::named("future_of");
static ON_COMPLETED: Hook = Hook::named("on_completed");

/// The result of a call, or a value given to `put`.
#[pyclass(frozen, eq, hash, weakref, module = "stayput")]
pub struct ObjectRef {
    object: stayput::ObjectRef<Value>,
    /// Whether it is a call's only ref, and has been neither read nor passed on.
    is_unread: AtomicBool,
}

impl ObjectRef {
    pub fn new(object: stayput::ObjectRef<Value>) -> Self {
        Self { object, is_unread: false.into() }
    }

    /// If the call raises, and this is dropped unread, the error is logged.
    pub fn of_call(object: stayput::ObjectRef<Value>) -> Self {
        static IS_QUIET: LazyLock<bool> = LazyLock::new(|| {
            std::env::var_os("RAY_IGNORE_UNHANDLED_ERRORS").is_some_and(|it| it == "1")
        });
        Self { object, is_unread: (!*IS_QUIET).into() }
    }

    /// The ref, to be read or passed on.
    pub fn claim(&self) -> &stayput::ObjectRef<Value> {
        self.is_unread.store(false, Ordering::Relaxed);
        &self.object
    }

    pub fn is_finished(&self) -> bool {
        driver::is_finished(&self.object)
    }
}

impl Drop for ObjectRef {
    fn drop(&mut self) {
        if *self.is_unread.get_mut() {
            driver::log_failure(&self.object);
        }
    }
}

impl PartialEq for ObjectRef {
    fn eq(&self, other: &Self) -> bool {
        self.object == other.object
    }
}

impl Hash for ObjectRef {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.object.hash(state);
    }
}

#[pymethods]
impl ObjectRef {
    /// The object's identity, the same in every process.
    fn hex(&self) -> String {
        self.object.id().to_string().bytes().map(|byte| format!("{byte:02x}")).collect()
    }

    /// The same, as bytes.
    fn binary<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, self.object.id().to_string().as_bytes())
    }

    /// A `concurrent.futures.Future` of the value.
    fn future<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        FUTURE.get(this.py())?.call1((this,))
    }

    fn _on_completed(this: &Bound<'_, Self>, callback: &Bound<'_, PyAny>) -> PyResult<()> {
        ON_COMPLETED.get(this.py())?.call1((this, callback)).map(drop)
    }

    fn _cancel(&self, by_force: bool, upstream: bool) -> PyResult<()> {
        match (by_force, upstream) {
            (true, _) => driver::cancel_by_force(&self.object).or_raise()?,
            (false, true) => self.object.cancel_upstream(),
            (false, false) => self.object.cancel(),
        }
        Ok(())
    }

    fn _split(&self, count: usize) -> Vec<Self> {
        split(self.claim().clone(), count).into_iter().map(Self::new).collect()
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        AWAIT.get(this.py())?.call1((this,))
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.object)
    }

    fn __copy__(&self) -> Self {
        Self::new(self.claim().clone())
    }

    fn __deepcopy__(&self, _memo: &Bound<'_, PyAny>) -> Self {
        self.__copy__()
    }

    fn __reduce__(&self) -> PyResult<()> {
        Err(PyTypeError::new_err(
            "an ObjectRef can be pickled only in an argument, a result or put(), where it is counted",
        ))
    }

    #[classmethod]
    fn __class_getitem__<'py>(
        class: &Bound<'py, PyType>,
        item: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        class.py().import("types")?.getattr("GenericAlias")?.call1((class, item))
    }
}

#[pyfunction]
pub fn put(value: &Bound<'_, PyAny>) -> PyResult<ObjectRef> {
    driver::put_as(&Sent::new(value, Reader::Python)?).map(ObjectRef::new).or_raise()
}

/// The values, or `None` once the time is up.
#[pyfunction]
pub fn get<'py>(
    py: Python<'py>,
    refs: Vec<Bound<'py, ObjectRef>>,
    timeout: Option<f64>,
) -> PyResult<Option<Vec<Bound<'py, PyAny>>>> {
    let fetch = |object: &Bound<'_, ObjectRef>| driver::fetch_encoded(object.get().claim());
    let values = match &refs[..] {
        [one] => wait_within(py, timeout, fetch(one))?.map(|value| value.map(|it| vec![it])),
        _ => {
            wait_within(py, timeout, stayput::try_join_all(Vec::from_iter(refs.iter().map(fetch))))?
        }
    };
    values.map(|values| values.or_raise()?.iter().map(|it| to_object(py, it)).collect()).transpose()
}

/// Waits until `count` of some refs and streams are ready, and gives the positions of all that are.
#[pyfunction]
pub fn wait(
    py: Python<'_>,
    items: Vec<Bound<'_, PyAny>>,
    count: usize,
    timeout: Option<f64>,
) -> PyResult<Vec<usize>> {
    let is_finished = |item: &Bound<'_, PyAny>| {
        item.cast_exact::<ObjectRef>().is_ok_and(|it| it.get().is_finished())
    };
    let (mut ready, pending): (Vec<_>, Vec<_>) =
        (0..items.len()).partition(|&at| is_finished(&items[at]));
    if ready.len() >= count {
        return Ok(ready);
    }
    let readiness = |at: usize| -> PyResult<BoxFuture<'static, usize>> {
        let ready = match items[at].cast_exact::<ObjectRef>() {
            Ok(object) => stayput::wait([object.get().object.clone()], 1, None).map(drop).boxed(),
            Err(_) => items[at].cast_exact::<Stream>()?.get().ready().boxed(),
        };
        Ok(ready.map(move |()| at).boxed())
    };
    let mut pending =
        pending.into_iter().map(readiness).collect::<PyResult<FuturesUnordered<_>>>()?;
    let enough = async {
        while ready.len() < count
            && let Some(at) = pending.next().await
        {
            ready.push(at);
        }
    };
    wait_within(py, timeout, enough)?;
    ready.sort_unstable();
    Ok(ready)
}

type Wait = BoxFuture<'static, u64>;

/// Many waits, for one thread that calls back as each ends.
#[pyclass(frozen, module = "stayput._native")]
pub struct Waits {
    more: mpsc::UnboundedSender<Wait>,
    under_way: tokio::sync::Mutex<(mpsc::UnboundedReceiver<Wait>, FuturesUnordered<Wait>)>,
}

#[pymethods]
impl Waits {
    #[new]
    fn new() -> Self {
        let (more, added) = mpsc::unbounded();
        Self { more, under_way: (added, FuturesUnordered::new()).into() }
    }

    /// It ends when a ref's value is here, or a stream's next ref.
    fn add(&self, item: &Bound<'_, PyAny>, number: u64) -> PyResult<()> {
        let ready = match item.cast_exact::<ObjectRef>() {
            Ok(object) => driver::fetch_encoded(object.get().claim()).map(drop).boxed(),
            Err(_) => item.cast_exact::<Stream>()?.get().ready().boxed(),
        };
        let _ = self.more.unbounded_send(ready.map(move |()| number).boxed());
        Ok(())
    }

    /// The number of the next to end.
    fn next(&self, py: Python<'_>) -> PyResult<u64> {
        wait_for(py, async {
            let (added, waits) = &mut *self.under_way.lock().await;
            loop {
                tokio::select! {
                    Some(number) = waits.next() => return number,
                    Some(wait) = added.next() => waits.push(wait),
                }
            }
        })
    }
}
