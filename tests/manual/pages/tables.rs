mod program {
    example!(1);
}

mod page_pools {
    use std::time::Duration;

    use stayput::prelude::*;

    #[stayput::test]
    async fn published_pages_are_fetched() -> anyhow::Result<()> {
        let keys_and_values = Tensor::full(&[16, 2, 4096], stayput::f16::ONE)?;
        let timeout = Duration::from_secs(30);
        example!(2);
        assert_eq!((pages.len(), pages[0].tensor()), (3, &keys_and_values));
        Ok(())
    }
}
