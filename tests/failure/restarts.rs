//! Restartable actors: their calls, handles, arguments and checkpoints.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use stayput::prelude::*;
use stayput::{DeathCause, Error, Result};

use crate::cast::{Record, Worker, WorkerHandle, cause, crash, sample};
use crate::support::{
    Gate, eventually, finished, is_running, promptly, stats, until_empty, until_gone,
};

#[stayput::test]
async fn calls_under_a_killed_actor_fail_or_are_retried_in_order_as_they_asked() {
    let (record, gate) = (Record::new(), Gate::new());
    let worker = record.restartable().await;
    let calls = [
        worker.again_at(gate.path()),
        worker.once("a".to_owned()),
        worker.again("b".to_owned()),
        worker.once("c".to_owned()),
        worker.again("d".to_owned()),
    ];
    gate.until_reached().await;
    crash(&worker).await;
    let later = worker.once("e".to_owned());

    for (call, is_retried) in calls.into_iter().zip([true, false, true, false, true]) {
        match promptly(call).await {
            answer if is_retried => assert_eq!(answer, Ok(1)),
            answer => assert_eq!(cause(answer), DeathCause::Signal(9)),
        }
    }
    assert_eq!(promptly(later).await, Ok(1));
    assert_eq!(record.lines(), ["gate@0", "gate@1", "b@1", "d@1", "e@1"]);
}

#[stayput::test]
async fn a_call_that_kills_its_actor_runs_no_more_often_than_it_asked() {
    let record = Record::new();
    let worker = record.restartable().await;
    assert_eq!(cause(promptly(worker.abort()).await), DeathCause::Exited(7));
    assert_eq!(promptly(worker.incarnation()).await, Ok(3));
    assert_eq!(record.lines(), ["abort@0", "abort@1", "abort@2"]);
}

#[stayput::test]
async fn old_handles_and_the_name_work_after_a_restart() {
    let record = Record::new();
    let worker = Worker::spawn(record.path()).max_restarts(1).name("kept").await.unwrap();
    let other = record.worker().await;
    assert_eq!(other.call(&worker, "a".to_owned()).await, Ok((Some(0), None)));
    crash(&worker).await;

    let found: WorkerHandle = promptly(stayput::named("kept")).await.unwrap().unwrap();
    assert_eq!(found, worker);
    assert_eq!(promptly(found.incarnation()).await, Ok(1));
    assert_eq!(other.call(&worker, "b".to_owned()).await, Ok((Some(1), None)));
    assert_eq!(stats(&worker).await.incarnation, 1);

    crash(&worker).await;
    assert_eq!(cause::<()>(Err(promptly(stayput::watch(&worker)).await)), DeathCause::Signal(9));
    assert_eq!(cause(promptly(worker.incarnation()).await), DeathCause::Signal(9));
    assert_eq!(promptly(stayput::named::<WorkerHandle>("kept")).await, Ok(None));
}

#[stayput::test]
async fn old_refs_give_an_error_or_a_rebuilt_value_and_never_another_objects_bytes() {
    let record = Record::new();
    let worker = record.restartable().await;
    let (plain, rebuildable) = (worker.make(1), worker.derive(2));
    finished(&rebuildable).await;
    crash(&worker).await;
    let _in_their_place = [worker.make(3), worker.make(4)];

    match promptly(&plain).await {
        Err(Error::Died { object, actor, .. }) => {
            assert_eq!((object, &*actor), (Some(plain.id()), "Worker#0"))
        }
        other => panic!("{other:?}"),
    }
    assert_eq!(promptly(rebuildable).await, Ok(sample(2)));
    assert_eq!(record.lines(), ["derive@0", "derive@1"]);
}

struct Reader(Vec<Tensor>, WorkerHandle);

#[stayput::actor]
impl Reader {
    async fn new(
        own: Tensor,
        far: Tensor,
        inner: ObjectRef<Tensor>,
        peer: WorkerHandle,
    ) -> Result<Self> {
        Ok(Self(vec![own, far, inner.await?], peer))
    }

    async fn is_whole(&self) -> Result<bool> {
        Ok(self.0 == [1, 2, 3].map(sample) && self.1.incarnation().await? == 0)
    }

    async fn create(&self, producer: WorkerHandle) -> Result<ReaderHandle> {
        Reader::spawn(sample(1), producer.make(2), producer.make(3), &producer)
            .max_restarts(1)
            .await
    }
}

#[stayput::test]
async fn a_restart_gets_the_refs_that_the_creator_has_dropped_and_they_go_with_the_actor() {
    let record = Record::new();
    let (producer, peer) = (record.worker().await, record.restartable().await);
    let peer_pid = stats(&peer).await.pid;
    let spawn = Reader::spawn(sample(1), producer.make(2), producer.make(3), peer);
    let reader = spawn.max_restarts(2).await.unwrap();
    for _ in 0..2 {
        crash(&reader).await;
        producer.scribble().await.unwrap();
        assert_eq!(promptly(reader.is_whole()).await, Ok(true));
    }
    let pid = stats(&reader).await.pid;
    drop(reader);
    until_empty(&producer).await;
    eventually("both have ended", async || !is_running(pid) && !is_running(peer_pid)).await;
}

