//! A driver's, or an observer's, place in a cluster, and the thread that keeps it.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use stayput_gpu_objects::{ProcessId, name_limit};
use stayput_transports::Network;
use stayput_transports::link::Secret;
use tokio::sync::{mpsc, oneshot};

use crate::output::Printer;
use crate::{Context, Control, FromHead, ToHead};

/// The exit code of a driver whose job is killed, as a shell gives for SIGKILL.
const KILLED: i32 = 137;

static IS_CUT_SHORT: AtomicBool = AtomicBool::new(false);

/// Whether a job of this process's has ended with a worker that had not finished stopping.
pub fn was_cut_short() -> bool {
    IS_CUT_SHORT.load(Ordering::Relaxed)
}

/// Dropping a session ends its job: it gives the workers their time to stop, kills the rest, and
/// returns when they are gone and their output is shown.
pub struct Session {
    end: Option<oneshot::Sender<u8>>,
    threads: Vec<JoinHandle<()>>,
}

/// What a process has once it has joined a cluster.
pub struct Joined {
    /// Its identity.
    pub id: ProcessId,
    /// The cluster's secret.
    pub secret: Secret,
    /// Where it is to listen.
    pub network: Network,
    /// Its surroundings.
    pub context: Context,
    /// Its channel to the head.
    pub control: Control<ToHead, FromHead>,
}

impl Session {
    /// Begins the end of its job, whose program is to exit with this code.
    pub fn end_with(&mut self, code: u8) {
        let _ = self.end.take().map(|end| end.send(code));
    }

    /// Runs `run` on a thread of its own. It is told when the session is dropped.
    pub(crate) fn start<F: Future<Output = ()>>(
        runtime: tokio::runtime::Runtime,
        printing: JoinHandle<()>,
        run: impl FnOnce(oneshot::Receiver<u8>) -> F + Send + 'static,
    ) -> io::Result<Self> {
        let (end, ended) = oneshot::channel();
        let run = move || {
            runtime.block_on(run(ended));
            // A name lookup cannot be cancelled.
            runtime.shutdown_background();
        };
        let thread =
            thread::Builder::new().name("stayput-agent".into()).spawn(run).map_err(name_limit)?;
        Ok(Self { end: Some(end), threads: vec![thread, printing] })
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.end = None;
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

pub(crate) fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

/// Sorts what the head tells a client. The receiver ends once its job has finished, or this is
/// dropped.
pub(crate) fn sorter(
    system: mpsc::UnboundedSender<FromHead>,
    printer: Printer,
) -> (impl FnMut(FromHead) + Send + 'static, oneshot::Receiver<()>) {
    let (finish, finished) = oneshot::channel();
    let mut finish = Some(finish);
    let sort = move |message| match message {
        FromHead::Output(name, channel, line) => printer.offer(&name, channel, &line),
        FromHead::Finished => drop(finish.take()),
        FromHead::CutShort => IS_CUT_SHORT.store(true, Ordering::Relaxed),
        // Its views of other jobs' memory must be gone before its beacon closes.
        FromHead::Killed => {
            let _ = io::Write::write_all(&mut io::stderr(), b"stayput: this job was killed\n");
            std::process::exit(KILLED);
        }
        other => drop(system.send(other)),
    };
    (sort, finished)
}
