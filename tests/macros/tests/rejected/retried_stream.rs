#[derive(Default)]
struct Counter;

#[stayput::actor]
impl Counter {
    #[stayput(retries = 1)]
    //~ a method that yields cannot be retried: its items would repeat
    fn count(&self, _out: stayput::Yield<u32>) {}
}

fn main() {}
