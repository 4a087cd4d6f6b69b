#[stayput::test]
async fn a_driver_adds_a_node() -> stayput::Result<()> {
    example!(1);
    assert_eq!(stayput::cluster::nodes().await?.len(), 2);
    Ok(())
}

/// It stands for the crate, which nothing else here needs.
mod tracing_subscriber {
    pub mod fmt {
        pub fn init() {}
    }
}

example!(2);
