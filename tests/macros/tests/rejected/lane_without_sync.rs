#[derive(Default)]
struct Counter(std::cell::Cell<u32>);

#[stayput::actor(lane(side))]
//~ `Cell<u32>` cannot be shared between threads safely
impl Counter {
    #[stayput(lane = side)]
    fn count(&self) {}
}

fn main() {}
