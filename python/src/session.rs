//! Starting and ending this process's job.

use std::path::PathBuf;

use futures::channel::oneshot;
use parking_lot::Mutex;
use pyo3::exceptions::PyConnectionError;
use pyo3::prelude::*;
use stayput_actor_core::driver::{Cluster, Driver, Launch};

use crate::waiting::wait_for;

static DRIVER: Mutex<Option<Driver>> = Mutex::new(None);

/// Workers are `executable` with those arguments. The settings outrank the variables and the file.
#[pyfunction]
pub fn start(
    py: Python<'_>,
    name: String,
    executable: PathBuf,
    arguments: Vec<String>,
    env: Vec<(String, String)>,
    settings: Vec<(String, String)>,
    is_alone: bool,
) -> PyResult<()> {
    py.detach(|| {
        let launch = Launch { executable, arguments, env, name: Some(name), settings };
        let driver =
            Driver::start(launch, if is_alone { Cluster::Own } else { Cluster::Configured })
                .map_err(|cause| {
                    PyConnectionError::new_err(format!("Stayput cannot start: {cause}"))
                })?;
        driver.serve_all_threads();
        *DRIVER.lock() = Some(driver);
        Ok(())
    })
}

/// Ends the job, and waits for its workers.
#[pyfunction]
pub fn stop(py: Python<'_>, has_failed: bool) -> PyResult<()> {
    DRIVER.lock().iter_mut().filter(|_| has_failed).for_each(|driver| driver.set_status(1));
    // On a thread of its own, so that Ctrl-C can end the wait.
    let (driver, (running, ended)) = (DRIVER.lock().take(), oneshot::channel::<()>());
    std::thread::Builder::new().spawn(|| drop((driver, running)))?;
    wait_for(py, ended).map(drop)
}

/// The settings by which this machine last reached a head. It is empty if it never has.
#[pyfunction]
pub fn last_head() -> Vec<(String, String)> {
    stayput_console::last_head().unwrap_or_default()
}
