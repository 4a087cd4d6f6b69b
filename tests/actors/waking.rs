//! Threads poll for messages and send calls in batches. No message may be left behind when such a
//! thread turns to other things, and none may poll on when there is nothing to do.

use std::path::Path;
use std::time::{Duration, Instant};

use stayput::prelude::*;

use crate::cast::{Log, LogHandle};
use crate::support::{Gate, PATIENCE, eventually, promptly, skip_on_this_machine, stats};

/// Enough for both ends to go over to batches.
const FLOOD: u32 = 3000;

fn flood(log: &LogHandle, calls: u32) -> Vec<ObjectRef<u32>> {
    (0..calls).map(|entry| log.push(entry)).collect()
}

#[stayput::test]
async fn the_last_calls_of_a_flood_leave_though_their_thread_never_waits() {
    let log = Log::spawn().await.unwrap();
    for extra in 0..5 {
        let (gate, start) = (Gate::new(), Instant::now());
        gate.open();
        let _calls = (flood(&log, FLOOD + extra), log.push_after(gate.path(), 0));
        while !gate.path().join("reached").exists() {
            assert!(start.elapsed() < PATIENCE, "the last call has not left");
            std::thread::yield_now();
        }
    }
}

#[stayput::test]
async fn the_last_replies_of_a_flood_leave_though_the_next_method_blocks() {
    let log = Log::spawn().await.unwrap();
    for extra in 0..5 {
        let (gate, ones) = (Gate::new(), log.ones(100));
        let (calls, blocked) = (flood(&log, FLOOD + extra), log.push_after(gate.path(), 0));
        for (entry, call) in (0..).zip(calls) {
            assert_eq!(promptly(call).await.unwrap(), entry);
        }
        gate.until_reached().await;
        assert_eq!(promptly(ones).await.unwrap().len_bytes(), 100);
        gate.open();
        blocked.await.unwrap();
    }
}

#[stayput::test]
async fn threads_that_call_at_once_each_keep_their_order() {
    const THREADS: u32 = 4;
    let log = Log::spawn().await.unwrap();
    std::thread::scope(|scope| {
        for thread in 0..THREADS {
            let log = &log;
            scope.spawn(move || {
                for entry in (0..500).map(|number| number * THREADS + thread) {
                    let call = log.push(entry);
                    if entry % 7 == 0 {
                        assert_eq!(futures::executor::block_on(call.into_future()), Ok(entry));
                    }
                }
            });
        }
    });
    let entries = promptly(log.entries()).await.unwrap();
    for thread in 0..THREADS {
        let own = entries.iter().filter(|&entry| entry % THREADS == thread).copied();
        assert!(own.eq((0..500).map(|number| number * THREADS + thread)));
    }
}

#[stayput::test]
async fn a_loop_of_calls_in_a_task_lets_the_other_tasks_of_its_thread_run() {
    let log = Log::spawn().await.unwrap();
    let tasks = tokio::runtime::Builder::new_multi_thread().worker_threads(1).build().unwrap();
    let calling = tasks.spawn(async move {
        let other = tokio::spawn(async {});
        let mut calls = 0;
        while !other.is_finished() && calls < FLOOD {
            assert_eq!(log.push(calls).await, Ok(calls));
            calls += 1;
        }
        calls
    });
    assert!(promptly(calling).await.unwrap() < FLOOD);
    tasks.shutdown_background();
}

#[stayput::test]
async fn a_task_that_calls_and_never_yields_holds_up_no_other_tasks_reply() {
    let (log, other) = (Log::spawn().await.unwrap(), Log::spawn().await.unwrap());
    let tasks = tokio::runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap();
    for _ in 0..20 {
        let (gate, called) = (Gate::new(), other.clone());
        let waiter = tasks.spawn(log.push_after(gate.path(), 0).into_future());
        let hog = tasks.spawn(async move {
            let start = Instant::now();
            gate.open();
            (0..FLOOD).take_while(|_| !waiter.is_finished()).for_each(|_| drop(called.pid()));
            while !waiter.is_finished() && start.elapsed() < PATIENCE {
                std::thread::yield_now();
            }
            waiter.is_finished()
        });
        assert!(hog.await.unwrap());
        promptly(other.pid()).await.unwrap();
    }
    tasks.shutdown_background();
}

#[derive(Default)]
struct Ticker;

#[stayput::actor]
impl Ticker {
    /// Calls without a break, until a timer and a task of this thread's have had their turns.
    async fn call_until_others_have_run(&self, log: LogHandle) -> stayput::Result<()> {
        let other = tokio::spawn(tokio::time::sleep(Duration::from_millis(20)));
        while !other.is_finished() {
            log.pid().await?;
        }
        Ok(())
    }
}

#[stayput::test]
async fn a_method_that_is_always_answered_at_once_starves_no_task_or_timer() {
    let (ticker, log) = (Ticker::spawn().await.unwrap(), Log::spawn().await.unwrap());
    promptly(ticker.call_until_others_have_run(&log)).await.unwrap();
}

/// How long the threads of a process have run, in nanoseconds.
fn cpu_nanos(pid: u32) -> u64 {
    let of_thread = |thread: &Path| {
        let stat = std::fs::read_to_string(thread.join("schedstat")).ok()?;
        stat.split(' ').next()?.parse::<u64>().ok()
    };
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    threads.filter_map(|thread| of_thread(&thread.ok()?.path())).sum()
}

#[stayput::test]
async fn an_actor_falls_wholly_asleep_after_a_flood_whether_it_may_spin_or_not() {
    for spin in ["true", "false"] {
        let log = Log::spawn().env("STAYPUT_SPIN", spin).await.unwrap();
        let pid = stats(&log).await.pid;
        promptly(flood(&log, FLOOD).pop().unwrap()).await.unwrap();
        if cpu_nanos(pid) == 0 {
            return skip_on_this_machine("this kernel keeps no schedstat");
        }
        let mut last = (0, Instant::now());
        eventually("it has not run for a while", async || {
            if cpu_nanos(pid) != last.0 {
                last = (cpu_nanos(pid), Instant::now());
            }
            last.1.elapsed() > Duration::from_millis(200)
        })
        .await;
        assert_eq!(promptly(log.push(7)).await.unwrap(), 7);
    }
}
