use stayput::prelude::*;

type Weights = Vec<Tensor>;

example!(2);

impl Default for Trainer {
    fn default() -> Self {
        Self { weights: stayput::Offloadable::new(vec![Tensor::full(&[4], 1f32).unwrap()]) }
    }
}

/// It needs a GPU.
async fn budgets() -> stayput::Result<()> {
    example!(1);
    Ok(())
}

#[stayput::test]
async fn a_trainer_sleeps_and_wakes() -> stayput::Result<()> {
    let trainer = Trainer::spawn().await?;
    trainer.sleep().await?;
    trainer.wake().await
}
