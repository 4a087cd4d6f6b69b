#[derive(Default)]
struct Counter;

#[stayput::actor]
impl Counter {
    fn spawn(&self) {}
}

fn main() {}
