#[derive(Default)]
struct Counter;

#[stayput::actor]
impl Counter {
    //~ an actor's method cannot be generic; move a helper to another impl block
    fn add<T>(&self, _amount: T) {}
}

fn main() {}
