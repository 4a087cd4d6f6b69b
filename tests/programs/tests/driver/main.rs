//! Behaviours that need a whole program as the driver: its start, its end and its output.

#[path = "../../../support/mod.rs"]
mod support;

mod chaos;
mod ending;
mod example;
mod examples;
#[cfg(feature = "candle")]
mod gpt2;
mod learning;
mod output;
mod program;
mod surroundings;
