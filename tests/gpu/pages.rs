//! Page pools on GPUs.

#[path = "../support/cache.rs"]
mod cache;

use cache::{Cache, stream_pages};

use crate::driver::has_gpus;
use crate::support::stats;

#[stayput::test]
async fn pages_pass_between_pools_on_one_gpu_on_two_and_to_and_from_the_host() {
    for (shares, gpus) in [([0.5, 0.5], 1), ([0.5, 0.0], 1), ([0.0, 0.5], 1), ([1.0, 1.0], 2)] {
        if has_gpus(gpus) {
            let producer = Cache::spawn(8).gpus(shares[0]).await.unwrap();
            let consumer = Cache::spawn(8).gpus(shares[1]).await.unwrap();
            stream_pages(&producer, &consumer).await;
            if !shares.contains(&0.0) {
                assert!(stats(&consumer).await.moved["cuda-ipc"].received_bytes > 0);
            }
        }
    }
}
