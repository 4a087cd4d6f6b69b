//! Rows of a unified tensor in host memory, gathered by an actor that did not build it.

use anyhow::{Result, ensure};
use stayput::UnifiedTensor;
use stayput::prelude::*;

use crate::measure::{Samples, seconds_per_round};

const ROWS: usize = 2_400_000;
const WIDTH: usize = 100;
/// Rounds take turns among lists of this many ids in all, so that no cache has their rows.
const IDS: usize = 4_000_000;

/// The peer draws the same.
fn id(position: u64) -> i64 {
    let mixed = position.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ (mixed >> 31)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    ((mixed >> 32) % ROWS as u64) as i64
}

#[derive(Default)]
struct Sampler;

#[stayput::actor]
impl Sampler {
    /// Each element is its row's id.
    fn build(&self) -> Result<UnifiedTensor> {
        let rows = Tensor::from_fn(&[ROWS, WIDTH], |i| (i / WIDTH) as f32)?;
        Ok(UnifiedTensor::from_tensors(&[rows], &[Device::CPU])?)
    }

    async fn time(&self, table: UnifiedTensor, count: usize) -> Result<Samples> {
        let all = Vec::from_iter((0..IDS as u64).map(id));
        let round = async |number: u32| {
            let ids = &all[number as usize * count % IDS..][..count];
            let rows = table.gather(ids).await?;
            let found = rows.as_slice::<f32>()?;
            let ends = [found[0], found[found.len() - 1]];
            ensure!(ends == [ids[0], ids[count - 1]].map(|id| id as f32), "wrong rows");
            Ok(())
        };
        seconds_per_round(round).await
    }
}

pub async fn gather(count: usize) -> Result<Samples> {
    let (builder, sampler) = (Sampler::spawn().await?, Sampler::spawn().await?);
    Ok(sampler.time(builder.build(), count).await?)
}
