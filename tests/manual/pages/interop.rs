use stayput::prelude::*;

#[test]
fn a_model_is_saved_in_shards_and_read_in_parts() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    example!(1);
    assert_eq!((everything.len(), &**step, columns.shape()), (2, "100", &[64, 500][..]));
    assert_eq!(whole, embedding);
    Ok(())
}

mod interop {
    #![cfg(feature = "candle")]

    use stayput::candle::{into_candle, into_tensor, to_candle};
    use stayput::prelude::*;

    #[derive(Default)]
    struct Model;

    example!(2);

    /// It needs a GPU.
    fn on_a_gpu(rows: Tensor) -> anyhow::Result<Tensor> {
        example!(3);
    }

    #[stayput::test]
    async fn a_candle_tensor_passes_between_actors() -> stayput::Result<()> {
        let (first, second) = (Model::spawn().await?, Model::spawn().await?);
        assert_eq!(second.decode(first.prefill(vec![5u32, 6, 7])).await?, 3);
        Ok(())
    }
}
