mod program {
    example!(1);
}

use std::time::Duration;

use stayput::prelude::*;

#[derive(Default)]
struct Node;

#[stayput::actor]
impl Node {
    fn echo(&self, tensor: Tensor) -> Tensor {
        tensor
    }
}

#[stayput::test]
async fn the_victim_dies_as_it_receives() -> stayput::Result<()> {
    let (trainer, generator) = (Node::spawn().await?, Node::spawn().await?);
    example!(2);
    let received = generator.echo(Tensor::full(&[1 << 20], 1u8)?).await;
    assert!(matches!(received, Err(stayput::Error::Died { .. })), "{received:?}");
    Ok(())
}
