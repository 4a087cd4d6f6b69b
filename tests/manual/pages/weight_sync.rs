use anyhow::Result;
use stayput::prelude::*;
use stayput::reshard::{Move, Piece, Pieces, Plan, Scales};
use stayput::versions::{self, Replica, ShardPublisher, VersionId};

mod program {
    example!(1);
}

mod resharding {
    use stayput::prelude::*;
    use stayput::reshard::{Move, Piece, Pieces, Plan, Sharded};

    /// It has one half of the rows of each tensor.
    struct Trainer {
        first_row: usize,
    }

    #[stayput::actor]
    impl Trainer {
        fn new(first_row: usize) -> Self {
            Self { first_row }
        }

        fn pieces(&self) -> anyhow::Result<Pieces> {
            let (mut pieces, first_row) = (Pieces::new(), self.first_row);
            for name in ["wte", "q", "k"].map(String::from) {
                let rows = Tensor::full(&[384, 768], 1f32)?;
                example!(2);
            }
            Ok(pieces)
        }
    }

    #[derive(Default)]
    struct Generator;

    #[stayput::actor]
    impl Generator {
        async fn load(&self, version: Sharded) -> anyhow::Result<()> {
            let (rank, ranks, q_rows) = (1, 2, 384);
            example!(4);
            assert_eq!(weights["wte"], Tensor::full(&[768, 384], stayput::bf16::ONE)?);
            assert_eq!(weights["qkv"], Tensor::full(&[q_rows + 64, 768], 1f32)?);
            Ok(())
        }
    }

    #[stayput::test]
    async fn rows_become_a_generators_shards() -> stayput::Result<()> {
        let trainers = [Trainer::spawn(0).await?, Trainer::spawn(384).await?];
        let generator = Generator::spawn().await?;
        example!(3);
        Ok(())
    }
}

/// Publishes step 7 as the one rank of a trainer.
async fn publish() -> Result<ShardPublisher> {
    let (rank, ranks, step) = (0, 1, 7);
    let piece = Piece::whole(Tensor::full(&[4, 256], 448f32)?);
    let pieces = Pieces::from(["embedding", "q.weight"].map(|name| (name.into(), piece.clone())));
    let mut publisher = ShardPublisher::open("policy", rank, ranks).await?;
    publisher.publish(step, &pieces).await?;
    Ok(publisher)
}

#[stayput::test]
async fn a_generator_gets_what_the_trainer_published() -> Result<()> {
    let _publisher = publish().await?;
    let mut plan = Plan::new(versions::layout("policy").await?);
    plan.add(Move::of("embedding").cast(DType::BF16))?;
    example!(5);
    let buffers = plan.buffers(Device::current())?;
    let replica = Replica::open("policy", plan, buffers).await?;
    replica.apply(replica.fetch().await?).await?;
    let weights = replica.weights().await?;
    assert_eq!(weights.version().step, 7);
    assert_eq!(weights["embedding"], Tensor::full(&[4, 256], bf16::from_f32(448.0))?);
    assert_eq!(weights["q.weight_scale_inv"], Tensor::full(&[1, 2], 1f32)?);
    Ok(())
}

struct Rank(Replica);

#[stayput::actor]
impl Rank {
    async fn new(rank: usize, ranks: usize) -> Result<Self> {
        let mut plan = Plan::new(versions::layout("policy").await?);
        plan.add(Move::of("embedding").share(1, rank, ranks))?;
        let buffers = plan.buffers(Device::CPU)?;
        example!(6);
        Ok(Self(replica))
    }

    async fn fetch(&self) -> Result<VersionId> {
        Ok(self.0.fetch().await?)
    }

    async fn answer(&self, version: VersionId, _prompt: String) -> Result<usize> {
        self.0.apply(version).await?;
        Ok(self.0.weights().await?["embedding"].numel())
    }
}

#[stayput::test]
async fn the_ranks_of_a_generator_answer_from_one_version() -> Result<()> {
    let _publisher = publish().await?;
    let ranks = [Rank::spawn(0, 2).await?, Rank::spawn(1, 2).await?];
    example!(7);
    assert_eq!(answers, [512, 512]);
    Ok(())
}

type Weights = Vec<Tensor>;

#[stayput::test]
async fn a_reader_gets_what_was_published() -> Result<()> {
    let weights = vec![Tensor::full(&[4], 1f32)?];
    let use_weights = |_: u64, read: Weights| assert_eq!(read, weights);
    example!(8);
    Ok(())
}
