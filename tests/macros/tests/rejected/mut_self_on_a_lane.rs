#[derive(Default)]
struct Counter;

#[stayput::actor(lane(side))]
impl Counter {
    #[stayput(lane = side)]
    fn add(&mut self) {}
}

fn main() {}
