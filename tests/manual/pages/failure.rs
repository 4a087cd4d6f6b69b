struct Counter {
    count: u64,
}

example!(1);

#[stayput::test]
async fn the_counter_is_restarted() -> stayput::Result<()> {
    example!(2);
    counter.set(7).await?;
    stayput::chaos::Process::of(&counter).crash().await?;
    counter.set(8).await?;
    assert_eq!(stayput::store_stats(&counter).await?.incarnation, 1);
    Ok(())
}
