//! How much memory a caller needs for calls that wait.

use std::cell::OnceCell;
use std::path::PathBuf;
use std::sync::mpsc;

use stayput::Result;
use stayput::cluster::LocalNode;
use stayput::prelude::*;

use crate::support::Gate;

const CALLS: usize = 28_000;

#[stayput::task]
fn pass(gate: PathBuf) {
    Gate::pass(&gate);
}

#[stayput::task]
fn nothing() {}

#[derive(Default)]
struct Busy;

#[stayput::actor]
impl Busy {
    fn pass(&self, gate: PathBuf) {
        Gate::pass(&gate);
    }

    #[stayput(retries = 1)]
    fn nothing(&self) {}
}

fn resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

async fn bytes_for_each(call: impl Fn() -> ObjectRef<()>) -> Result<usize> {
    let (before, mut calls) = (resident_bytes(), Vec::new());
    while calls.len() < CALLS {
        calls.extend((0..100).map(|_| call()));
        stayput::local_store_stats().await?;
    }
    Ok((resident_bytes() - before) / CALLS)
}

/// It has a process to itself.
#[derive(Default)]
struct Caller;

#[stayput::actor]
impl Caller {
    async fn call_tasks(&self) -> Result<usize> {
        bytes_for_each(|| nothing::call_with(nothing::needs().on_node("tiny"))).await
    }

    async fn call_actor(&self, busy: BusyHandle) -> Result<usize> {
        bytes_for_each(|| busy.nothing()).await
    }
}

#[stayput::test]
async fn a_task_that_waits_is_small() {
    LocalNode::new("tiny").cpus(1.0).start().unwrap();
    let gate = Gate::new();
    let _first = pass::call_with(pass::needs().on_node("tiny"), gate.path());
    gate.until_reached().await;
    let caller = Caller::spawn().await.unwrap();
    let bytes = caller.call_tasks().await.unwrap();
    stayput::kill(&caller).await;
    gate.open();
    assert!(bytes < 1500, "{bytes}");
}

#[stayput::test]
async fn a_call_that_may_be_retried_is_small() {
    let busy = Busy::spawn().max_restarts(1).mailbox_limit(2 * CALLS).await.unwrap();
    let gate = Gate::new();
    let _first = busy.pass(gate.path());
    gate.until_reached().await;
    let caller = Caller::spawn().await.unwrap();
    let bytes = caller.call_actor(&busy).await.unwrap();
    stayput::kill(&busy).await;
    assert!(bytes < 1500, "{bytes}");
}

#[stayput::test]
async fn a_thread_can_make_such_a_call_as_it_ends() {
    struct LastCall(BusyHandle, mpsc::Sender<ObjectRef<()>>);
    impl Drop for LastCall {
        fn drop(&mut self) {
            self.1.send(self.0.nothing()).unwrap();
        }
    }
    thread_local!(static LAST_CALL: OnceCell<LastCall> = const { OnceCell::new() });

    let (busy, (sender, calls)) = (Busy::spawn().max_restarts(1).await.unwrap(), mpsc::channel());
    let thread = std::thread::spawn(move || {
        // It is made before the runtime's own, and so dropped after them.
        LAST_CALL.with(|it| _ = it.set(LastCall(busy.clone(), sender)));
        busy.nothing()
    });
    thread.join().unwrap().await.unwrap();
    calls.recv().unwrap().await.unwrap();
}
