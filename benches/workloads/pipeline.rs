//! A message between two stages of a pipeline. Rank 0 times its own loop, as the peer's does.

use anyhow::{Result, ensure};
use stayput::pipeline::{Backend, Message, Pipeline};
use stayput::prelude::*;

use crate::measure::{Samples, seconds_per_round};

/// The tag that tells rank 1 to stop.
const STOP: u64 = 0;

#[derive(Default)]
struct Stage;

#[stayput::actor]
impl Stage {
    async fn ping(&self, pipeline: Pipeline, len_bytes: usize) -> Result<Samples> {
        let mut tensor = Tensor::full(&[len_bytes / 4], 0f32)?;
        let last = tensor.numel() - 1;
        let round = async |number: u32| {
            let (elements, mark) = (tensor.make_mut()?, number as f32);
            (elements[0], elements[last]) = (mark, mark);
            let message = Message::new("forward", number.into()).tensors([tensor.clone()]);
            pipeline.send(1, message).await?;
            let back = pipeline.recv("backward").tag(number.into()).await?;
            let elements = back.tensors[0].as_slice::<f32>()?;
            ensure!([elements[0], elements[last]] == [mark; 2], "wrong bytes");
            Ok(())
        };
        let seconds = seconds_per_round(round).await?;
        pipeline.send(1, Message::new("forward", STOP)).await?;
        Ok(seconds)
    }

    async fn pong(&self, pipeline: Pipeline) -> Result<()> {
        loop {
            let received = pipeline.recv("forward").await?;
            match received.header.tag() {
                STOP => return Ok(()),
                tag => pipeline.send(0, Message::new("backward", tag).tensors(received.tensors)),
            }
            .await?;
        }
    }
}

/// Half of a round trip.
pub async fn hop(backend: Backend, len_bytes: usize) -> Result<Samples> {
    let stages = [Stage::spawn().await?, Stage::spawn().await?];
    let pipeline = Pipeline::of(&stages).backend(backend).await?;
    let (timed, other) = (stages[0].ping(&pipeline, len_bytes), stages[1].pong(&pipeline));
    Ok(tokio::try_join!(timed.into_future(), other.into_future())?.0 / 2.0)
}
