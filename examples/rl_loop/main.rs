//! Reinforcement learning: rollout actors play a control task with the learner's weights, and the
//! learner improves them from that experience. Both travel by ref. One rollout actor is killed on
//! the way, and is restarted.
//!
//! ```text
//! $ cargo run --release --example rl_loop
//! round 1: the pole stays up for 24 steps
//! ...
//! round 5: killed a rollout actor
//! ...
//! round 22: the pole stays up for 491 steps
//! learnt in 22 rounds
//! ```

mod cartpole;
#[cfg_attr(feature = "cuda", path = "policy_in_candle.rs")]
mod policy;

use anyhow::{Result, bail};
use cartpole::{Random, STEPS_LIMIT, State};
use clap::Parser;
use futures::future::try_join_all;
use policy::Policy;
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
    /// cpu, or cuda to put every actor on a share of one GPU, where it computes too if this was
    /// built with the feature `cuda`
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

/// One game: its states so far with what was done in each, and its state now unless it has ended.
struct Episode(Vec<(State, bool)>, Option<State>);

struct Rollout(Policy);

#[stayput::actor]
impl Rollout {
    fn new() -> Result<Self> {
        Policy::new().map(Self)
    }

    /// Its result depends on its arguments alone, so one that dies with its actor is made again.
    #[stayput(rebuild)]
    fn play(&mut self, weights: Tensor, seed: u64) -> Result<Experience> {
        self.0.set_weights(weights)?;
        let mut random = Random(seed);
        let mut episodes =
            [(); EPISODES].map(|()| Episode(vec![], Some(cartpole::start(&mut random))));
        // They take each step together, so that the policy sees their states at once.
        for _ in 0..STEPS_LIMIT {
            let states = Vec::from_iter(episodes.iter().filter_map(|episode| episode.1));
            if states.is_empty() {
                break;
            }
            let going = episodes.iter_mut().filter(|episode| episode.1.is_some());
            for ((Episode(past, now), &state), score) in
                going.zip(&states).zip(self.0.scores(&states)?)
            {
                let push_right = random.next() < 1.0 / (1.0 + (-score).exp());
                past.push((state, push_right));
                *now = cartpole::step(state, push_right);
            }
        }
        let (mut states, mut actions, mut returns) = (Vec::new(), Vec::new(), Vec::new());
        for Episode(past, now) in episodes {
            for (step, &(state, push_right)) in past.iter().enumerate() {
                // An episode that is cut short would have gone on.
                let ahead = if now.is_some() { i32::MAX } else { (past.len() - step) as i32 };
                states.extend(state);
                actions.push(f32::from(push_right));
                returns.push((1.0 - DISCOUNT.powi(ahead)) / (1.0 - DISCOUNT));
            }
        }
        Ok(Experience {
            states: on_device(&[actions.len(), 4], &states)?,
            pushed_right: on_device(&[actions.len(), 1], &actions)?,
            returns: on_device(&[actions.len(), 1], &returns)?,
        })
    }
}

struct Learner(Policy);

#[stayput::actor]
impl Learner {
    fn new() -> Result<Self> {
        Policy::new().map(Self)
    }

    fn is_on_gpu(&self) -> bool {
        self.0.is_on_gpu()
    }

    fn weights(&self) -> Result<Tensor> {
        self.0.weights()
    }

    /// Takes one step, and gives the episodes' mean length.
    async fn learn(&mut self, batches: Vec<ObjectRef<Experience>>) -> Result<f32> {
        let batches = try_join_all(batches.into_iter().map(IntoFuture::into_future)).await?;
        let steps: usize = batches.iter().map(|batch| batch.returns.numel()).sum();
        let episodes = batches.len() * EPISODES;
        self.0.improve(batches)?;
        Ok(steps as f32 / episodes as f32)
    }
}

#[stayput::main]
async fn main() -> Result<()> {
    let Options { rollouts, device } = Options::parse();
    let share = 1.0 / (f64::from(rollouts) + 1.0);
    let rollout = || Rollout::spawn().accelerator(&device, share).max_restarts(1).into_future();
    let learner = Learner::spawn().accelerator(&device, share).await?;
    let rollouts = try_join_all((0..rollouts).map(|_| rollout())).await?;
    eprintln!("arithmetic: {}", if learner.is_on_gpu().await? { "cuda" } else { "cpu" });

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
