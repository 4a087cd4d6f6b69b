#[derive(Default)]
struct Counter;

#[stayput::actor]
impl Counter {
    fn add(&self) {}
}

fn call(counter: CounterHandle) {
    counter.subtract();
}

fn main() {}
