#[stayput::test]
async fn a_driver_adds_a_node() -> stayput::Result<()> {
    example!(1);
    assert_eq!(stayput::cluster::nodes().await?.len(), 2);
    Ok(())
}
