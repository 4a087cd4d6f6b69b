//! One round: calm, a storm of faults, recovery, and the end of its workers.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use futures::TryStreamExt;
use futures::future::try_join_all;
use futures::stream::FuturesUnordered;
use stayput::Error;
use stayput::chaos::Process;
use tokio::time::sleep;

use crate::cast::WorkerHandle;
use crate::check;
use crate::faults::{Fault, Kind};
use crate::stage::Stage;
use crate::workload::{self, Job, KINDS, Workload};

const VICTIMS: usize = 5;
const FAULTS: usize = 100;
const JOBS_AT_ONCE: usize = 40;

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

pub async fn run(stage: &Stage, mut rng: Rng, tally: &mut Tally) -> Result<()> {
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
    let unexplained = errors.iter().find(|error| !matches!(error, Error::Unreachable { .. }));
    ensure!(unexplained.is_none(), "a job failed with no fault: {unexplained:?}");
    round.storm(&mut rng).await?;
    round.recover(&mut rng).await?;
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
        let outcome = check::outcome(&result).with_context(|| format!("{job:?}"))?;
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
        if check::ends(detection, &fault, fault.inject(self.victims)).await?.is_ok() {
            let mut tally = self.tally.borrow_mut();
            match fault.kind {
                Kind::Trap(..) => tally.traps += 1,
                kind => *tally.faults.entry(format!("{kind:?}")).or_default() += 1,
            }
        }
        self.faults.borrow_mut().push(fault);
        Ok(())
    }

    async fn storm(&self, rng: &mut Rng) -> Result<()> {
        let (detection, is_over) = (self.workload.stage.detection, &Cell::new(false));
        let work = (0..JOBS_AT_ONCE).map(|_| rng.fork()).map(|mut rng| async move {
            while !is_over.get() {
                let kind = workload::Kind::pick(&mut rng);
                self.work(Job::pick(kind, self.workload.workers.len(), &mut rng)).await?;
                sleep(Duration::from_millis(rng.u64(..8))).await;
            }
            anyhow::Ok(())
        });
        let work = try_join_all(work.collect::<Vec<_>>());

        let lasting = Fault::pick_lasting(VICTIMS, rng);
        let (victim, mut at) = (lasting.victim, Duration::ZERO);
        let faults = (0..FAULTS).map(|_| {
            at += detection.mul_f64(rng.f64() * 0.3);
            let (wait, fault) = (sleep(at), Fault::pick(VICTIMS, detection, rng));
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
