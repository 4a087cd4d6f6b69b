#[derive(Default)]
struct Counter;

type Outcome = Result<u32, String>;

#[stayput::actor]
impl Counter {
    fn count(&self) -> Outcome {
        Ok(1)
    }
}

fn main() {}
