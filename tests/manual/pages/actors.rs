mod program {
    example!(1);
}

struct Trainer;

#[stayput::actor]
impl Trainer {
    fn new(model: String) -> Self {
        Self
    }
}

/// It needs a GPU.
async fn spawning(model: &str) -> stayput::Result<()> {
    example!(2);
    Ok(())
}
