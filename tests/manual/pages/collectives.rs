mod program {
    example!(1);
}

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
            example!(3);
            return Ok(positions);
        }
        example!(4);
        Ok(positions)
    }
}

#[stayput::test]
async fn a_message_reaches_the_next_stage() -> anyhow::Result<()> {
    let stages = [Stage::spawn().await?, Stage::spawn().await?];
    example!(2);
    for run in runs {
        assert_eq!(run.await?, [4, 5]);
    }
    Ok(())
}
