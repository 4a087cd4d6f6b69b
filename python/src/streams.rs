//! The refs that a generator yields.

use std::sync::Arc;

use pyo3::prelude::*;
use stayput::RefStream;
use stayput_actor_core::driver;
use tokio::sync::Mutex;

use crate::refs::ObjectRef;
use crate::value::Value;
use crate::waiting::wait_for;

/// With what has been taken from it and not yet given out. `Some(None)` is its end.
struct Peeking(RefStream<Value>, Option<Option<stayput::ObjectRef<Value>>>);

impl Peeking {
    /// An error comes as a ref that has failed.
    async fn peek(&mut self) {
        if self.1.is_none() {
            self.1 = Some(self.0.next().await.map(|item| item.unwrap_or_else(driver::failed)));
        }
    }
}

#[pyclass(frozen, module = "stayput._native")]
pub struct Stream {
    items: Arc<Mutex<Peeking>>,
    /// It is finished when the generator has ended.
    #[pyo3(get)]
    call: Py<ObjectRef>,
}

impl Stream {
    pub fn new(py: Python<'_>, items: RefStream<Value>, call: ObjectRef) -> PyResult<Self> {
        Ok(Self { items: Arc::new(Mutex::new(Peeking(items, None))), call: Py::new(py, call)? })
    }

    pub fn ready(&self) -> impl Future<Output = ()> + Send + use<> {
        let items = self.items.clone();
        async move { items.lock().await.peek().await }
    }
}

#[pymethods]
impl Stream {
    /// `None` after the last.
    fn next(&self, py: Python<'_>) -> PyResult<Option<ObjectRef>> {
        wait_for(py, async {
            let mut items = self.items.lock().await;
            items.peek().await;
            items.1.take().flatten().map(ObjectRef::new)
        })
    }

    /// Whether it is known to have no more.
    fn has_ended(&self) -> bool {
        self.items.try_lock().is_ok_and(|items| matches!(items.1, Some(None)))
    }
}
