#[derive(Default)]
struct Counter;

type Outcome = Result<u32, String>;

#[stayput::actor]
impl Counter {
    //~ write this type as `Result<..>`, so that its error reaches the caller as an error
    fn count(&self) -> Outcome {
        Ok(1)
    }
}

fn main() {}
