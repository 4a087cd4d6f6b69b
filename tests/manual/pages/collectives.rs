use stayput::collective::{Group, ReduceOp};
use stayput::prelude::*;

struct Worker(Tensor);

#[stayput::actor]
impl Worker {
    fn new(gradient: f32) -> stayput::Result<Self> {
        Ok(Self(Tensor::full(&[1], gradient)?))
    }

    async fn step(&self, group: Group) -> stayput::Result<Vec<f32>> {
        let gradient = self.0.clone();
        example!(2);
        Ok(mean.to_vec()?)
    }
}

#[stayput::test]
async fn every_rank_gets_the_mean() -> stayput::Result<()> {
    let workers = [Worker::spawn(1.0).await?, Worker::spawn(3.0).await?];
    example!(1);
    for step in steps {
        assert_eq!(step.await?, [2.0]);
    }
    Ok(())
}
