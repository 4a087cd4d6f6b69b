#[stayput::main]
fn main() {}
