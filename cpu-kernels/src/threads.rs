//! Sharing jobs among the cores.

use std::num::NonZero;
use std::sync::LazyLock;
use std::thread;

use parking_lot::Mutex;

/// Less than this is copied in the time that it takes to start a thread.
const THREAD_BYTES: usize = 1 << 20;
/// More threads than this only share the same memory channels.
const THREADS_LIMIT: usize = 16;

/// How many cores this process may use. Asking the kernel reads several files, so it is asked once.
pub fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get));
    *CORES
}

/// Does the jobs, which touch `len_bytes` of memory in all, and gives their results in order.
pub fn in_parallel<J: Send, R: Send>(
    jobs: impl ExactSizeIterator<Item = J> + Send,
    len_bytes: usize,
    work: impl Fn(J) -> R + Sync,
) -> Vec<R> {
    let threads = (len_bytes / THREAD_BYTES).min(jobs.len()).min(THREADS_LIMIT).min(cores());
    let mut results = Vec::from_iter((0..jobs.len()).map(|_| None));
    let waiting = Mutex::new(jobs.zip(&mut results));
    on_threads(threads, &|| {
        let next = || waiting.lock().next();
        while let Some((job, result)) = next() {
            *result = Some(work(job));
        }
    });
    drop(waiting);
    results.into_iter().flatten().collect()
}

/// It is not generic, since each copy of it would add about 25 KB to the program.
#[inline(never)]
fn on_threads(count: usize, work: &(dyn Fn() + Sync)) {
    thread::scope(|scope| {
        for _ in 1..count {
            // With no thread to be had, this one does its share.
            let _ = thread::Builder::new().name("stayput-kernel".into()).spawn_scoped(scope, work);
        }
        work();
    });
}
