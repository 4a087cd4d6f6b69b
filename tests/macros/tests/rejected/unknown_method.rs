#[derive(Default)]
struct Counter;

#[stayput::actor]
impl Counter {
    fn add(&self) {}
}

fn call(counter: CounterHandle) {
    //~ no method named `subtract` found for struct `CounterHandle`
    counter.subtract();
}

fn main() {}
