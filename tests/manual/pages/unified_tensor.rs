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
