#[derive(Default)]
struct Counter;

#[stayput::actor]
impl Counter {
    #[stayput(lane = side)]
    fn count(&self) {}
}

fn main() {}
