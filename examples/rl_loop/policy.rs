//! The policy and its training, in plain Rust on the CPU.

use anyhow::Result;
use stayput::prelude::*;

use crate::cartpole::State;
use crate::{Experience, on_device};

pub struct Policy {
    weights: Vec<f32>,
    /// The running mean of each gradient's square, which scales its steps.
    squares: [f32; 4],
}

impl Policy {
    pub fn new() -> Result<Self> {
        Ok(Self { weights: vec![0.0; 4], squares: [0.0; 4] })
    }

    pub fn is_on_gpu(&self) -> bool {
        false
    }

    pub fn weights(&self) -> Result<Tensor> {
        on_device(&[4, 1], &self.weights)
    }

    pub fn set_weights(&mut self, weights: Tensor) -> Result<()> {
        self.weights = weights.to_vec()?;
        Ok(())
    }

    /// For each state, the logarithm of the odds of pushing right.
    pub fn scores(&self, states: &[State]) -> Result<Vec<f32>> {
        Ok(states.iter().map(|it| self.weights.iter().zip(it).map(|(w, x)| w * x).sum()).collect())
    }

    pub fn improve(&mut self, batches: Vec<Experience>) -> Result<()> {
        let (mut states, mut actions, mut returns) = (vec![], vec![], vec![]);
        for batch in batches {
            states.extend(batch.states.to_vec::<f32>()?);
            actions.extend(batch.pushed_right.to_vec::<f32>()?);
            returns.extend(batch.returns.to_vec::<f32>()?);
        }
        let (states, mut gradient) = (states.as_chunks().0, [0.0; 4]);
        let baseline = returns.iter().sum::<f32>() / returns.len() as f32;
        for (step, score) in self.scores(states)?.into_iter().enumerate() {
            let push = (returns[step] - baseline) * (actions[step] - 1.0 / (1.0 + (-score).exp()));
            gradient.iter_mut().zip(states[step]).for_each(|(sum, input)| *sum += push * input);
        }
        for ((weight, square), slope) in
            self.weights.iter_mut().zip(&mut self.squares).zip(gradient)
        {
            *square = 0.9 * *square + 0.1 * slope * slope;
            *weight += 0.2 * slope / (square.sqrt() + 1e-8);
        }
        Ok(())
    }
}
