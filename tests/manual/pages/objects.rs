mod program {
    example!(1);
}

mod partial_reads {
    use std::collections::BTreeMap;

    use stayput::prelude::*;

    #[derive(Serialize, Deserialize)]
    struct Weights {
        layers: BTreeMap<String, Tensor>,
    }

    #[stayput::test]
    async fn tensors_are_read_by_name() -> stayput::Result<()> {
        let mut layers = BTreeMap::from([("wte.weight".into(), Tensor::full(&[4, 768], 1f32)?)]);
        for name in ["h.0.attn.bias", "h.1.attn.bias"] {
            layers.insert(name.to_owned(), Tensor::full(&[8], 2f32)?);
        }
        let weights = stayput::put(Weights { layers })?;
        example!(2);
        assert_eq!((biases.len(), columns.shape()), (2, &[4, 256][..]));
        Ok(())
    }
}

mod memory {
    use stayput::prelude::*;

    type Weights = Vec<Tensor>;

    example!(4);

    impl Default for Trainer {
        fn default() -> Self {
            Self { weights: stayput::Offloadable::new(vec![Tensor::full(&[4], 1f32).unwrap()]) }
        }
    }

    /// It needs a GPU.
    async fn budgets() -> stayput::Result<()> {
        example!(3);
        Ok(())
    }

    #[stayput::test]
    async fn a_trainer_sleeps_and_wakes() -> stayput::Result<()> {
        let trainer = Trainer::spawn().await?;
        trainer.sleep().await?;
        trainer.wake().await
    }
}
