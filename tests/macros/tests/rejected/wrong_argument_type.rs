#[derive(Default)]
struct Counter;

#[stayput::actor]
impl Counter {
    fn add(&self, _amount: u32) {}
}

fn call(counter: CounterHandle) {
    counter.add("one");
}

fn main() {}
