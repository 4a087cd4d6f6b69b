//! With `--syncs`: a trainer publishes step after step, and generators fetch and answer requests, while
//! faults hit all of them, their nodes and the weights' registry.
//!
//! No request may be answered from a mix of versions, no sync may hang, and after the last fault every
//! generator must get a new version.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use futures::future::{join_all, try_join_all};
use stayput::chaos::Process;
use stayput::versions::{VersionError, VersionId};
use stayput::{ActorHandle, Error, Spawn};
use tokio::time::{sleep, timeout};

use crate::check;
use crate::faults::Fault;
use crate::stage::{NODES, Stage};
use crate::weights::{
    GENERATOR_RANKS, Generator, GeneratorHandle, Reply, TRAINER_RANKS, Trainer, TrainerHandle,
};

const GENERATORS: usize = 3;
const STEP: Duration = Duration::from_millis(10);
/// Each fault waits for a few syncs, so that they meet every stage of one.
const SYNCS_BETWEEN_FAULTS: u64 = 6;
const HANG: Duration = Duration::from_secs(120);

struct Run<'a> {
    stage: &'a Stage,
    step: Cell<u64>,
    /// The step from which on there is no fault.
    calm_step: Cell<Option<u64>>,
    /// Each time that all ranks of a generator have answered from a new version.
    syncs: Cell<u64>,
    outcomes: RefCell<BTreeMap<&'static str, u64>>,
}

pub async fn run(stage: &Stage, syncs: u64, rng: Rng) -> Result<()> {
    fn restartable<H: ActorHandle>(spawn: Spawn<H>, node: usize) -> Spawn<H> {
        let spawn = spawn.on_node(NODES[node % NODES.len()]);
        spawn.max_restarts(u32::MAX).restart_backoff(Duration::ZERO)
    }
    let trainer = |rank| restartable(Trainer::spawn(rank), 0);
    let trainers = stayput::try_join_all((0..TRAINER_RANKS).map(trainer)).await?;
    let rank = |at: usize| {
        let spawn = Generator::spawn((at / GENERATOR_RANKS).to_string(), at % GENERATOR_RANKS);
        // Ranks that have the same plan are on different nodes, and relay to each other.
        restartable(
            spawn.transport(stage.transport.as_deref().unwrap_or("auto")),
            at / GENERATOR_RANKS,
        )
    };
    let ranks = stayput::try_join_all((0..GENERATORS * GENERATOR_RANKS).map(rank)).await?;
    let victims =
        Vec::from_iter(trainers.iter().map(Process::of).chain(ranks.iter().map(Process::of)));

    let (step, calm_step, outcomes) = Default::default();
    let run = Run { stage, step, calm_step, syncs: Cell::new(0), outcomes };
    let generators = try_join_all(ranks.chunks(GENERATOR_RANKS).map(|ranks| run.serve(ranks)));
    let (faults, _) = tokio::select! {
        ended = async { tokio::try_join!(run.inject(&victims, syncs, rng), generators) } => ended?,
        error = run.train(&trainers) => return error,
    };
    let incarnations =
        trainers.iter().map(|it| it.incarnation()).chain(ranks.iter().map(|it| it.incarnation()));
    let restarts: u32 =
        join_all(incarnations.map(IntoFuture::into_future)).await.into_iter().flatten().sum();
    println!("syncs: {} of {} steps", run.syncs.get(), run.step.get());
    println!("faults: {} {faults:?}", faults.values().sum::<u64>());
    println!("restarts: {restarts}");
    println!("fetches and requests: {:?}", run.outcomes.borrow());
    Ok(())
}

