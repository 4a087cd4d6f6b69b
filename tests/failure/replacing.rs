//! Another build takes the place of a named actor. Each module declares it as its build would.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use stayput::chaos::Process;
use stayput::cluster::{LocalNode, drain};
use stayput::{Error, Tensor, local_store_stats, named, put};

use crate::support::{Gate, eventually, promptly, until_gone};

mod old {
    use std::path::Path;

    use stayput::prelude::*;

    use crate::support::Gate;

    #[derive(Default, Serialize, Deserialize)]
    pub struct Counter {
        count: u64,
        step: u64,
    }

    #[stayput::actor(lane(side))]
    impl Counter {
        pub fn new(_weights: Option<ObjectRef<Tensor>>) -> stayput::Result<Self> {
            Ok(stayput::restored()?.unwrap_or(Self { count: 0, step: 1 }))
        }

        pub fn add(&mut self) -> stayput::Result<u64> {
            self.count += self.step;
            stayput::checkpoint(self).map(|()| self.count)
        }

        pub fn add_unsaved(&mut self) -> u64 {
            self.count += self.step;
            self.count
        }

        pub fn build(&self) -> (String, u32) {
            ("old".into(), std::process::id())
        }

        #[stayput(lane = side)]
        pub async fn build_after(&self, gate: &Path) -> stayput::Result<String> {
            Gate::pass(gate);
            Ok(stayput::this::<CounterHandle>()?.build().await?.0)
        }

        #[stayput(on_stop)]
        fn save(&self) -> stayput::Result<()> {
            stayput::checkpoint(self)
        }
    }
}

mod new {
    use std::path::PathBuf;

    use stayput::prelude::*;

    use crate::support::Gate;

    #[derive(Serialize, Deserialize)]
    pub struct Counter {
        step: u64,
        #[serde(default)]
        label: String,
        count: u64,
    }

    #[stayput::actor]
    impl Counter {
        pub fn new(refuses_from: u64, gate: Option<PathBuf>) -> anyhow::Result<Self> {
            let fresh = Self { step: 1, label: String::new(), count: 0 };
            let state = stayput::restored()?.unwrap_or(fresh);
            gate.inspect(|gate| Gate::pass(gate));
            anyhow::ensure!(state.count < refuses_from, "the count is too high");
            stayput::checkpoint(&state)?;
            Ok(state)
        }

        pub fn build(&self) -> (String, u32) {
            ("new".into(), std::process::id())
        }

        pub fn add(&mut self) -> stayput::Result<u64> {
            self.count += self.step;
            stayput::checkpoint(self).map(|()| self.count)
        }
    }
}

async fn start() -> old::CounterHandle {
    old::Counter::spawn(None).name("counter").max_restarts(1).await.unwrap()
}

async fn replace(refuses_from: u64, gate: Option<&Gate>) -> stayput::Result<new::CounterHandle> {
    promptly(new::Counter::spawn(refuses_from, gate.map(Gate::path)).replace("counter")).await
}

#[stayput::test]
async fn under_load_no_call_fails_or_is_lost_and_the_handle_and_the_name_carry_over() {
    let (counter, is_done) = (start().await, AtomicBool::new(false));
    let (_, old_pid) = counter.build().await.unwrap();
    let load = async {
        let mut count = 0;
        while !is_done.load(Ordering::Relaxed) {
            let counts = stayput::try_join_all([(); 5].map(|()| counter.add())).await.unwrap();
            assert_eq!(counts, Vec::from_iter(count + 1..=count + 5));
            count += 5;
        }
        count
    };
    let upgrade = async {
        for _ in 0..3 {
            replace(u64::MAX, None).await.unwrap();
        }
        is_done.store(true, Ordering::Relaxed);
    };
    let (count, ()) = promptly(futures::future::join(load, upgrade)).await;
    let found: new::CounterHandle = named("counter").await.unwrap().unwrap();
    assert_eq!(found.add().await, Ok(count + 1));
    assert_eq!(counter.build().await.unwrap().0, "new");
    until_gone(old_pid).await;

    // It has kept its one restart, which is of the new build.
    Process::of(&counter).crash().await.unwrap();
    eventually("it is back", async || found.build().await.is_ok_and(|it| it.0 == "new")).await;
    assert_eq!(found.add().await, Ok(count + 2));
}

