#[derive(Default)]
struct Counter;

#[stayput::actor]
impl Counter {
    //~ expected `Counter`, found `Option<Counter>`
    fn new() -> Option<Self> {
        None
    }
}

fn main() {}
