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
            example!(1);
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
        example!(3);
        assert_eq!(weights["wte"], Tensor::full(&[768, 384], stayput::bf16::ONE)?);
        assert_eq!(weights["qkv"], Tensor::full(&[q_rows + 64, 768], 1f32)?);
        Ok(())
    }
}

#[stayput::test]
async fn rows_become_a_generators_shards() -> stayput::Result<()> {
    let trainers = [Trainer::spawn(0).await?, Trainer::spawn(384).await?];
    let generator = Generator::spawn().await?;
    example!(2);
    Ok(())
}