#[stayput::test]
async fn a_call_under_way_ends_on_the_old_build_and_what_that_saves_last_reaches_the_new() {
    let (counter, gate) = (start().await, Gate::new());
    assert_eq!(counter.add_unsaved().await, Ok(1));
    let under_way = counter.build_after(gate.path());
    gate.until_reached().await;
    let open_once_it_retires = async {
        let waits =
            async || counter.build().fetch().timeout(Duration::from_millis(1500)).await.is_err();
        eventually("later calls wait", waits).await;
        gate.open();
    };
    let (replaced, ()) = tokio::join!(replace(u64::MAX, None), open_once_it_retires);
    assert_eq!(under_way.await.unwrap(), "old");
    assert_eq!(replaced.unwrap().add().await, Ok(2));
}

#[stayput::test]
async fn a_caller_that_hears_of_the_replacement_late_loses_no_call() {
    let counter = start().await;
    let caller = Caller::spawn().await.unwrap();
    let calls = caller.call_until_replaced(&counter);
    eventually("it calls", async || counter.add().await.unwrap() > 20).await;
    Process::of(&caller).freeze(Duration::from_secs(2)).await.unwrap();
    replace(u64::MAX, None).await.unwrap();
    assert_eq!(promptly(calls).await, Ok(()));
}

#[derive(Default)]
struct Caller;

#[stayput::actor]
impl Caller {
    async fn call_until_replaced(&self, counter: old::CounterHandle) -> stayput::Result<()> {
        while counter.build().await?.0 == "old" {
            counter.add().await?;
        }
        Ok(())
    }
}

#[stayput::test]
async fn after_a_constructor_that_fails_or_is_given_up_the_old_process_serves_on() {
    let (counter, gate) = (start().await, Gate::new());
    let before = (counter.add_unsaved().await, counter.build().await);
    let error = replace(0, None).await.unwrap_err();
    assert!(matches!(&error, Error::Spawn { cause, .. } if cause.contains("too high")), "{error}");

    tokio::select! {
        replaced = replace(u64::MAX, Some(&gate)) => panic!("{replaced:?}"),
        () = async {
            gate.until_reached().await;
            let error = replace(u64::MAX, None).await.unwrap_err();
            assert!(error.to_string().contains("is being replaced already"), "{error}");
        } => {}
    }
    assert_eq!((counter.add_unsaved().await, counter.build().await), (Ok(2), before.1));
    assert_eq!(replace(u64::MAX, None).await.unwrap().add().await, Ok(3));
}

#[stayput::test]
async fn if_the_last_checkpoint_fails_the_constructor_the_old_build_starts_again_from_it() {
    let counter = start().await;
    assert_eq!(counter.add_unsaved().await, Ok(1));
    assert!(replace(1, None).await.unwrap_err().to_string().contains("too high"));
    assert_eq!(promptly(counter.add()).await, Ok(2));
    assert_eq!(counter.build().await.unwrap().0, "old");
}

#[stayput::test]
async fn one_with_no_restarts_stays_on_a_drained_node() {
    let add_node = |name| LocalNode::new(name).resource("disk", 2.0).start().unwrap();
    let on_disk = || old::Counter::spawn(None).resource("disk", 1.0);
    add_node("old");
    let staying = on_disk().replace("counter").await.unwrap();
    let moving = on_disk().max_restarts(1).await.unwrap();
    let before = (staying.build().await, moving.build().await);
    add_node("new");
    drain("old").await.unwrap();
    let has_moved = async || moving.build().await.is_ok_and(|now| Ok(now) != before.1);
    eventually("the restartable one has moved", has_moved).await;
    assert_eq!(staying.build().await, before.0);
}

#[stayput::test]
async fn the_old_constructors_arguments_are_freed() {
    let weights = Some(put(Tensor::full(&[1000], 1u8).unwrap()).unwrap());
    let counter = old::Counter::spawn(weights).replace("counter").await.unwrap();
    let pinned = async || local_store_stats().await.unwrap().pinned_bytes;
    assert!(pinned().await >= 1000);
    replace(u64::MAX, None).await.unwrap();
    eventually("they are freed", async || pinned().await == 0).await;
    assert_eq!(counter.add().await, Ok(1));
}

#[stayput::test]
async fn an_actor_that_is_not_restartable_or_is_of_another_type_is_not_replaced() {
    let plain = old::Counter::spawn(None).name("counter").await.unwrap();
    let error = replace(u64::MAX, None).await.unwrap_err();
    assert!(error.to_string().contains("started with replace() or max_restarts()"), "{error}");
    assert_eq!(plain.add().await, Ok(1));

    let _other = Caller::spawn().replace("other").await.unwrap();
    let error = old::Counter::spawn(None).replace("other").await.unwrap_err();
    assert!(error.to_string().contains("is a `Caller`"), "{error}");
}
