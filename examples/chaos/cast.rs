//! The actors, and the payloads that they check.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use stayput::cluster::this_node;
use stayput::prelude::*;
use stayput::reshard::{Move, Piece, Pieces, Plan, ReshardError, Sharded};
use stayput::versions::{Publisher, Reader, VersionError};
use stayput::{Error, Result, Yield};
use tokio::task::JoinHandle;

use crate::journal::{Call, Entry, Journal, Life};

/// Those of [`Worker::again`].
pub const RETRIES: u32 = 2;
const BEAT: Duration = Duration::from_millis(40);

/// Describes a tensor whose every element depends on the seed and on its position.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Payload {
    pub seed: u64,
    pub len: usize,
}

impl Payload {
    pub fn tensor(self) -> Tensor {
        // A prime, so that a block that is out of place shows.
        const BLOCK: usize = 1021;
        let mut block = vec![0; BLOCK];
        fastrand::Rng::with_seed(self.seed).fill(&mut block);
        let bytes = block.repeat(self.len.div_ceil(BLOCK));
        Tensor::from_slice(&[self.len], &bytes[..self.len]).expect("there is memory")
    }

    pub fn check(self, tensor: &Tensor, journal: &Journal) {
        if *tensor != self.tensor() {
            journal
                .write(&Entry::WrongBytes(format!("{self:?} in process {}", std::process::id())));
        }
    }
}

/// A method's own `Err` would arrive as text, so errors that the driver judges travel as values.
pub type Trouble = Option<Error>;

/// No method takes `&mut self`: two that wait for each other's results could then keep those from
/// being made.
pub struct Worker {
    life: Life,
    journal: Journal,
    calls: AtomicU64,
    kept: Mutex<Option<(Tensor, Payload)>>,
    beat: JoinHandle<()>,
}

#[stayput::actor(lane(waits, limit = 64, unordered))]
impl Worker {
    pub fn new(worker: usize, journal: Journal, observer: ObserverHandle) -> Self {
        let life = Life { worker, incarnation: stayput::incarnation() };
        let node = this_node().unwrap_or_default();
        journal.write(&Entry::Started { life, pid: std::process::id(), node });
        let beat = tokio::spawn(async move {
            loop {
                drop(observer.hear(life, SystemTime::now()));
                tokio::time::sleep(BEAT).await;
            }
        });
        Self { life, journal, calls: AtomicU64::new(0), kept: Mutex::default(), beat }
    }

    pub fn life(&self) -> Life {
        self.life
    }

    pub fn once(&self, call: Call) {
        self.journal.write(&Entry::Ran(self.life, call));
    }

    #[stayput(retries = 2)]
    pub fn again(&self, call: Call) {
        self.journal.write(&Entry::Ran(self.life, call));
    }

    /// Makes calls of both kinds, and waits for none.
    pub fn pester(&self, other: WorkerHandle) {
        for retries in [0, RETRIES, 0] {
            let number = self.calls.fetch_add(1, Ordering::Relaxed);
            let call = Call { caller: Some(self.life), number, retries };
            drop(if retries == 0 { other.once(call) } else { other.again(call) });
        }
    }

    pub fn make(&self, payload: Payload) -> Tensor {
        payload.tensor()
    }

    #[stayput(rebuild)]
    pub fn derive(&self, payload: Payload) -> Tensor {
        payload.tensor()
    }

    pub fn echo(&self, tensor: Tensor) -> Tensor {
        tensor
    }

    pub fn check(&self, tensor: Tensor, payload: Payload) {
        payload.check(&tensor, &self.journal);
    }

    /// Keeps a view until the next, while its producer's memory is used over and over.
    pub fn keep(&self, tensor: Tensor, payload: Payload) {
        if let Some((tensor, payload)) = self.kept.lock().unwrap().replace((tensor, payload)) {
            payload.check(&tensor, &self.journal);
        }
    }

    /// Hands a ref on, and lets go of it while it is in flight.
    pub fn pass_on(
        &self,
        object: ObjectRef<Tensor>,
        to: WorkerHandle,
        payload: Payload,
    ) -> ObjectRef<Trouble> {
        to.read(object, payload)
    }

    #[stayput(lane = waits)]
    pub async fn read(&self, object: ObjectRef<Tensor>, payload: Payload) -> Trouble {
        object.await.map(|tensor| payload.check(&tensor, &self.journal)).err()
    }

    #[stayput(lane = waits)]
    pub async fn read_into(&self, object: ObjectRef<Tensor>, payload: Payload) -> Trouble {
        let buffer = Payload { seed: !payload.seed, ..payload }.tensor();
        let filled = object.fetch().into_buffers(buffer).await;
        filled.map(|tensor| payload.check(&tensor, &self.journal)).err().map(Error::from)
    }

