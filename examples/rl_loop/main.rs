//! Reinforcement learning: rollout actors play a control task with the learner's weights, and the
//! learner improves them from that experience. Both travel by ref. One rollout actor is killed on
//! the way, and is restarted.
//!
//! ```text
//! $ cargo run --release --example rl_loop
//! round 1: the pole stays up for 22 steps
//! ...
//! round 5: killed a rollout actor
//! ...
//! round 17: the pole stays up for 487 steps
//! learnt in 17 rounds
//! ```

mod cartpole;

use anyhow::{Result, bail};
use cartpole::{Random, STEPS_LIMIT, chance};
use clap::Parser;
use futures::future::try_join_all;
use stayput::prelude::*;

const EPISODES: usize = 8;
const DISCOUNT: f32 = 0.99;
const KILL_ROUND: u64 = 5;
const ROUNDS_LIMIT: u64 = 300;
const GOAL_STEPS: f32 = 0.95 * STEPS_LIMIT as f32;

/// Learns to balance a pole on a cart, by policy gradients.
#[derive(Parser)]
struct Options {
    /// How many rollout actors play
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u8).range(2..))]
    rollouts: u8,
    /// Where weights and experience live: cpu, or cuda to put every actor on a share of one GPU
    #[arg(long, default_value = "cpu")]
    device: String,
}

/// A row for each step of some episodes.
#[derive(Serialize, Deserialize)]
struct Experience {
    states: Tensor,
    pushed_right: Tensor,
    /// The discounted number of steps that followed.
    returns: Tensor,
}

fn on_device(shape: &[usize], values: &[f32]) -> Result<Tensor> {
    Ok(Tensor::from_slice(shape, values)?.to_device(Device::current())?)
}

#[derive(Default)]
struct Rollout;

#[stayput::actor]
impl Rollout {
    /// Its result depends on its arguments alone, so one that dies with its actor is made again.
    #[stayput(rebuild)]
    fn play(&self, weights: Tensor, seed: u64) -> Result<Experience> {
        let (weights, mut random) = (weights.to_vec()?, Random(seed));
        let (mut states, mut actions, mut returns) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..EPISODES {
            let (mut now, mut steps) = (Some(cartpole::start(&mut random)), 0);
            while let Some(state) = now.filter(|_| steps < STEPS_LIMIT) {
                let push_right = random.next() < chance(&weights, &state);
                states.extend(state);
                actions.push(f32::from(push_right));
                (now, steps) = (cartpole::step(state, push_right), steps + 1);
            }
            // An episode that is cut short would have gone on.
            let ahead = |step| if now.is_some() { i32::MAX } else { (steps - step) as i32 };
            returns.extend(
                (0..steps).map(|step| (1.0 - DISCOUNT.powi(ahead(step))) / (1.0 - DISCOUNT)),
            );
        }
        Ok(Experience {
            states: on_device(&[actions.len(), 4], &states)?,
            pushed_right: on_device(&[actions.len()], &actions)?,
            returns: on_device(&[actions.len()], &returns)?,
        })
    }
}

#[derive(Default)]
struct Learner {
    weights: [f32; 4],
    /// The running mean of each gradient's square, which scales its steps.
    squares: [f32; 4],
}

#[stayput::actor]
impl Learner {
    fn weights(&self) -> Result<Tensor> {
        on_device(&[4], &self.weights)
    }

    /// Takes one step, and gives the episodes' mean length.
    async fn learn(&mut self, batches: Vec<ObjectRef<Experience>>) -> Result<f32> {
        let (mut states, mut actions, mut returns, mut episodes) = (vec![], vec![], vec![], 0);
        for batch in batches {
            let batch = batch.await?;
            states.extend(batch.states.to_vec::<f32>()?);
            actions.extend(batch.pushed_right.to_vec::<f32>()?);
            returns.extend(batch.returns.to_vec::<f32>()?);
            episodes += EPISODES;
        }
        let baseline = returns.iter().sum::<f32>() / returns.len() as f32;
        let mut gradient = [0.0; 4];
        for ((state, action), gain) in states.chunks(4).zip(&actions).zip(&returns) {
            let push = (gain - baseline) * (action - chance(&self.weights, state));
            gradient.iter_mut().zip(state).for_each(|(sum, input)| *sum += push * input);
        }
        for ((weight, square), slope) in
            self.weights.iter_mut().zip(&mut self.squares).zip(gradient)
        {
            *square = 0.9 * *square + 0.1 * slope * slope;
            *weight += 0.2 * slope / (square.sqrt() + 1e-8);
        }
        Ok(actions.len() as f32 / episodes as f32)
    }
}

#[stayput::main]
async fn main() -> Result<()> {
    let Options { rollouts, device } = Options::parse();
    let share = 1.0 / (f64::from(rollouts) + 1.0);
    let rollout = || Rollout::spawn().accelerator(&device, share).max_restarts(1).into_future();
    let learner = Learner::spawn().accelerator(&device, share).await?;
    let rollouts = try_join_all((0..rollouts).map(|_| rollout())).await?;

    for round in 1..=ROUNDS_LIMIT {
        let weights = learner.weights();
        let play = |(actor, k): (&RolloutHandle, u64)| actor.play(&weights, round << 32 | k << 16);
        let batches: Vec<_> = rollouts.iter().zip(0..).map(play).collect();
        if round == KILL_ROUND {
            stayput::chaos::Process::of(&rollouts[0]).crash().await?;
            println!("round {round}: killed a rollout actor");
        }
        let steps = learner.learn(batches).await?;
        println!("round {round}: the pole stays up for {steps:.0} steps");
        if steps >= GOAL_STEPS {
            println!("learnt in {round} rounds");
            return Ok(());
        }
    }
    bail!("it has not learnt in {ROUNDS_LIMIT} rounds")
}
