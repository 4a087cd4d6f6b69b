//! How GPU tensors travel.

use stayput::{Device, Tensor};

use crate::actor::{Gpu, GpuHandle, sharing, uniform};
use crate::driver::{UNKNOWN, has_double, has_gpus};
use crate::support::{stats, until_empty};

async fn transports_used(consumer: &GpuHandle) -> Vec<String> {
    stats(consumer)
        .await
        .moved
        .into_iter()
        .filter(|(_, m)| m.received_bytes > 0)
        .map(|(name, _)| name)
        .collect()
}

#[stayput::test]
async fn a_warm_hand_off_on_one_gpu_copies_allocates_opens_and_synchronises_nothing() {
    const FORBIDDEN: [&str; 19] = [
        "cuMemcpyHtoD",
        "cuMemcpyHtoDAsync",
        "cuMemcpyDtoH",
        "cuMemcpyDtoHAsync",
        "cuMemcpyDtoD",
        "cuMemcpyDtoDAsync",
        "cuMemcpyPeerAsync",
        "cuCtxSynchronize",
        "cuStreamSynchronize",
        "cuMemCreate",
        "cuMemAlloc",
        "cuMemAllocAsync",
        "cuMemHostAlloc",
        "cuMemMap",
        "cuMemAddressReserve",
        "cuMemExportToShareableHandle",
        "cuMemImportFromShareableHandle",
        "cuIpcGetMemHandle",
        "cuIpcOpenMemHandle",
    ];
    if has_double() {
        let (producer, consumer) = (sharing().await, sharing().await);
        let hand_off = async |value| {
            let doubled = consumer.scaled(producer.filled(10_000, value), 2.0);
            stayput::wait([doubled], 1, None).await.0.remove(0)
        };
        let calls = async |functions: &[&str]| {
            let functions: Vec<_> = functions.iter().map(ToString::to_string).collect();
            [
                producer.driver_calls(&functions).await.unwrap(),
                consumer.driver_calls(&functions).await.unwrap(),
            ]
        };
        hand_off(0.0).await;
        let warm = calls(&FORBIDDEN).await;
        for round in 1..50 {
            hand_off(round as f32).await;
        }
        let last = hand_off(50.0).await;
        assert_eq!(calls(&FORBIDDEN).await, warm);
        assert_eq!(
            calls(&["cuMemImportFromShareableHandle", "cuLaunchKernel"]).await,
            [[0, 51], [1, 51]]
        );
        assert_eq!(uniform(&last.await.unwrap()).unwrap(), Some(100.0));
    }
}

#[stayput::test]
async fn the_driver_with_no_gpu_gets_host_tensors() {
    if has_gpus(1) {
        let tensor = sharing().await.filled(3_000_001, 2.5).await.unwrap();
        assert_eq!((tensor.device(), uniform(&tensor).unwrap()), (Device::CPU, Some(2.5)));
    }
}

#[stayput::test]
async fn host_tensors_and_device_views_in_one_value_each_arrive_on_their_kind() {
    if has_gpus(1) {
        let (producer, consumer) = (sharing().await, sharing().await);
        let host = Tensor::from_fn(&[5, 4], |i| i as i32).unwrap();
        let expected = [
            ("cuda:0", host.transpose(0, 1)),
            ("cuda:0", host.slice(1, 1..3)),
            ("cpu", Ok(host.clone())),
        ];
        let arrived = consumer.to_host(producer.views(&host)).await.unwrap();
        assert_eq!(arrived, expected.map(|(device, tensor)| (device.to_owned(), tensor.unwrap())));
        assert_eq!(transports_used(&consumer).await, ["cuda-ipc", "shm"]);
        assert_eq!(stats(&consumer).await.moved["cuda-ipc"].received_bytes, 80 + 40);
    }
}

#[stayput::test]
async fn a_received_view_is_forwarded_with_no_copy_and_outlives_the_forwarder() {
    if has_gpus(1) {
        let (producer, forwarder, consumer) = (sharing().await, sharing().await, sharing().await);
        forwarder.keep(producer.filled(1000, 6.0)).await.unwrap();
        consumer.keep(forwarder.first_kept()).await.unwrap();
        assert_eq!(stats(&consumer).await.devices[0].used_bytes, 0);
        stayput::kill(&forwarder).await;
        producer.keep_filled(1000, 9.0).await.unwrap();
        assert_eq!(uniform(&consumer.first_kept().await.unwrap()).unwrap(), Some(6.0));
        consumer.drop_kept();
        until_empty(&producer).await;
    }
}

#[stayput::test]
async fn two_gpus_with_no_peer_access_stage_the_transfer() {
    if has_double() && has_gpus(2) {
        let producer = Gpu::spawn().gpus(1.0).await.unwrap();
        let consumer = Gpu::spawn().gpus(1.0).env("STAYPUT_DOUBLE_PEER_ACCESS", "0").await.unwrap();
        for value in [1.0, 2.0] {
            let arrived = consumer.inspect(producer.filled(2_000_000, value)).await.unwrap();
            assert_eq!(arrived, ("cuda:0".to_owned(), Some(value)));
        }
        assert_eq!(transports_used(&consumer).await, ["stream"]);
        let reason = stats(&consumer).await.paths.remove(0).reason;
        assert!(
            reason.contains("cuda-ipc") && reason.contains("CUDA_ERROR_INVALID_DEVICE"),
            "{reason}"
        );
    }
}

#[stayput::test]
async fn a_driver_call_that_fails_in_a_transfer_costs_no_actor_and_no_value() {
    if has_double() {
        for (at_producer, function) in [
            (true, "cuMemExportToShareableHandle"),
            (false, "cuMemImportFromShareableHandle"),
            (false, "cuMemMap"),
            (false, "cuMemSetAccess"),
        ] {
            let (producer, consumer) = (sharing().await, sharing().await);
            let faulty = if at_producer { &producer } else { &consumer };
            faulty.fail_driver_call(function, UNKNOWN, 1).await.unwrap();
            assert_eq!(consumer.inspect(producer.filled(1000, 1.0)).await.unwrap().1, Some(1.0));
            assert_eq!(transports_used(&consumer).await, ["stream"], "{function}");
            until_empty(&producer).await;
        }
    }
}
