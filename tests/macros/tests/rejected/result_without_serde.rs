#[derive(Default)]
struct Counter;

struct Count;

#[stayput::actor]
impl Counter {
    fn count(&self) -> Count {
        Count
    }
}

fn main() {}
