#[derive(Default)]
struct Counter;

#[stayput::actor]
impl Counter {
    //~ declare this lane: #[stayput::actor(lane(side, limit = N))]
    #[stayput(lane = side)]
    fn count(&self) {}
}

fn main() {}
