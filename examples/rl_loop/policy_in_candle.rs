//! The policy and its training, in candle: on the actor's GPU, if it has one.

#[path = "../gpt2/device.rs"]
mod device;

use anyhow::Result;
use stayput::candle::candle_core::{DType, Tensor};
use stayput::candle::{from_candle, into_candle, to_candle};

use crate::Experience;
use crate::cartpole::State;

pub struct Policy {
    weights: Tensor,
    /// The running mean of each gradient's square, which scales its steps.
    squares: Tensor,
}

impl Policy {
    pub fn new() -> Result<Self> {
        let weights = Tensor::zeros((4, 1), DType::F32, &device::compute_device()?)?;
        Ok(Self { squares: weights.clone(), weights })
    }

    pub fn is_on_gpu(&self) -> bool {
        self.weights.device().is_cuda()
    }

    pub fn weights(&self) -> Result<stayput::Tensor> {
        Ok(from_candle(&self.weights)?)
    }

    pub fn set_weights(&mut self, weights: stayput::Tensor) -> Result<()> {
        self.weights = into_candle(weights, self.weights.device())?;
        Ok(())
    }

    /// For each state, the logarithm of the odds of pushing right.
    pub fn scores(&self, states: &[State]) -> Result<Vec<f32>> {
        let states =
            Tensor::from_slice(states.as_flattened(), (states.len(), 4), self.weights.device())?;
        Ok(states.matmul(&self.weights)?.flatten_all()?.to_vec1()?)
    }

    pub fn improve(&mut self, batches: Vec<Experience>) -> Result<()> {
        let join = |field: fn(&Experience) -> &stayput::Tensor| {
            let parts = batches.iter().map(|it| to_candle(field(it), self.weights.device()));
            anyhow::Ok(Tensor::cat(&parts.collect::<Result<Vec<_>, _>>()?, 0)?)
        };
        let (states, returns) = (join(|it| &it.states)?, join(|it| &it.returns)?);
        let chances = (states.matmul(&self.weights)?.neg()?.exp()? + 1.0)?.recip()?;
        let gains = returns.broadcast_sub(&returns.mean_all()?)?;
        let pushes = (gains * (join(|it| &it.pushed_right)? - chances)?)?;
        let gradient = states.t()?.matmul(&pushes)?;
        self.squares = ((&self.squares * 0.9)? + (gradient.sqr()? * 0.1)?)?;
        self.weights = (&self.weights + ((gradient * 0.2)? / (self.squares.sqrt()? + 1e-8)?)?)?;
        Ok(())
    }
}
