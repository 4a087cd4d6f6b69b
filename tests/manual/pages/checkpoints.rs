use stayput::prelude::*;

#[test]
fn a_model_is_saved_in_shards_and_read_in_parts() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    example!(1);
    assert_eq!((everything.len(), &**step, columns.shape()), (2, "100", &[64, 500][..]));
    assert_eq!(whole, embedding);
    Ok(())
}
