//! One round: calm, faults that must cost nothing, a storm of faults, recovery, and the end of its workers.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use futures::future::try_join_all;
use futures::stream::FuturesUnordered;
use futures::{TryFutureExt, TryStreamExt};
use stayput::Error;
use stayput::chaos::Process;
use tokio::time::sleep;

use crate::cast::WorkerHandle;
use crate::check;
use crate::faults::{Fault, HARMLESS, Kind};
use crate::stage::Stage;
use crate::workload::{self, Job, KINDS, Workload};

const VICTIMS: usize = 5;
const FAULTS: usize = 100;
const JOBS_AT_ONCE: usize = 40;
/// On a real cluster the detection time is longer. Faults come no slower for that, so a storm has more.
const REAL_PACE: Duration = Duration::from_millis(250);
const REAL_FAULTS: usize = 300;

#[derive(Default)]
pub struct Tally {
    rounds: usize,
    faults: BTreeMap<String, u64>,
    traps: u64,
    restarts: usize,
    outcomes: BTreeMap<&'static str, u64>,
    slowest: Duration,
}

impl Tally {
    pub fn faults(&self) -> u64 {
        self.faults.values().sum()
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "rounds: {}", self.rounds)?;
        writeln!(f, "faults: {} {:?}", self.faults(), self.faults)?;
        writeln!(f, "traps set at named points: {}", self.traps)?;
        writeln!(f, "restarts: {}", self.restarts)?;
        writeln!(f, "jobs: {} {:?}", self.outcomes.values().sum::<u64>(), self.outcomes)?;
        write!(f, "slowest job: {} ms", self.slowest.as_millis())
    }
}

struct Round<'a> {
    workload: Workload<'a>,
    victims: &'a [WorkerHandle],
    tally: RefCell<&'a mut Tally>,
    /// Every fault that was tried.
    faults: RefCell<Vec<Fault>>,
}

/// `is_quiet` says that the machine has no other work.
pub async fn run(stage: &Stage, mut rng: Rng, tally: &mut Tally, is_quiet: bool) -> Result<()> {
    let first = 1 + tally.rounds * VICTIMS;
    tally.rounds += 1;
    let mut workers = try_join_all((first..first + VICTIMS).map(|n| stage.worker(n))).await?;
    workers.push(stage.bystander.clone());
    let round = Round {
        workload: Workload { stage, workers: &workers, calls: RefCell::default() },
        victims: &workers[..VICTIMS],
        tally: RefCell::new(tally),
        faults: RefCell::default(),
    };

    let errors = round.sweep(&mut rng).await?;
    // A machine that is overloaded can keep a process silent.
    let unexplained =
        errors.iter().find(|error| is_quiet || !matches!(error, Error::Unreachable { .. }));
    ensure!(unexplained.is_none(), "a job failed with no fault: {unexplained:?}");
    if stage.wires.is_some() {
        round.drizzle(&mut rng).await?;
    }
    round.storm(&mut rng).await?;
    round.recover(&mut rng).await?;
    if is_quiet {
        let errors = round.sweep(&mut rng).await?;
        ensure!(errors.is_empty(), "a job failed after the last fault: {errors:?}");
    }
    check::stores_empty(stage, &workers).await?;

    let (calls, faults) = (round.workload.calls.take(), round.faults.take());
    drop(round);
    drop(workers);
    let entries = stage.journal.take()?;
    check::bytes_and_fences(&entries)?;
    check::calls(&entries, &calls)?;
    tally.restarts += check::restarts(&entries, &faults, first)?;
    check::processes_end(&entries).await
}

