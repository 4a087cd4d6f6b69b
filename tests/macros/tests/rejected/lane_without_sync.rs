#[derive(Default)]
struct Counter(std::cell::Cell<u32>);

#[stayput::actor(lane(side))]
impl Counter {
    #[stayput(lane = side)]
    fn count(&self) {}
}

fn main() {}
