use stayput::UnifiedTensor;
use stayput::prelude::*;

#[stayput::test]
async fn rows_are_gathered_by_id() -> anyhow::Result<()> {
    let mut features = Tensor::full(&[2_000_002, 1], 0u8)?;
    features.make_mut::<u8>()?[7] = 1;
    example!(1);
    assert_eq!(rows.to_vec::<u8>()?, [1, 0, 1]);
    Ok(())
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
