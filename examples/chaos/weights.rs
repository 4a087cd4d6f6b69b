//! The ranks of a trainer and of generators, and weights whose every element tells its step.

use anyhow::Result;
use stayput::TensorError;
use stayput::prelude::*;
use stayput::reshard::{Move, Piece, Pieces, Plan, share};
use stayput::versions::{self, Replica, ShardPublisher, VersionError, VersionId};
use tokio::sync::OnceCell;

pub const TRAINER_RANKS: usize = 3;
pub const GENERATOR_RANKS: usize = 2;
const NAME: &str = "weights under faults";
const SHAPE: [usize; 2] = [60, 200];
const TENSORS: [&str; 2] = ["sparse", "dense"];

/// One in 50 elements changes in each step, and all of "dense" in every eighth.
fn tensor(name: &str, step: u64) -> Result<Tensor, TensorError> {
    let epoch = if name == "dense" { step / 8 } else { 0 };
    let element =
        |at: usize| ((step + at as u64 * 7 % 50) / 50 + (epoch << 12) + ((at as u64) << 18)) as u32;
    Tensor::from_fn(&SHAPE, element)
}

pub struct Trainer(usize, Option<ShardPublisher>);

#[stayput::actor]
impl Trainer {
    pub fn new(rank: usize) -> Self {
        Self(rank, None)
    }

    pub fn incarnation(&self) -> u32 {
        stayput::incarnation()
    }

    pub async fn publish(&mut self, step: u64) -> Result<(), VersionError> {
        let piece = |name: &str| {
            Ok((name.into(), Piece::share_of(&tensor(name, step)?, 0, self.0, TRAINER_RANKS)?))
        };
        let pieces = TENSORS.into_iter().map(piece).collect::<Result<Pieces, VersionError>>()?;
        let publisher = match &mut self.1 {
            Some(publisher) => publisher,
            None => self.1.insert(ShardPublisher::open(NAME, self.0, TRAINER_RANKS).await?),
        };
        publisher.publish(step, &pieces).await?;
        Ok(())
    }
}

/// What a rank makes of a request.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    /// Every element is of the request's version.
    Whole,
    /// It does not have that version, and says so.
    Refused,
    Mixed,
}

pub struct Generator {
    name: String,
    rank: usize,
    replica: OnceCell<Replica>,
}

impl Generator {
    async fn open(&self) -> Result<Replica, VersionError> {
        // So small that a version is many batches, which come from different relays.
        let mut plan = Plan::with_scratch(versions::layout(NAME).await?, 1 << 17);
        for name in TENSORS {
            plan.add(Move::of(name).share(1, self.rank, GENERATOR_RANKS))?;
        }
        let buffers = plan.buffers(Device::CPU)?;
        Replica::open_rank(NAME, plan, buffers, &self.name, self.rank, GENERATOR_RANKS).await
    }

    fn is_whole(&self, weights: &versions::Weights) -> Result<bool> {
        let (step, columns) = (weights.version().step, share(SHAPE[1], self.rank, GENERATOR_RANKS));
        let is_right = |name| Ok(weights[name] == tensor(name, step)?.slice(1, columns.clone())?);
        TENSORS.into_iter().try_fold(true, |all, name| is_right(name).map(|it| all && it))
    }
}

#[stayput::actor(lane(fetches, limit = 1024))]
impl Generator {
    pub fn new(name: String, rank: usize) -> Self {
        Self { name, rank, replica: OnceCell::new() }
    }

    pub fn incarnation(&self) -> u32 {
        stayput::incarnation()
    }

    #[stayput(lane = fetches)]
    pub async fn fetch(&self) -> Result<VersionId, VersionError> {
        let replica = self.replica.get_or_try_init(|| self.open()).await?;
        replica.fetch().await
    }

    /// A request names the version that is to answer it.
    pub async fn answer(&self, version: VersionId) -> Result<Reply> {
        let Some(replica) = self.replica.get() else { return Ok(Reply::Refused) };
        let is_applied = match replica.apply(version).await {
            Err(VersionError::NotFetched { .. }) => false,
            other => other.map(|()| true)?,
        };
        // Whatever it serves must be whole, even if that is another version.
        Ok(match replica.weights().await {
            Ok(weights) if !self.is_whole(&weights)? => Reply::Mixed,
            _ if !is_applied => Reply::Refused,
            Ok(weights) if weights.version() == version => Reply::Whole,
            _ => Reply::Mixed,
        })
    }
}
