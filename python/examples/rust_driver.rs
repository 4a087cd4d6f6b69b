//! A Rust program publishes weights, and a PyTorch generator takes them and calls a Rust actor.
//!
//! ```sh
//! cargo run --package stayput-python --example rust_driver
//! ```
//!
//! The `python3` on the `PATH` must have PyTorch and Stayput's package.

use anyhow::{Result, ensure};
use stayput::prelude::*;
use stayput::reshard::{Piece, Pieces};
use stayput::versions::ShardPublisher;

const WIDTH: usize = 4;

/// The methods of the class in `generator.py`.
#[stayput::interface]
trait Generator {
    fn sync(&mut self) -> u64;
    fn forward(&self, x: Tensor) -> Tensor;
    fn report(&self, x: Tensor, scorer: ScorerHandle) -> f32;
}

struct Scorer;

#[stayput::actor]
impl Scorer {
    fn new() -> Self {
        Self
    }

    fn score(&self, output: Tensor, scale: f32) -> stayput::Result<f32> {
        Ok(output.to_vec::<f32>()?.iter().sum::<f32>() * scale)
    }
}

async fn publish(publisher: &mut ShardPublisher, step: u64) -> Result<()> {
    let shape = [WIDTH, WIDTH];
    let piece = Piece::new(Tensor::full(&shape, step as f32)?, &shape, &[0, 0])?;
    publisher.publish(step, &Pieces::from_iter([("weight".to_owned(), piece)])).await?;
    Ok(())
}

#[stayput::main]
async fn main() -> Result<()> {
    let mut publisher = ShardPublisher::open("layer", 0, 1).await?;
    publish(&mut publisher, 1).await?;
    let generator =
        stayput::python::spawn::<GeneratorHandle>("generator:Generator", ("layer", WIDTH))
            .env("PYTHONPATH", concat!(env!("CARGO_MANIFEST_DIR"), "/examples"))
            .await?;
    let (scorer, x) = (Scorer::spawn().await?, Tensor::full(&[WIDTH], 1f32)?);

    for step in 1..=3 {
        ensure!(generator.sync().await? == step, "the generator has another version");
        let output = generator.forward(&x).await?.to_vec::<f32>()?;
        let score = generator.report(&x, &scorer).await?;
        println!("step {step}: {output:?} scores {score}");
        publish(&mut publisher, step + 1).await?;
    }
    Ok(())
}
