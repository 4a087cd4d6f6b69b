#[derive(Default)]
struct Counter;

#[stayput::actor]
impl Counter {
    fn add(&self, _amount: u32) {}
}

fn call(counter: CounterHandle) {
    //~ this parameter takes a `u32`, not a `&str`
    //~ expected a `u32`, a `&u32` or an `ObjectRef<u32>`
    counter.add("one");
}

fn main() {}
