//! Waiting for the runtime with the GIL let go, until Ctrl-C or a timeout.

use std::pin::pin;
use std::time::{Duration, Instant};

use futures::FutureExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stayput_actor_core::driver::block_until;

/// How often signals are looked for.
const SLICE: Duration = Duration::from_millis(50);

/// `None` if the time is up first. The work is tried once even with no time at all.
pub fn wait_within<F>(py: Python<'_>, seconds: Option<f64>, work: F) -> PyResult<Option<F::Output>>
where
    F: IntoFuture<IntoFuture: Send, Output: Send>,
{
    if seconds.is_some_and(|seconds| seconds.is_nan() || seconds < 0.0) {
        return Err(PyValueError::new_err("a timeout must be 0 or more seconds"));
    }
    let timeout = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    // In a lane's task nothing would renew tokio's budget.
    let mut work = pin!(tokio::task::coop::unconstrained(work.into_future()));
    if let Some(output) = work.as_mut().now_or_never() {
        return Ok(Some(output));
    }
    loop {
        let slice_end = Instant::now() + SLICE;
        let until = deadline.map_or(slice_end, |deadline| deadline.min(slice_end));
        let output = py.detach(|| block_until(work.as_mut(), until));
        if output.is_some() || Some(until) == deadline {
            return Ok(output);
        }
        py.check_signals()?;
    }
}

pub fn wait_for<F>(py: Python<'_>, work: F) -> PyResult<F::Output>
where
    F: IntoFuture<IntoFuture: Send, Output: Send>,
{
    Ok(wait_within(py, None, work)?.expect("it has no timeout"))
}
