//! The unified tensor's gather kernel, over GPUs and pinned host memory.

#[path = "../support/table.rs"]
mod table;

use stayput::UnifiedTensor;
use stayput::cluster::LocalNode;
pub use table::Holder;
use table::{HolderHandle, rows_of};

use crate::actor::{Gpu, GpuHandle};
use crate::driver::{has_double, has_gpus};
use crate::support::{received_by, stats, until_empty};

const SHARDS: [(usize, &str); 5] =
    [(70, "cuda"), (0, "cuda"), (33, "cpu"), (1, "cuda"), (9, "cpu")];

async fn holder(gpus: f64) -> HolderHandle {
    Holder::spawn().gpus(gpus).await.unwrap()
}

#[stayput::test]
async fn the_kernel_gathers_rows_of_every_alignment_and_names_a_bad_id() {
    if has_gpus(1) {
        let (builder, reader, on_host) =
            (holder(0.25).await, holder(0.25).await, holder(0.0).await);
        for row_bytes in [1, 3, 12, 400, 1024, 1031] {
            let table = builder.build(&SHARDS, row_bytes).await;
            for holder in [&builder, &reader, &on_host] {
                holder.check(&table).await;
            }
        }
        for holder in [&reader, &on_host, &builder] {
            holder.keep(UnifiedTensor::default()).await.unwrap();
        }
        until_empty(&builder).await;
    }
}

#[stayput::test]
async fn the_kernel_takes_more_ids_than_it_has_warps() {
    if has_gpus(1) {
        let holder = holder(1.0).await;
        holder.keep(holder.build(&SHARDS, 4).await).await.unwrap();
        let ids = Vec::from_iter((0..600_000).map(|i| i * 31 % 113));
        assert!(holder.rows(&ids).await == Ok(rows_of(ids, 4)));
    }
}

#[stayput::test]
async fn a_gather_is_one_launch_that_reads_a_peer_and_the_host_in_place() {
    if has_double() && has_gpus(2) {
        let (builder, reader) = (holder(1.0).await, holder(1.0).await);
        let table = builder.build(&[(5000, "cuda"), (5000, "cpu")], 100).await;
        reader.check(&table).await;
        let stats = stats(&reader).await;
        assert!(stats.devices[0].used_bytes + stats.host_used_bytes < 5000 * 100, "{stats:#?}");

        let probe: GpuHandle = Gpu::spawn().beside(&reader).await.unwrap();
        let functions = ["cuLaunchKernel", "cuMemHostRegister", "cuMemcpyPeerAsync"];
        let calls =
            async || probe.driver_calls(functions.map(String::from).to_vec()).await.unwrap();
        let (before, moved) = (calls().await, received_by(&reader, "cuda-ipc").await);
        assert_eq!(reader.rows(&[9999, 0]).await, Ok(rows_of([9999, 0], 100)));
        // The holder gathers twice.
        assert_eq!(calls().await, [before[0] + 2, 1, 0]);
        assert_eq!(received_by(&reader, "cuda-ipc").await, moved);
    }
}

#[stayput::test]
async fn a_gpu_that_cannot_pin_pages_read_only_still_reads_a_host_shard_in_place() {
    if has_double() {
        let reader = Holder::spawn().gpus(0.5).env("STAYPUT_DOUBLE_REGISTERS_READ_ONLY", "0");
        let (builder, reader) = (holder(0.0).await, reader.await.unwrap());
        reader.check(&builder.build(&[(500, "cpu")], 100).await).await;
        let moved = received_by(&reader, "shm").await;
        assert_eq!(reader.rows(&[499, 0]).await, Ok(rows_of([499, 0], 100)));
        assert_eq!(received_by(&reader, "shm").await, moved);
    }
}

#[stayput::test]
async fn shards_on_two_gpus_of_one_actor_are_read_from_either_and_from_a_third() {
    if has_gpus(3) {
        let (builder, reader) = (holder(2.0).await, holder(1.0).await);
        let table = builder.build(&[(40, "cuda:1"), (40, "cuda:0"), (40, "cpu")], 48).await;
        builder.check(&table).await;
        reader.check(&table).await;
    }
}

#[stayput::test]
async fn with_no_peer_access_or_from_another_node_the_keeper_gathers() {
    if has_double() && has_gpus(2) {
        let (builder, node) = (holder(1.0).await, LocalNode::new("far").start().unwrap());
        let table = builder.build(&SHARDS, 400).await;
        let no_peers = Holder::spawn().gpus(1.0).env("STAYPUT_DOUBLE_PEER_ACCESS", "0");
        let home = stats(&builder).await.node.unwrap();
        for reader in [no_peers.on_node(home), Holder::spawn().gpus(1.0).on_node(node)] {
            let reader = reader.await.unwrap();
            reader.check(&table).await;
            assert!((1..70 * 400).contains(&received_by(&reader, "stream").await));
        }
    }
}

#[stayput::test]
async fn a_split_by_heat_puts_the_hottest_rows_on_the_gpu() {
    if has_gpus(1) {
        let (builder, reader, on_host) = (holder(0.5).await, holder(0.5).await, holder(0.0).await);
        let heat = Vec::from_iter((0..100).map(|row| (row % 10) as f32));
        let table = builder.split(rows_of(0..100, 16), 170, Some(heat)).await.unwrap();
        let shards = table.shards().iter().map(|shard| (shard.rows(), shard.device()));
        assert!(shards.eq([(10, "cuda:0"), (90, "cpu")]));
        reader.check(&table).await;

        // With no GPU, a reader maps the host part, and has the others streamed.
        on_host.keep(&table).await.unwrap();
        let (hot, cold): (Vec<_>, Vec<_>) = (0..100).partition(|id| id % 10 == 9);
        assert_eq!(on_host.rows(&cold).await, Ok(rows_of(cold, 16)));
        assert_eq!(received_by(&on_host, "stream").await, 0);
        assert_eq!(on_host.rows(&hot).await, Ok(rows_of(hot, 16)));
        assert_eq!(received_by(&on_host, "stream").await, 2 * 10 * 16);
    }
}
