#[derive(Default)]
struct Counter;

struct Overflow;

#[stayput::actor]
impl Counter {
    //~ an actor cannot return the error `Overflow`
    fn count(&self) -> Result<u32, Overflow> {
        Err(Overflow)
    }
}

fn main() {}
