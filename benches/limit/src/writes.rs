//! Fills and copies as fast as they go: a large one takes all the cores, and passes the cache by.

#![allow(unsafe_code)]

use std::sync::{LazyLock, Mutex};
use std::thread;

/// Fewer elements than this may still be in the cache when they are read.
const LARGE: usize = 2 << 20;
/// How many elements a thread takes at a time.
const JOB: usize = 256 << 10;

pub fn fill(to: &mut [f32], value: f32) {
    if to.len() < LARGE {
        return to.fill(value);
    }
    on_all_cores(to.chunks_mut(JOB), |to| stream(to, std::iter::repeat([value; 4])));
}

pub fn copy(from: &[f32], to: &mut [f32]) {
    if to.len() < LARGE {
        return to.copy_from_slice(from);
    }
    on_all_cores(from.chunks(JOB).zip(to.chunks_mut(JOB)), |(from, to)| {
        stream(to, from.as_chunks().0.iter().copied());
    });
}

fn on_all_cores<J>(jobs: impl Iterator<Item = J> + Send, work: impl Fn(J) + Sync) {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
    let jobs = Mutex::new(jobs);
    let take_jobs =
        || std::iter::from_fn(|| jobs.lock().expect("no job panics").next()).for_each(&work);
    thread::scope(|scope| {
        for _ in 1..*CORES {
            scope.spawn(take_jobs);
        }
        take_jobs();
    });
}

/// `to` must start and end on a multiple of 16 bytes.
fn stream(to: &mut [f32], from: impl Iterator<Item = [f32; 4]>) {
    assert!(to.as_ptr().addr().is_multiple_of(16) && to.len().is_multiple_of(4));
    let pairs = to.as_chunks_mut::<4>().0.iter_mut().zip(from);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE. Each chunk has four elements, and the targets are
    // aligned. The fence comes before anything else can touch them.
    unsafe {
        use std::arch::x86_64::{_mm_loadu_ps, _mm_sfence, _mm_stream_ps};
        for (to, from) in pairs {
            _mm_stream_ps(to.as_mut_ptr(), _mm_loadu_ps(from.as_ptr()));
        }
        _mm_sfence();
    }
    #[cfg(not(target_arch = "x86_64"))]
    pairs.for_each(|(to, from)| *to = from);
}
