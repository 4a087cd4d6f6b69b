#[derive(Default)]
struct Counter;

#[stayput::actor(lane(side))]
impl Counter {
    //~ a `&mut self` method runs alone, on the default lane; take `&self` here
    #[stayput(lane = side)]
    fn add(&mut self) {}
}

fn main() {}
