struct Trainer;

#[stayput::actor]
impl Trainer {
    fn new(model: String) -> Self {
        Self
    }
}

/// It needs a GPU.
async fn spawning(model: &str) -> stayput::Result<()> {
    example!(1);
    Ok(())
}

#[derive(Default)]
struct Server {
    greeting: String,
}

example!(2);

#[stayput::test]
async fn a_lane_sees_what_the_default_lane_wrote() -> stayput::Result<()> {
    let server = Server::spawn().await?;
    server.set_greeting("Hello").await?;
    assert_eq!(server.answer("world").await?, "Hello, world");
    Ok(())
}
