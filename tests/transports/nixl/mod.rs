//! The `nixl` transport, on the real library.

#[cfg(feature = "nixl")]
mod agent;
#[cfg(feature = "nixl")]
mod doors;
#[cfg(feature = "nixl")]
mod end;
#[cfg(feature = "nixl")]
mod memory;

use stayput_conformance::{Devices, transport_suite};

use crate::support::has_nixl;

transport_suite!(suite, "nixl", || has_nixl().then(Devices::host));

#[cfg(not(feature = "nixl"))]
#[stayput::test]
async fn a_build_without_the_feature_says_how_to_get_it() {
    #[derive(Default)]
    struct Maker;

    #[stayput::actor]
    impl Maker {
        fn make(&self) -> stayput::Tensor {
            stayput_conformance::Sample::bytes(100, 1).tensor()
        }
    }

    let maker = Maker::spawn().await.unwrap();
    let error = maker.make().fetch().transport("nixl").await.unwrap_err().to_string();
    assert!(error.contains("build it with `--features nixl`"), "{error}");
}
