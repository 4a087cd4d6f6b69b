//! The small examples print what their documentation says.

use crate::example::succeeds;

/// Runs the command in an example's opening comment, and compares the lines that follow it.
async fn prints_what_it_says(program: &str, source: &str) {
    let comment = source.lines().map_while(|line| line.strip_prefix("//!")).map(str::trim);
    let mut shown =
        comment.skip_while(|line| !line.starts_with("$ ")).take_while(|line| *line != "```");
    let arguments = shown.next().unwrap().split_once(" -- ").map_or("", |(_, arguments)| arguments);
    let (said, _) = succeeds(program, &Vec::from_iter(arguments.split_whitespace())).await;
    assert_eq!(said.lines().collect::<Vec<_>>(), shown.collect::<Vec<_>>());
}

#[tokio::test]
async fn a_ring_exchanges_its_tensors() {
    let source = include_str!("../../../../examples/ring_exchange/main.rs");
    prints_what_it_says(env!("CARGO_BIN_EXE_ring-exchange-example"), source).await;
}

#[tokio::test]
async fn data_parallel_training_matches_one_process() {
    let source = include_str!("../../../../examples/data_parallel/main.rs");
    prints_what_it_says(env!("CARGO_BIN_EXE_data-parallel-example"), source).await;
}
