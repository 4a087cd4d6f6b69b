#[derive(Default)]
struct Counter;

#[stayput::actor]
impl Counter {
    //~ `spawn` is the function that starts the actor; give this one another name
    fn spawn(&self) {}
}

fn main() {}
