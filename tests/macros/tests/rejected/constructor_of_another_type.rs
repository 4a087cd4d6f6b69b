#[derive(Default)]
struct Counter;

#[stayput::actor]
impl Counter {
    fn new() -> Option<Self> {
        None
    }
}

fn main() {}
