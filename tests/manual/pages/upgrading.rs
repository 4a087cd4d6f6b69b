struct Decoder(String);

#[stayput::actor]
impl Decoder {
    fn new(weights: String) -> Self {
        Self(weights)
    }

    fn weights(&self) -> String {
        self.0.clone()
    }
}

#[stayput::test]
async fn the_old_handle_leads_to_the_new_actor() -> stayput::Result<()> {
    let old = Decoder::spawn("weights-1").replace("decoder").await?;
    example!(1);
    assert_eq!(old.weights().await?, "weights-2");
    Ok(())
}