impl Round<'_> {
    /// Gives the job's error, if it is one that a fault can explain.
    async fn work(&self, job: Job) -> Result<Option<Error>> {
        let (start, detection) = (Instant::now(), self.workload.stage.detection);
        let result = check::ends(detection, &job, self.workload.run(&job)).await?;
        let outcome =
            check::outcome(self.workload.stage, &result).with_context(|| format!("{job:?}"))?;
        let mut tally = self.tally.borrow_mut();
        *tally.outcomes.entry(outcome).or_default() += 1;
        tally.slowest = tally.slowest.max(start.elapsed());
        Ok(result.err())
    }

    /// Does a job of each kind.
    async fn sweep(&self, rng: &mut Rng) -> Result<Vec<Error>> {
        let jobs = KINDS.iter().map(|&kind| Job::pick(kind, self.workload.workers.len(), rng));
        Ok(try_join_all(jobs.map(|job| self.work(job))).await?.into_iter().flatten().collect())
    }

    async fn inject(&self, fault: Fault) -> Result<()> {
        let detection = self.workload.stage.detection;
        let victims = Vec::from_iter(self.victims.iter().map(Process::of));
        if check::ends(detection, &fault, fault.inject(&victims, self.workload.stage)).await?? {
            let mut tally = self.tally.borrow_mut();
            match fault.kind {
                Kind::Trap(..) => tally.traps += 1,
                kind => *tally.faults.entry(format!("{kind:?}")).or_default() += 1,
            }
        }
        self.faults.borrow_mut().push(fault);
        Ok(())
    }

    /// Keeps `width` jobs going until `is_over`, and gives the first of their errors.
    fn keep_working(
        &self,
        width: usize,
        is_over: &Cell<bool>,
        rng: &mut Rng,
    ) -> impl Future<Output = Result<Option<Error>>> {
        let work = (0..width).map(|_| rng.fork()).map(|mut rng| async move {
            let mut first = None;
            while !is_over.get() {
                let kind = workload::Kind::pick(&mut rng);
                let error =
                    self.work(Job::pick(kind, self.workload.workers.len(), &mut rng)).await?;
                first = first.or(error);
                sleep(Duration::from_millis(rng.u64(..8))).await;
            }
            anyhow::Ok(first)
        });
        try_join_all(work.collect::<Vec<_>>()).map_ok(|errors| errors.into_iter().flatten().next())
    }

    /// One harmless fault after another. No job may fail, and no worker restart.
    async fn drizzle(&self, rng: &mut Rng) -> Result<()> {
        let (detection, is_over) = (self.workload.stage.detection, &Cell::new(false));
        let (mut kinds, mut jobs) = (HARMLESS, rng.fork());
        rng.shuffle(&mut kinds);
        let faults = async {
            for kind in kinds {
                self.inject(Fault::pick_harmless(kind, VICTIMS, detection, rng)).await?;
                sleep(detection.mul_f64(0.3 + rng.f64() * 0.2)).await;
            }
            is_over.set(true);
            Ok(())
        };
        let (error, ()) = tokio::try_join!(self.keep_working(4, is_over, &mut jobs), faults)?;
        ensure!(error.is_none(), "a job failed under nothing but {kinds:?}: {error:?}");
        for worker in self.victims {
            let life = worker.life().await?;
            ensure!(life.incarnation == 0, "promise 5 is broken: {life:?} after {kinds:?}");
        }
        Ok(())
    }

    async fn storm(&self, rng: &mut Rng) -> Result<()> {
        let (detection, is_over) = (self.workload.stage.detection, &Cell::new(false));
        let is_real = self.workload.stage.wires.is_some();
        let (pace, count) = if is_real { (REAL_PACE, REAL_FAULTS) } else { (detection, FAULTS) };
        let mut jobs = rng.fork();
        let work = self.keep_working(JOBS_AT_ONCE, is_over, &mut jobs);

        let lasting = Fault::pick_lasting(VICTIMS, rng);
        let (victim, mut at) = (lasting.victim, Duration::ZERO);
        let faults = (0..count).map(|_| {
            at += pace.mul_f64(rng.f64() * 0.3);
            let fault = match HARMLESS.get(rng.usize(..32)).filter(|_| is_real) {
                Some(&kind) => Fault::pick_harmless(kind, VICTIMS, detection, rng),
                None => Fault::pick(VICTIMS, detection, rng),
            };
            let wait = sleep(at);
            async move {
                wait.await;
                self.inject(fault).await
            }
        });
        let faults: FuturesUnordered<_> = faults.collect();
        let faults = async {
            faults.try_collect::<()>().await?;
            self.inject(lasting).await?;
            sleep(detection / 2).await;
            is_over.set(true);
            Ok(())
        };
        tokio::try_join!(work, faults)?;
        self.kill(victim).await
    }

    async fn kill(&self, victim: usize) -> Result<()> {
        let what = "a worker can be killed";
        check::until(what, async || Process::of(&self.victims[victim]).crash().await).await?;
        self.faults.borrow_mut().push(Fault::kill(victim));
        Ok(())
    }

    /// Waits until every kind of job works again.
    async fn recover(&self, rng: &mut Rng) -> Result<()> {
        // The longest fault, and then the detection of it.
        sleep(self.workload.stage.detection * 3).await;
        for (victim, worker) in self.victims.iter().enumerate() {
            let stats =
                check::until("a worker answers", async || stayput::store_stats(worker).await);
            if stats.await?.faults_pending > 0 {
                self.kill(victim).await?;
            }
        }
        let works = async |(kind, mut rng): (workload::Kind, Rng)| {
            let workers = self.workload.workers.len();
            let attempt = async || match self.work(Job::pick(kind, workers, &mut rng)).await {
                Ok(error) => error.map_or(Ok(Ok(())), Err),
                Err(broken) => Ok(Err(broken)),
            };
            check::until(&format!("{kind:?} works again"), attempt).await?
        };
        try_join_all(KINDS.iter().map(|&kind| (kind, rng.fork())).map(works)).await.map(drop)
    }
}
