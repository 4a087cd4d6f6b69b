//! The kinds of work that go on under the faults.

use std::cell::RefCell;
use std::time::Duration;

use fastrand::Rng;
use futures::StreamExt;
use futures::future::join_all;
use stayput::reshard::Sharded;
use stayput::{Error, Result};

use crate::cast::{Payload, RETRIES, Trouble, WorkerHandle, compute};
use crate::journal::Call;
use crate::stage::Stage;

macro_rules! kinds {
    ($($kind:ident)*) => {
        #[derive(Clone, Copy, Debug)]
        pub enum Kind { $($kind),* }

        pub const KINDS: &[Kind] = &[$(Kind::$kind),*];
    };
}

kinds! {
    Calls CallsAmongWorkers HandOver Fetch FetchIntoBuffers Forward KeepView PassRefOn Share
    Replicate Rebuild Task Cancel Lease Meet ReadPart Reshard Stream Versions Broadcast Spill
}

impl Kind {
    /// Those that start a process, or move a lot, come seldom.
    pub fn pick(rng: &mut Rng) -> Self {
        let kind = KINDS[rng.usize(..KINDS.len())];
        let is_heavy = matches!(kind, Self::Versions | Self::Broadcast | Self::Spill);
        if is_heavy && rng.u8(..8) > 0 { Self::pick(rng) } else { kind }
    }
}

#[derive(Debug)]
pub struct Job {
    pub kind: Kind,
    /// Positions among the workers.
    cast: [usize; 3],
    payload: Payload,
}

impl Job {
    pub fn pick(kind: Kind, workers: usize, rng: &mut Rng) -> Self {
        let len = [100, 5_000, 70_000, 1_500_000][rng.usize(..4)];
        let payload = Payload { seed: rng.u64(..), len };
        Self { kind, cast: [(); 3].map(|()| rng.usize(..workers)), payload }
    }
}

pub struct Workload<'a> {
    pub stage: &'a Stage,
    pub workers: &'a [WorkerHandle],
    /// The driver's numbered calls, each with its result once it has one.
    pub calls: RefCell<Vec<(Call, Option<Result<()>>)>>,
}

fn flatten(trouble: Trouble) -> Result<()> {
    trouble.map_or(Ok(()), Err)
}

impl Workload<'_> {
    pub async fn run(&self, job: &Job) -> Result<()> {
        let ([a, b, c], payload) = (job.cast.map(|at| &self.workers[at]), job.payload);
        let soon = Duration::from_micros(payload.seed % 3000);
        match job.kind {
            Kind::Calls => self.call(a, payload.seed).await,
            Kind::CallsAmongWorkers => a.pester(b).await,
            Kind::HandOver => b.check(a.make(payload), payload).await,
            Kind::Fetch => a.make(payload).await.map(|it| payload.check(&it, &self.stage.journal)),
            Kind::FetchIntoBuffers => flatten(b.read_into(a.make(payload), payload).await?),
            Kind::Forward => c.check(b.echo(a.make(payload)), payload).await,
            Kind::KeepView => b.keep(a.make(payload), payload).await,
            Kind::PassRefOn => flatten(b.pass_on(a.make(payload), c, payload).await?.await?),
            Kind::Share => {
                let object = a.make(payload);
                let reads = self.workers.iter().map(|each| each.check(&object, payload));
                join_all(reads.map(IntoFuture::into_future)).await.into_iter().collect()
            }
            Kind::Replicate => {
                let object = a.make(payload);
                object.replicate_to(b).await?;
                tokio::time::sleep(soon * 30).await;
                c.check(object, payload).await
            }
            Kind::Rebuild => {
                let object = a.derive(payload);
                tokio::time::sleep(soon * 30).await;
                b.check(object, payload).await
            }
            Kind::Task => b.check(compute::call(payload), payload).await,
            Kind::Cancel => {
                let checked = c.check(b.echo(a.make(payload).deadline(soon * 2)), payload);
                tokio::time::sleep(soon).await;
                checked.cancel_upstream();
                match checked.await {
                    Err(Error::Cancelled { .. } | Error::Deadline { .. }) => Ok(()),
                    other => other,
                }
            }
            Kind::Lease => match b.keep(a.make(payload).lease(soon), payload).await {
                Err(Error::Revoked { .. }) => Ok(()),
                other => other,
            },
            Kind::Meet => flatten(self.stage.observer.meet(a).await?),
            Kind::ReadPart => flatten(b.read_part(a.make(payload), payload).await?),
            Kind::Reshard => {
                let version =
                    Sharded::from_iter([a.half(payload, 0usize), b.half(payload, 1usize)]);
                flatten(c.join(version, payload).await?)
            }
            Kind::Stream => {
                // It ends only when it is dropped, or its producer loses the driver.
                let mut stream = a.repeat(payload).take(5);
                while let Some(item) = stream.next().await {
                    b.check(item?, payload).await?;
                }
                Ok(())
            }
            Kind::Versions => flatten(a.publish(payload, b).await?),
            Kind::Broadcast => {
                let payload = Payload { len: 17 << 20, ..payload };
                let object = a.make(payload);
                let reads = [b, c, &self.stage.bystander].map(|each| each.check(&object, payload));
                join_all(reads.map(IntoFuture::into_future)).await.into_iter().collect()
            }
            Kind::Spill => {
                let payload = Payload { len: 1 << 20, ..payload };
                let hoarder = self.stage.hoarder(3 << 20).await?;
                let objects = [(); 6].map(|()| hoarder.make(payload));
                stayput::wait(objects.clone(), objects.len(), None).await;
                let reads = objects.map(|object| a.check(object, payload).into_future());
                join_all(reads).await.into_iter().collect()
            }
        }
    }

    /// Makes a few calls without waiting, some of which may be retried.
    async fn call(&self, worker: &WorkerHandle, choices: u64) -> Result<()> {
        let make = |bit: u32| {
            let mut calls = self.calls.borrow_mut();
            let (at, retries) = (calls.len(), if choices >> bit & 1 == 1 { RETRIES } else { 0 });
            let call = Call { caller: None, number: at as u64, retries };
            calls.push((call, None));
            let result = if retries == 0 { worker.once(call) } else { worker.again(call) };
            async move { self.calls_ended(at, result.await) }
        };
        join_all((0..8).map(make).collect::<Vec<_>>()).await.into_iter().collect()
    }

    fn calls_ended(&self, at: usize, result: Result<()>) -> Result<()> {
        self.calls.borrow_mut()[at].1.insert(result).clone()
    }
}