impl Run<'_> {
    /// Counts a result, and fails unless a fault can explain it.
    fn judge<T>(&self, result: stayput::Result<T>) -> Result<Option<T>> {
        let own = result.as_ref().err().and_then(Error::returned);
        let outcome = match (own, &result) {
            (Some(VersionError::OtherRank { .. }), _) => "other rank",
            (Some(VersionError::PublisherGone { .. }), _) => "no publisher",
            // The joining of a rank that has died can arrive after its successor's.
            (Some(VersionError::Mismatch { reason, .. }), _) if reason.contains("same rank") => {
                "displaced"
            }
            (Some(VersionError::Runtime(error)), _) => check::outcome(self.stage, &Err(error))?,
            (_, result) => {
                check::outcome(self.stage, &result.as_ref().map(drop).map_err(Clone::clone))?
            }
        };
        *self.outcomes.borrow_mut().entry(outcome).or_default() += 1;
        Ok(result.ok())
    }

    /// It ends only with an error.
    async fn train(&self, trainers: &[TrainerHandle]) -> Result<()> {
        loop {
            self.step.set(self.step.get() + 1);
            let published = trainers.iter().map(|it| it.publish(self.step.get()).into_future());
            for result in timeout(HANG, join_all(published)).await.context("publishing hangs")? {
                self.judge(result)?;
            }
            sleep(STEP).await;
        }
    }

    /// Drives one generator, until it has a version from after the last fault.
    async fn serve(&self, ranks: &[GeneratorHandle]) -> Result<()> {
        let mut served = None::<VersionId>;
        while served.zip(self.calm_step.get()).is_none_or(|(served, calm)| served.step <= calm) {
            let fetches = stayput::try_join_all(ranks.iter().map(GeneratorHandle::fetch));
            // Requests go on while the ranks fetch.
            let requests = async {
                while let Some(version) = served {
                    self.request(ranks, version).await?;
                    sleep(STEP).await;
                }
                std::future::pending::<Result<()>>().await
            };
            let fetched = tokio::select! {
                fetched = timeout(HANG, fetches) => self.judge(fetched.context("a fetch hangs")?)?,
                error = requests => return error,
            };
            let Some(fetched) = fetched else {
                sleep(STEP).await;
                continue;
            };
            let version = fetched[0];
            let replies = self.request(ranks, version).await?;
            if replies.iter().all(|reply| *reply == Some(Reply::Whole)) {
                self.syncs.set(self.syncs.get() + u64::from(served != Some(version)));
            }
            served = Some(version);
        }
        Ok(())
    }

    async fn request(
        &self,
        ranks: &[GeneratorHandle],
        version: VersionId,
    ) -> Result<Vec<Option<Reply>>> {
        let replies = join_all(ranks.iter().map(|rank| rank.answer(version).into_future()));
        let replies = timeout(HANG, replies).await.context("a request hangs")?;
        let replies =
            replies.into_iter().map(|reply| self.judge(reply)).collect::<Result<Vec<_>>>()?;
        ensure!(!replies.contains(&Some(Reply::Mixed)), "a generator shows a mix at {version}");
        Ok(replies)
    }

    /// Gives how many faults of each kind there were.
    async fn inject(
        &self,
        victims: &[Process],
        syncs: u64,
        mut rng: Rng,
    ) -> Result<BTreeMap<String, u64>> {
        let (detection, mut faults) = (self.stage.detection, BTreeMap::new());
        while self.syncs.get() < syncs {
            let due = self.syncs.get() + rng.u64(..=SYNCS_BETWEEN_FAULTS);
            let syncing = async {
                while self.syncs.get() < due {
                    sleep(Duration::from_millis(1)).await;
                }
            };
            if timeout(HANG, syncing).await.is_err() {
                bail!("no generator gets a version, at step {}", self.step.get());
            }
            sleep(STEP.mul_f64(rng.f64() * 3.0)).await;
            let fault = Fault::pick(victims.len(), detection, &mut rng);
            if check::ends(detection, &fault, fault.inject(victims, self.stage)).await?? {
                let kind = format!("{:?}", fault.kind);
                *faults
                    .entry(kind.split('(').next().unwrap_or_default().to_owned())
                    .or_default() += 1;
            }
        }
        self.calm_step.set(Some(self.step.get()));
        Ok(faults)
    }
}
