use std::sync::Arc;

use stayput::BoxError;
use stayput::transport::{Setup, Transport, TransportSpec};

mod program {
    example!(1);
}

/// It never starts. `tests/transports` runs transports that do, and the suite on each.
struct Mine;

impl Mine {
    fn start(_: &Setup) -> Result<Arc<dyn Transport>, BoxError> {
        Err("it is only an example".into())
    }
}

example!(2);

/// Inside a function, the suite's tests are compiled and not run.
fn suite() {
    example!(3);
}
