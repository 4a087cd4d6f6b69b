//! GPU memory and NIXL. The real library and its UCX run over a real driver or over the double.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use stayput::{Device, Error, Result};
use stayput_conformance::{Devices, transport_suite};
use stayput_gpu_objects::{RegionMut, Span};

use crate::actor::{Gpu, GpuHandle, SLOW, sharing, uniform};
use crate::driver::{self, has_double, has_gpus};
use crate::support::{eventually, has_nixl, promptly, stats, until_empty};

const SEARCH_PATH: &str = "LD_LIBRARY_PATH";

fn can_run() -> bool {
    has_gpus(1) && has_nixl()
}

transport_suite!(on_one_gpu, "nixl", || can_run().then(|| Devices::new("cuda", 0.25)));

async fn reader() -> GpuHandle {
    Gpu::spawn().gpus(0.1).transport("nixl").await.unwrap()
}

#[stayput::test]
async fn a_read_waits_for_the_kernels_at_both_ends() {
    if can_run() {
        let (producer, consumer) = (sharing().await, reader().await);
        for (value, time) in [(1.0, Duration::ZERO), (2.0, SLOW)] {
            let arrived = consumer.inspect(producer.filled_slowly(100_000, value, time)).await;
            assert_eq!(arrived, Ok(("cuda:0".to_owned(), Some(value))));
        }
        producer.keep_filled(100_000, 3.0).await.unwrap();
        consumer.keep_filled(100_000, 4.0).await.unwrap();
        let before = consumer.refill(producer.kept()).await.unwrap();
        assert_eq!(uniform(&before).unwrap(), Some(4.0));
        assert_eq!(uniform(&consumer.first_kept().await.unwrap()).unwrap(), Some(3.0));
    }
}

#[stayput::test]
async fn gpu_memory_is_read_into_the_hosts_and_the_hosts_beside_it() {
    if can_run() {
        let (producer, consumer) = (sharing().await, reader().await);
        let on_host = producer.filled(1_000_001, 2.5).fetch().transport("nixl").await.unwrap();
        assert_eq!((on_host.device(), uniform(&on_host).unwrap()), (Device::CPU, Some(2.5)));

        // Once UCX has met the GPU, it registers host memory with the driver too.
        let host = stayput::Tensor::from_fn(&[5, 4], |i| i as i32).unwrap();
        for _ in 0..2 {
            let arrived = consumer.to_host(producer.views(&host)).await.unwrap();
            assert_eq!(arrived[0], ("cuda:0".to_owned(), host.transpose(0, 1).unwrap()));
            assert_eq!(arrived[2], ("cpu".to_owned(), host.clone()));
        }
        assert!(stats(&consumer).await.moved["nixl"].received_bytes >= 2 * (80 + 40 + 80));
    }
}

#[stayput::test]
async fn a_view_of_a_third_processs_gpu_memory_is_read() {
    if can_run() {
        let (owner, forwarder, consumer) = (sharing().await, sharing().await, reader().await);
        forwarder.keep(owner.filled(1000, 6.0)).await.unwrap();
        assert_eq!(consumer.inspect(forwarder.first_kept()).await.unwrap().1, Some(6.0));
    }
}

#[stayput::test]
async fn with_no_rdma_a_read_is_copied_in_large_pieces_within_a_host_and_over_tcp() {
    if has_double() && has_nixl() {
        for (transports, piece_bytes) in [(None, 62 << 10), (Some("tcp,cuda_copy"), 256 << 10)] {
            let end = || {
                let end = Gpu::spawn().gpus(0.1).transport("nixl");
                transports.into_iter().fold(end, |end, list| end.env("UCX_TLS", list))
            };
            let (producer, consumer) = (end().await.unwrap(), end().await.unwrap());
            assert_eq!(consumer.inspect(producer.filled(4 << 20, 1.0)).await.unwrap().1, Some(1.0));
            for end in [producer, consumer] {
                // In pieces of 8 KiB, these 16 MiB would be 2,048 copies.
                let copies = end.driver_calls(vec!["cuMemcpyAsync".to_owned()]).await.unwrap()[0];
                let most = (16 << 20) / piece_bytes;
                assert!((1..=most).contains(&copies), "{copies} copies with {transports:?}");
            }
        }
    }
}

#[stayput::test]
async fn a_producer_outlives_a_reader_that_dies_while_it_copies() {
    if has_double() && has_nixl() {
        let end = || Gpu::spawn().gpus(0.1).transport("nixl").env("UCX_TLS", "tcp,cuda_copy");
        let producer = end().env("STAYPUT_DOUBLE_LATENESS_US", "50000").await.unwrap();
        let (doomed, other) = (end().await.unwrap(), end().await.unwrap());
        let copies = async || producer.driver_calls(vec!["cuMemcpyAsync".into()]).await.unwrap()[0];
        let tensor = producer.filled(4 << 20, 1.0);
        let _read = doomed.inspect(&tensor);
        eventually("the producer copies", async || copies().await > 0).await;
        stayput::kill(&doomed).await;
        assert_eq!(other.inspect(&tensor).await.unwrap().1, Some(1.0));
    }
}

#[stayput::test]
async fn a_ucx_with_no_cuda_module_refuses_gpu_memory() {
    if has_double() && has_nixl() {
        // The module links to NVML, and does not load if that is no library.
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("libnvidia-ml.so.1"), "").unwrap();
        let path = format!("{}:{}", folder.path().display(), std::env::var(SEARCH_PATH).unwrap());
        let producer = Gpu::spawn().gpus(0.1).env(SEARCH_PATH, path).await.unwrap();
        let read = reader().await.inspect(producer.filled(1000, 1.0));
        let error = promptly(read).await.unwrap_err();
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
