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

mod pipelines {
    use stayput::pipeline::{Message, Pipeline};
    use stayput::prelude::*;

    #[derive(Default)]
    struct Stage;

    #[stayput::actor]
    impl Stage {
        async fn run(&self, pipeline: Pipeline) -> anyhow::Result<Vec<u32>> {
            let micro_batch = 3;
            if pipeline.rank()? == 0 {
                let (positions, hidden) = (vec![4u32, 5], Tensor::full(&[2, 8], 1f32)?);
                example!(4);
                return Ok(positions);
            }
            example!(5);
            Ok(positions)
        }
    }

    #[stayput::test]
    async fn a_message_reaches_the_next_stage() -> anyhow::Result<()> {
        let stages = [Stage::spawn().await?, Stage::spawn().await?];
        example!(3);
        for run in runs {
            assert_eq!(run.await?, [4, 5]);
        }
        Ok(())
    }
}
