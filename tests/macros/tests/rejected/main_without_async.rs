#[stayput::main]
//~ this function must be async
fn main() {}
