//! The workloads of two ranks. Rank 0 times its own loop, as the peers' do.

use anyhow::{Result, ensure};
use stayput::collective::{Group, ReduceOp};
use stayput::prelude::*;

use crate::measure::{Samples, seconds_per_round};

/// In the first element, it tells rank 1 to stop.
const STOP: f32 = -1.0;

struct Rank {
    tensor: Tensor,
}

fn ends(tensor: &Tensor) -> Result<[f32; 2]> {
    let elements = tensor.as_slice::<f32>()?;
    Ok([elements[0], elements[elements.len() - 1]])
}

/// Writes both ends, so that a round which moves only a part, or old bytes, is noticed.
fn mark(tensor: &mut Tensor, value: f32) -> Result<()> {
    let elements = tensor.make_mut::<f32>()?;
    let last = elements.len() - 1;
    (elements[0], elements[last]) = (value, value);
    Ok(())
}

#[stayput::actor]
impl Rank {
    fn new(len_bytes: usize) -> Result<Self> {
        Ok(Self { tensor: Tensor::full(&[len_bytes / 4], 1f32)? })
    }

    async fn ping(&self, group: Group) -> Result<Samples> {
        let mut buffer = Some(self.tensor.copy()?);
        let round = async |_| {
            let mut target = buffer.take().expect("it was put back");
            mark(&mut target, 0.0)?;
            group.send(&self.tensor, 1).await?;
            ensure!(ends(buffer.insert(group.recv(target, 1).await?))? == [1.0; 2], "wrong bytes");
            Ok(())
        };
        let seconds = seconds_per_round(round).await?;
        group.send(&Tensor::full(self.tensor.shape(), STOP)?, 1).await?;
        Ok(seconds)
    }

    async fn pong(&self, group: Group) -> Result<()> {
        let mut tensor = self.tensor.copy()?;
        loop {
            tensor = group.recv(tensor, 0).await?;
            if ends(&tensor)?[0] == STOP {
                return Ok(());
            }
            group.send(&tensor, 0).await?;
        }
    }

    async fn lead_sums(&mut self, group: Group) -> Result<Samples> {
        let round = async |number| {
            mark(&mut self.tensor, number as f32)?;
            let sum = group.all_reduce(&self.tensor, ReduceOp::Sum).await?;
            ensure!(ends(&sum)? == [number as f32 + 1.0; 2], "wrong sum");
            Ok(())
        };
        let seconds = seconds_per_round(round).await?;
        group.all_reduce(&Tensor::full(self.tensor.shape(), STOP - 1.0)?, ReduceOp::Sum).await?;
        Ok(seconds)
    }

    async fn follow_sums(&self, group: Group) -> Result<()> {
        while ends(&group.all_reduce(&self.tensor, ReduceOp::Sum).await?)?[0] != STOP {}
        Ok(())
    }
}

async fn pair(len_bytes: usize) -> Result<([RankHandle; 2], Group)> {
    let ranks = [Rank::spawn(len_bytes).await?, Rank::spawn(len_bytes).await?];
    let group = Group::of(&ranks).await?;
    Ok((ranks, group))
}

pub async fn sendrecv(len_bytes: usize) -> Result<Samples> {
    let ([first, second], group) = pair(len_bytes).await?;
    let (timed, other) = (first.ping(&group), second.pong(&group));
    Ok(tokio::try_join!(timed.into_future(), other.into_future())?.0)
}

pub async fn allreduce(len_bytes: usize) -> Result<Samples> {
    let ([first, second], group) = pair(len_bytes).await?;
    let (timed, other) = (first.lead_sums(&group), second.follow_sums(&group));
    Ok(tokio::try_join!(timed.into_future(), other.into_future())?.0)
}
