#[derive(Default)]
struct Counter;

#[stayput::actor]
impl Counter {
    #[stayput(retries = 1)]
    fn count(&self, _out: stayput::Yield<u32>) {}
}

fn main() {}
