//! Training on a pipeline: every micro-batch goes forward, then the gradients come back, newest
//! first. One process then trains the same network on whole batches, and the losses must match.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use stayput::candle::candle_core::{Device, Tensor, Var};
use stayput::candle::to_candle;
use stayput::pipeline::{Message, Pipeline};

use crate::Command;
use crate::gpt2::{compute_device, report, to_device};

const LAYERS: usize = 12;
const WIDTH: usize = 16;
const MICRO_BATCHES: usize = 4;
const MICRO_BATCH_ROWS: usize = 8;
const STEPS: usize = 20;
const RATE: f64 = 0.1;

/// Made-up numbers between -1 and 1, the same in every process.
fn numbers(seed: usize, rows: usize, device: &Device) -> Result<Tensor> {
    let number = |i: usize| (((seed * 7919 + i) as f64).powi(2) * 0.37).sin() as f32;
    Ok(Tensor::from_iter((0..rows * WIDTH).map(number), device)?.reshape((rows, WIDTH))?)
}

/// The inputs and the targets of some micro-batches.
fn data(micro_batches: Range<usize>, device: &Device) -> Result<(Tensor, Tensor)> {
    let all = numbers(LAYERS, MICRO_BATCHES * MICRO_BATCH_ROWS, device)?;
    let (first, rows) =
        (micro_batches.start * MICRO_BATCH_ROWS, micro_batches.len() * MICRO_BATCH_ROWS);
    let inputs = all.narrow(0, first, rows)?;
    let targets = inputs.matmul(&numbers(LAYERS + 1, WIDTH, device)?)?.tanh()?;
    Ok((inputs, targets))
}

struct Layers {
    weights: Vec<Var>,
    device: Device,
}

impl Layers {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        self.weights
            .iter()
            .try_fold(input.clone(), |x, weight| Ok((x.matmul(weight)?.tanh()? + x)?))
    }

    fn descend(&self, gradients: &[Tensor]) -> Result<()> {
        for (weight, gradient) in self.weights.iter().zip(gradients) {
            weight.set(&weight.sub(&(gradient * RATE)?)?)?;
        }
        Ok(())
    }

    /// Adds the gradient of `objective` to each weight's, and gives the input's.
    fn backward(&self, objective: &Tensor, input: &Var, sums: &mut [Tensor]) -> Result<Tensor> {
        let mut gradients = objective.backward()?;
        let mut take = |variable: &Var| gradients.remove(variable).context("it has no gradient");
        for (weight, sum) in self.weights.iter().zip(sums) {
            *sum = sum.add(&take(weight)?)?;
        }
        take(input)
    }

    fn zeros(&self) -> Result<Vec<Tensor>> {
        self.weights.iter().map(|weight| Ok(weight.zeros_like()?)).collect()
    }
}

#[stayput::actor]
impl Layers {
    fn new(layers: Range<usize>) -> Result<Self> {
        let device = compute_device()?;
        let weight = |layer| Ok(Var::from_tensor(&(numbers(layer, WIDTH, &device)? * 0.05)?)?);
        Ok(Self { weights: layers.map(weight).collect::<Result<_>>()?, device })
    }

    fn is_on_gpu(&self) -> bool {
        self.device.is_cuda()
    }

    /// One step. The last stage returns the loss.
    async fn step(&self, pipeline: Pipeline) -> Result<f32> {
        let rank = pipeline.rank()?;
        let (is_first, is_last) = (rank == 0, rank + 1 == pipeline.size());
        let mut passes = Vec::new();
        for k in 0..MICRO_BATCHES {
            let input = Var::from_tensor(&match is_first {
                true => data(k..k + 1, &self.device)?.0,
                false => to_candle(
                    &pipeline.recv("forward").tag(k as u64).await?.tensors[0],
                    &self.device,
                )?,
            })?;
            let output = self.forward(&input)?;
            if !is_last {
                let message = Message::new("forward", k as u64).tensors([to_device(&output)?]);
                pipeline.send(rank + 1, message).await?;
            }
            passes.push((input, output));
        }

        // A gradient has the shape of an output, so it needs no header, and one buffer serves all.
        let (mut buffer, mut sums, mut loss) = ([to_device(&passes[0].1)?], self.zeros()?, 0.0);
        for (k, (input, output)) in passes.iter().enumerate().rev() {
            let objective = if is_last {
                let share = ((output - data(k..k + 1, &self.device)?.1)?.sqr()?.mean_all()?
                    / MICRO_BATCHES as f64)?;
                loss += share.to_scalar::<f32>()?;
                share
            } else {
                pipeline.recv("backward").tag(k as u64).into_buffers(&mut buffer).await?;
                (output * to_candle(&buffer[0], &self.device)?)?.sum_all()?
            };
            let gradient = self.backward(&objective, input, &mut sums)?;
            if !is_first {
                let message = Message::new("backward", k as u64).tensors([to_device(&gradient)?]);
                pipeline.send(rank - 1, message.skip_header()).await?;
            }
        }
        self.descend(&sums)?;
        Ok(loss)
    }
}

fn step_alone(layers: &Layers) -> Result<f32> {
    let (inputs, targets) = data(0..MICRO_BATCHES, &layers.device)?;
    let (input, mut gradients) = (Var::from_tensor(&inputs)?, layers.zeros()?);
    let loss = (layers.forward(&input)? - targets)?.sqr()?.mean_all()?;
    layers.backward(&loss, &input, &mut gradients)?;
    layers.descend(&gradients)?;
    Ok(loss.to_scalar()?)
}

pub async fn run(command: &Command) -> Result<()> {
    let spawn = |layers| command.options.place(Layers::spawn(layers), command.stages.into());
    let stages =
        try_join_all(command.shares(LAYERS)?.into_iter().map(|l| spawn(l).into_future())).await?;
    let pipeline = Pipeline::of(&stages).backend(command.backend()).await?;
    let alone = Layers::new(0..LAYERS)?;
    for step in 1..=STEPS {
        let losses = try_join_all(stages.iter().map(|s| s.step(&pipeline).into_future())).await?;
        let (loss, expected) = (losses[losses.len() - 1], step_alone(&alone)?);
        println!("step {step}: loss {loss:.6}, and in one process {expected:.6}");
        ensure!((loss - expected).abs() <= 1e-4 * expected, "the losses differ");
    }
    report(&stages[0], stages[0].is_on_gpu()).await
}
