//! Refs: making, reading, awaiting and cancelling them.

use futures::channel::mpsc;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyType};
use stayput_actor_core::driver;

use crate::convert::{Reader, to_object, to_value};
use crate::errors::OrRaise;
use crate::hooks::Hook;
use crate::streams::Stream;
use crate::value::{Value, split};
use crate::waiting::{wait_for, wait_within};

static AWAIT: Hook = Hook::named("await_ref");
static FUTURE: Hook = Hook::named("future_of");
static ON_COMPLETED: Hook = Hook::named("on_completed");

/// The result of a call, or a value given to `put`.
#[pyclass(frozen, eq, hash, weakref, module = "stayput")]
#[derive(PartialEq, Hash)]
pub struct ObjectRef(pub stayput::ObjectRef<Value>);

#[pymethods]
impl ObjectRef {
    /// The object's identity, the same in every process.
    fn hex(&self) -> String {
        self.0.id().to_string().bytes().map(|byte| format!("{byte:02x}")).collect()
    }

    /// The same, as bytes.
    fn binary<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, self.0.id().to_string().as_bytes())
    }

    /// A `concurrent.futures.Future` of the value.
    fn future<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        FUTURE.get(this.py())?.call1((this,))
    }

    fn _on_completed(this: &Bound<'_, Self>, callback: &Bound<'_, PyAny>) -> PyResult<()> {
        ON_COMPLETED.get(this.py())?.call1((this, callback)).map(drop)
    }

    fn _cancel(&self, by_force: bool, upstream: bool) {
        match (by_force, upstream) {
            (true, _) => driver::cancel_by_force(&self.0),
            (false, true) => self.0.cancel_upstream(),
            (false, false) => self.0.cancel(),
        }
    }

    fn _split(&self, count: usize) -> Vec<Self> {
        split(self.0.clone(), count).into_iter().map(Self).collect()
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        AWAIT.get(this.py())?.call1((this,))
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }

    fn __copy__(&self) -> Self {
        Self(self.0.clone())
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
    stayput::put(to_value(value, Reader::Python)?).map(ObjectRef).or_raise()
}

/// The values, or `None` once the time is up.
#[pyfunction]
pub fn get<'py>(
    py: Python<'py>,
    refs: Vec<Bound<'py, ObjectRef>>,
    timeout: Option<f64>,
) -> PyResult<Option<Vec<Bound<'py, PyAny>>>> {
    let values = match &refs[..] {
        [one] => wait_within(py, timeout, &one.get().0)?.map(|value| value.map(|it| vec![it])),
        _ => wait_within(
            py,
            timeout,
            stayput::try_join_all(Vec::from_iter(refs.iter().map(|it| it.get().0.clone()))),
        )?,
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
        item.cast_exact::<ObjectRef>().is_ok_and(|it| driver::is_finished(&it.get().0))
    };
    let (mut ready, pending): (Vec<_>, Vec<_>) =
        (0..items.len()).partition(|&at| is_finished(&items[at]));
    if ready.len() >= count {
        return Ok(ready);
    }
    let readiness = |at: usize| -> PyResult<BoxFuture<'static, usize>> {
        let ready = match items[at].cast_exact::<ObjectRef>() {
            Ok(object) => stayput::wait([object.get().0.clone()], 1, None).map(drop).boxed(),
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
            Ok(object) => driver::prefetch(&object.get().0).boxed(),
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
