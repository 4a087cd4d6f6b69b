mod program {
    example!(1);

    #[test]
    fn a_model_is_saved_in_shards_and_read_in_parts() -> anyhow::Result<()> {
        main()
    }
}

#[cfg(feature = "candle")]
mod candle {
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
