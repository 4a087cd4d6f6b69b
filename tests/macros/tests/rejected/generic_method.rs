#[derive(Default)]
struct Counter;

#[stayput::actor]
impl Counter {
    fn add<T>(&self, _amount: T) {}
}

fn main() {}
