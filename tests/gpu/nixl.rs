//! GPU memory and NIXL. UCX can move it only on a real driver, and must refuse the double's.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use stayput::{Device, Error, Result};
use stayput_conformance::{Devices, transport_suite};
use stayput_gpu_objects::{RegionMut, Span};

use crate::actor::{Gpu, sharing};
use crate::driver::{self, has_double, has_gpus, skip};
use crate::support::{eventually, promptly, until_empty};

static STATUS: LazyLock<Result<stayput_transports::NixlStatus, String>> =
    LazyLock::new(crate::support::nixl_status);

fn has_nixl() -> bool {
    STATUS.as_ref().map_or_else(|reason| skip(reason), |_| true)
}

fn one_gpu() -> Option<Devices> {
    let has_cuda = || {
        STATUS.as_ref().is_ok_and(|status| status.ucx_modules.iter().any(|name| name == "cuda"))
            || skip("it needs UCX on a real driver")
    };
    (has_gpus(1) && has_nixl() && has_cuda()).then(|| Devices::new("cuda", 0.25))
}

transport_suite!(on_one_gpu, "nixl", one_gpu);

#[stayput::test]
async fn memory_that_ucx_does_not_know_is_refused() {
    if has_double() && has_nixl() {
        let consumer = Gpu::spawn().gpus(0.25).transport("nixl").await.unwrap();
        let producer = sharing().await;
        let error = promptly(consumer.inspect(producer.filled(1000, 1.0))).await.unwrap_err();
        assert!(matches!(error, Error::Transfer { .. }), "{error}");
        assert!(error.to_string().contains("cannot move GPU memory"), "{error}");
        until_empty(&producer).await;
    }
}

#[derive(Default)]
struct Pinner;

#[stayput::actor]
impl Pinner {
    /// How many arenas have been unmapped when the pin is asked for, and after it is dropped.
    async fn unmapped(&self) -> Result<[u64; 2]> {
        let region = RegionMut::allocate(Device::current(), 1000)?.freeze();
        let is_wanted = Arc::new(AtomicBool::new(false));
        let flag = is_wanted.clone();
        let wanted = Box::new(move |_| flag.store(true, Ordering::SeqCst));
        let pinned = Span::cover(&region).unwrap()[0].0.pin(wanted).unwrap();
        drop(region);
        eventually("the pool wants it", async || is_wanted.load(Ordering::SeqCst)).await;
        let before = driver::calls("cuMemUnmap");
        drop(pinned);
        eventually("it is unmapped", async || driver::calls("cuMemUnmap") > before).await;
        Ok([before, driver::calls("cuMemUnmap")])
    }
}

#[stayput::test]
async fn an_idle_arena_stays_mapped_until_whoever_registered_it_has_let_go() {
    if has_double() {
        let pinner = Pinner::spawn().gpus(0.25).env("STAYPUT_ARENA_IDLE_MS", "20").await.unwrap();
        assert_eq!(pinner.unmapped().await, Ok([0, 1]));
    }
}
