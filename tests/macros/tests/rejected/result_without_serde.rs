#[derive(Default)]
struct Counter;

struct Count;

#[stayput::actor]
impl Counter {
    //~ an actor cannot return `Count`
    //~ this must be a serde type that borrows nothing
    //~ add `#[derive(Serialize, Deserialize)]` to it
    fn count(&self) -> Count {
        Count
    }
}

fn main() {}
