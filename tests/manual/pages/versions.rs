use stayput::prelude::*;

type Weights = Vec<Tensor>;

#[stayput::test]
async fn a_reader_gets_what_was_published() -> anyhow::Result<()> {
    let weights = vec![Tensor::full(&[4], 1f32)?];
    let use_weights = |_: u64, read: Weights| assert_eq!(read, weights);
    example!(1);
    Ok(())
}
