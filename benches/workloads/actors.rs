//! The actors of the workloads.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use stayput::Result;
use stayput::prelude::*;

use crate::gpt2;

pub const PAGE_BYTES: usize = 4096;

#[derive(Default)]
pub struct Worker {
    weights: Vec<Tensor>,
}

#[stayput::actor]
impl Worker {
    pub fn nothing(&self) {}

    #[stayput(retries = 1)]
    pub fn pid(&self) -> u32 {
        std::process::id()
    }

    /// Keeps a core busy until this thread has had it for so long.
    pub fn compute(&self, cpu: Duration) {
        let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let end = used() + cpu;
        while used() < end {}
    }

    pub async fn wait_for_ever(&self) {
        std::future::pending().await
    }

    pub fn accept(&self, _argument: ()) {}

    pub fn produce_many(&self, count: usize, value: f32) -> Result<Vec<Tensor>> {
        (0..count).map(|_| self.produce(64, value)).collect()
    }

    pub fn consume_many(&self, tensors: Vec<Tensor>) -> Result<f64> {
        tensors.into_iter().map(|tensor| self.consume(tensor)).sum()
    }

    pub async fn consume_refs(&self, refs: Vec<ObjectRef<Tensor>>) -> Result<f64> {
        let mut sum = 0.0;
        for object in &refs {
            sum += self.consume(object.await?)?;
        }
        Ok(sum)
    }

    pub fn produce(&self, len_bytes: usize, value: f32) -> Result<Tensor> {
        Ok(Tensor::full(&[len_bytes / 4], value)?)
    }

    /// The seconds that `produce` takes, and what `consume` makes of its tensor.
    pub fn time_produce(&self, len_bytes: usize, value: f32) -> Result<(f64, f64)> {
        let start = Instant::now();
        let tensor = self.produce(len_bytes, value)?;
        Ok((start.elapsed().as_secs_f64(), self.consume(tensor)?))
    }

    /// The sum of one element in every page.
    pub fn consume(&self, tensor: Tensor) -> Result<f64> {
        Ok(tensor.as_slice::<f32>()?.iter().step_by(PAGE_BYTES / 4).map(|&x| f64::from(x)).sum())
    }

    pub fn make_weights(&mut self, value: f32) -> Result<usize> {
        for (_, shape) in gpt2::shapes() {
            self.weights.push(Tensor::full(&shape, value)?);
        }
        Ok(self.weights.len())
    }

    pub async fn step(&mut self) -> Result<Vec<Tensor>> {
        for tensor in &mut self.weights {
            tensor.unique(Duration::from_secs(10)).await?;
            tensor.make_mut::<f32>()?[0] += 1.0;
        }
        Ok(self.weights.clone())
    }

    /// Copies the weights, and sums the first and the last element of each copy.
    pub fn load(&mut self, weights: Vec<Tensor>) -> Result<f64> {
        let mut sum = 0.0;
        for (own, theirs) in self.weights.iter_mut().zip(&weights) {
            own.copy_from(theirs)?;
            let own = own.as_slice::<f32>()?;
            sum += f64::from(own[0]) + f64::from(own[own.len() - 1]);
        }
        Ok(sum)
    }
}
