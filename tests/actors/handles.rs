//! Handles between processes, and the end of an actor when the last one goes.

use std::path::PathBuf;

use crate::cast::{Log, MIB, Relay};
use crate::support::{Gate, eventually, is_running, promptly, until_gone};

#[stayput::test]
async fn a_handle_sent_to_another_actor_leads_to_the_same_actor() {
    let (log, other) = (Log::spawn().await.unwrap(), Log::spawn().await.unwrap());
    let relay = Relay::spawn().await.unwrap();
    assert_eq!(promptly(relay.push(&log, 1)).await, Ok(1));
    relay.keep(Some(log.clone()));
    let returned = promptly(relay.kept()).await.unwrap().unwrap();
    assert_eq!(returned, log);
    assert_ne!(returned, other);
    assert_eq!(promptly(returned.entries()).await.unwrap(), [1]);
}

#[stayput::test]
async fn a_handle_kept_by_another_actor_keeps_the_actor_alive_until_it_is_dropped() {
    let (log, relay) = (Log::spawn().await.unwrap(), Relay::spawn().await.unwrap());
    let pid = log.pid().await.unwrap();
    relay.keep(Some(log));
    let log = promptly(relay.kept()).await.unwrap().unwrap();
    assert_eq!(promptly(log.pid()).await, Ok(pid));
    drop(log);
    relay.keep(None);
    until_gone(pid).await;
}

#[stayput::test]
async fn an_actor_started_by_another_outlives_it_while_it_has_a_handle() {
    let parent = Relay::spawn().await.unwrap();
    let (parent_pid, child_pid) =
        (parent.pid().await.unwrap(), promptly(parent.start()).await.unwrap());
    let child = promptly(parent.kept()).await.unwrap().unwrap();
    drop(parent);
    until_gone(parent_pid).await;
    assert_eq!(promptly(child.pid()).await, Ok(child_pid));
    drop(child);
    until_gone(child_pid).await;
}

#[stayput::test]
async fn an_actor_that_stops_takes_the_actors_that_only_it_holds_along() {
    let parent = Relay::spawn().await.unwrap();
    let child = promptly(parent.start()).await.unwrap();
    assert!(is_running(child));
    drop(parent);
    until_gone(child).await;
}

struct Mortal {
    /// Written when the actor is dropped.
    will: PathBuf,
    calls: u32,
}

#[stayput::actor(lane(side))]
impl Mortal {
    fn new(will: PathBuf) -> Self {
        Self { will, calls: 0 }
    }

    fn count_after(&mut self, gate: PathBuf) {
        Gate::pass(&gate);
        self.calls += 1;
    }

    fn ones(&self) -> stayput::Result<stayput::Tensor> {
        Ok(stayput::Tensor::full(&[MIB], 1u8)?)
    }

    #[stayput(lane = side)]
    fn pid(&self) -> u32 {
        std::process::id()
    }
}

impl Drop for Mortal {
    fn drop(&mut self) {
        std::fs::write(&self.will, format!("{} calls", self.calls)).unwrap();
    }
}

#[stayput::test]
async fn after_the_last_handle_queued_calls_finish_and_objects_last_until_they_are_released() {
    let (folder, gate) = (tempfile::tempdir().unwrap(), Gate::new());
    let will = folder.path().join("will");
    let actor = Mortal::spawn(&will).await.unwrap();
    let pid = actor.pid().await.unwrap();
    (0..100).for_each(|_| drop(actor.count_after(gate.path())));
    let object = actor.ones();
    drop(actor);
    gate.open();

    let is_dropped = async || std::fs::read(&will).is_ok_and(|text| text == b"100 calls");
    eventually("the actor is dropped after its calls", is_dropped).await;
    let tensor = promptly(object).await.unwrap();
    assert!(tensor.as_bytes().unwrap() == vec![1; MIB]);
    drop(tensor);
    until_gone(pid).await;
}

struct Clumsy;

#[stayput::actor]
impl Clumsy {
    fn new() -> Self {
        tokio::spawn(std::future::pending::<()>());
        std::thread::spawn(|| {
            loop {
                std::thread::park();
            }
        });
        tokio::task::spawn_blocking(|| {
            loop {
                std::thread::park();
            }
        });
        Self
    }

    fn pid(&self) -> u32 {
        std::process::id()
    }
}

impl Drop for Clumsy {
    fn drop(&mut self) {
        panic!("dropped");
    }
}

#[stayput::test]
async fn an_actor_stops_although_its_drop_panics_and_its_tasks_and_threads_never_end() {
    let actor = Clumsy::spawn().await.unwrap();
    let pid = actor.pid().await.unwrap();
    assert!(is_running(pid));
    drop(actor);
    until_gone(pid).await;
}