#[stayput::test]
async fn an_actor_is_restarted_after_its_creator_has_died() {
    let record = Record::new();
    let producer = record.worker().await;
    let creator = Reader::spawn(sample(1), sample(2), producer.make(3), &producer).await.unwrap();
    let created = creator.create(&producer).await.unwrap();
    assert_eq!(created.is_whole().await, Ok(true));
    stayput::kill(&creator).await;
    crash(&created).await;
    assert_eq!(promptly(created.is_whole()).await, Ok(true));
}

struct Fragile;

#[stayput::actor]
impl Fragile {
    fn new(record: PathBuf, first_failure: u32) -> Self {
        Record::write(&record, SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis());
        assert!(stayput::incarnation() < first_failure, "the disk is gone");
        Self
    }

    fn nothing(&self) {}
}

#[stayput::test]
async fn an_actor_that_crashes_at_every_start_backs_off_and_ends_with_the_cause() {
    for first_failure in [0, 1] {
        let record = Record::new();
        let spawn = Fragile::spawn(record.path(), first_failure).max_restarts(3);
        let error = match promptly(spawn.restart_backoff(Duration::from_millis(100))).await {
            Ok(fragile) => {
                crash(&fragile).await;
                promptly(fragile.nothing()).await.unwrap_err()
            }
            Err(error) => error,
        };
        assert!(error.to_string().contains("the disk is gone"), "{error}");
        let starts: Vec<u64> = record.lines().iter().map(|at| at.parse().unwrap()).collect();
        assert_eq!(starts.len(), 4);
        assert!(starts[2] - starts[1] >= 100 && starts[3] - starts[2] >= 200, "{starts:?}");
    }
}

struct Counter {
    count: u64,
    weights: Tensor,
}

#[stayput::actor]
impl Counter {
    fn new() -> Result<Self> {
        let (count, weights) = stayput::restored()?.unwrap_or((0, sample(0)));
        Ok(Self { count, weights })
    }

    fn add(&mut self, saves: bool) -> Result<u64> {
        assert_eq!(self.weights, sample(self.count));
        self.count += 1;
        self.weights = sample(self.count);
        if saves {
            stayput::checkpoint(&(self.count, self.weights.clone()))?;
        }
        Ok(self.count)
    }

    fn save_too_much(&self) -> Result<()> {
        stayput::checkpoint(&Tensor::zeros(DType::U8, &[17 << 20])?)
    }

    fn save_a_ref(&self) -> Result<()> {
        stayput::checkpoint(&stayput::put(1)?)
    }
}

#[stayput::test]
async fn a_restart_resumes_from_the_last_checkpoint() {
    let counter = Counter::spawn().max_restarts(5).restart_backoff(Duration::ZERO).await.unwrap();
    for round in 1..=3 {
        assert_eq!(promptly(counter.add(true)).await, Ok(round));
        assert_eq!(counter.add(false).await, Ok(round + 1));
        crash(&counter).await;
    }
    let error = counter.save_too_much().await.unwrap_err().to_string();
    assert!(error.contains("checkpoint its path"), "{error}");
    let error = counter.save_a_ref().await.unwrap_err().to_string();
    assert!(error.contains("cannot keep a ref"), "{error}");
    crash(&counter).await;
    assert_eq!(promptly(counter.add(true)).await, Ok(4));
}

#[stayput::test]
async fn a_restartable_actor_ends_with_its_last_handle_wherever_that_is() {
    let record = Record::new();
    let (worker, other) = (record.restartable().await, record.worker().await);
    crash(&worker).await;
    let (pid, ended) = (stats(&worker).await.pid, stayput::watch(&worker));
    let gate = crate::cast::block(&other).await;
    let call = other.call(worker, "last".to_owned());
    gate.open();
    assert_eq!(promptly(call).await, Ok((Some(1), None)));
    assert_eq!(cause::<()>(Err(promptly(ended).await)), DeathCause::Stopped);
    until_gone(pid).await;
}

#[stayput::test]
async fn a_restartable_actor_cannot_be_packed() {
    let record = Record::new();
    let first = record.worker().await;
    let error = Worker::spawn(record.path()).beside(&first).max_restarts(1).await.unwrap_err();
    assert!(error.to_string().contains("a process of its own"), "{error}");
}

#[stayput::test]
async fn a_rebuild_overtakes_the_call_that_waits_for_it() {
    let worker = Record::new().restartable().await;
    let object = worker.derive(1);
    finished(&object).await;
    crash(&worker).await;
    assert_eq!(promptly(worker.is_sample(object, 1)).await, Ok(true));
}