    #[stayput(lane = waits)]
    pub async fn read_part(&self, object: ObjectRef<Tensor>, payload: Payload) -> Trouble {
        let first = Payload { len: payload.len / 3, ..payload };
        let part = async { object.outline().await?.fetch_slice("", 0, ..first.len).await };
        part.await.map(|tensor| first.check(&tensor, &self.journal)).err()
    }

    pub fn half(&self, payload: Payload, rank: usize) -> Result<Pieces, ReshardError> {
        Ok([("all".into(), Piece::share_of(&payload.tensor(), 0, rank, 2)?)].into())
    }

    #[stayput(lane = waits)]
    pub async fn join(&self, halves: Sharded, payload: Payload) -> Result<Trouble, ReshardError> {
        let joined = async {
            let mut plan = Plan::with_scratch(halves.layout().await?, 4 << 20);
            plan.add(Move::of("all"))?;
            let mut buffers = plan.buffers(Device::CPU)?;
            plan.run(&halves, &mut buffers).await?;
            payload.check(&buffers["all"], &self.journal);
            Ok(None)
        };
        joined.await.or_else(|error| {
            if let ReshardError::Runtime(it) = error { Ok(Some(it)) } else { Err(error) }
        })
    }

    #[stayput(lane = waits)]
    pub async fn repeat(&self, payload: Payload, mut out: Yield<Tensor>) {
        out.set_limit(2);
        while out.send(payload.tensor()).await.is_ok() {}
    }

    /// Publishes versions while the other reads one.
    #[stayput(lane = waits)]
    pub async fn publish(&self, payload: Payload, reader: WorkerHandle) -> Trouble {
        let name = payload.seed.to_string();
        let publish = async {
            // A fault can take the versions away before one is read, and then nothing is checked.
            loop {
                let (mut publisher, mut read) = (Publisher::open(&name).await?, None);
                for step in 0..3 {
                    let payload = Payload { seed: payload.seed ^ step, ..payload };
                    publisher.publish(&(payload, [payload.tensor(), payload.tensor()])).await?;
                    read.get_or_insert_with(|| reader.read_latest(&name));
                }
                if let Some(trouble) = read.expect("it was just made").await? {
                    return Ok(trouble);
                }
            }
        };
        publish.await.unwrap_or_else(Some)
    }

    /// `None` if there was no version to read.
    #[stayput(lane = waits)]
    pub async fn read_latest(&self, name: String) -> Option<Trouble> {
        let read = async { Reader::<(Payload, [Tensor; 2])>::open(&name).await?.latest().await };
        match read.await {
            Ok(version) => {
                let (payload, tensors) = version?.value;
                tensors.iter().for_each(|tensor| payload.check(tensor, &self.journal));
                Some(None)
            }
            Err(VersionError::Runtime(error)) => Some(Some(error)),
            Err(_) => None,
        }
    }

    pub fn let_go(&self) {
        self.beat.abort();
        if let Some((tensor, payload)) = self.kept.lock().unwrap().take() {
            payload.check(&tensor, &self.journal);
        }
    }
}

#[stayput::task(cpus = 0.1)]
pub fn compute(payload: Payload) -> Tensor {
    payload.tensor()
}

/// Hears from every incarnation, and notices one that it should no longer hear.
pub struct Observer {
    journal: Journal,
    /// When it first had an answer from each.
    met: Mutex<BTreeMap<Life, SystemTime>>,
}

#[stayput::actor(lane(waits, limit = 64, unordered))]
impl Observer {
    pub fn new(journal: Journal) -> Self {
        Self { journal, met: Mutex::default() }
    }

    #[stayput(lane = waits)]
    pub async fn meet(&self, worker: WorkerHandle) -> Trouble {
        let note = |life| _ = self.met.lock().unwrap().entry(life).or_insert(SystemTime::now());
        worker.life().await.map(note).err()
    }

    fn hear(&self, from: Life, sent: SystemTime) {
        let (met, last) = (self.met.lock().unwrap(), Life { incarnation: u32::MAX, ..from });
        if met.range(from..=last).any(|(life, &at)| *life != from && at < sent) {
            self.journal.write(&Entry::Unfenced(from));
        }
    }
}

/// It is given less memory than its objects take.
#[derive(Default)]
pub struct Hoarder;

#[stayput::actor]
impl Hoarder {
    pub fn make(&self, payload: Payload) -> Tensor {
        payload.tensor()
    }
}
