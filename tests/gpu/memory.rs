//! Pools, views that outlive their producer, and running out.

use std::time::Duration;

use rustix::process::Signal;
use stayput::cluster::LocalNode;
use stayput::{DeathCause, Error, TensorError};

use crate::actor::{Gpu, sharing, uniform};
use crate::driver::{UNKNOWN, has_double, has_gpus};
use crate::support::{Gate, eventually, signal, stats, until_stats};

const MIB: usize = 1 << 20;

#[stayput::test]
async fn a_view_stays_right_when_its_producer_dies() {
    if has_gpus(1) {
        let (producer, consumer) = (sharing().await, sharing().await);
        consumer.keep(producer.filled(MIB, 7.0)).await.unwrap();
        stayput::kill(&producer).await;
        assert!(matches!(
            producer.devices().await,
            Err(Error::Died { cause: DeathCause::Killed, .. })
        ));
        // The next producer may be given the memory, if it has been freed.
        sharing().await.filled(MIB, 9.0).await.unwrap();
        assert_eq!(uniform(&consumer.kept().await.unwrap()[0]).unwrap(), Some(7.0));
    }
}

#[stayput::test]
async fn a_pool_shrinks_around_a_view_and_the_view_stays_right() {
    if has_gpus(1) {
        let producer = Gpu::spawn().gpus(0.1).env("STAYPUT_ARENA_IDLE_MS", "20").await.unwrap();
        let consumer = sharing().await;
        consumer.keep(producer.filled(MIB, 7.0)).await.unwrap();
        producer.keep_filled(25 * MIB, 9.0).await.unwrap();
        until_stats(&producer, |s| s.devices[0].reserved_bytes == 164 * MIB as u64).await;
        producer.drop_kept();
        until_stats(&producer, |s| s.devices[0].reserved_bytes == 64 * MIB as u64).await;
        assert_eq!(uniform(&consumer.kept().await.unwrap()[0]).unwrap(), Some(7.0));
        consumer.drop_kept();
        until_stats(&producer, |s| s.devices[0].reserved_bytes == 0).await;
    }
}

#[stayput::test]
async fn a_consumer_unmaps_an_arena_that_its_producer_gave_back() {
    if has_double() {
        let producer = Gpu::spawn().gpus(0.1).env("STAYPUT_ARENA_IDLE_MS", "20").await.unwrap();
        let consumer = sharing().await;
        consumer.inspect(producer.filled(1000, 1.0)).await.unwrap();
        let unmapped =
            async || consumer.driver_calls(vec!["cuMemUnmap".to_owned()]).await.unwrap() == [1];
        eventually("the consumer lets the memory go", unmapped).await;
    }
}

#[stayput::test]
async fn a_write_to_a_published_or_received_tensor_is_seen_by_nobody_else() {
    if has_gpus(1) {
        let (producer, reader, writer) = (sharing().await, sharing().await, sharing().await);
        producer.keep_filled(1000, 1.0).await.unwrap();
        let published = producer.first_kept();
        reader.keep(&published).await.unwrap();
        writer.keep(&published).await.unwrap();
        producer.overwrite_kept(2.0).await.unwrap();
        writer.overwrite_kept(3.0).await.unwrap();
        for (actor, value) in [(reader, 1.0), (producer, 2.0), (writer, 3.0)] {
            assert_eq!(uniform(&actor.first_kept().await.unwrap()).unwrap(), Some(value));
        }
    }
}

#[stayput::test]
async fn running_out_of_memory_names_the_holders_and_the_actor_lives() {
    if has_gpus(1) {
        let (producer, consumer) = (sharing().await, sharing().await);
        consumer.keep(producer.filled(MIB, 1.0)).await.unwrap();
        until_stats(&producer, |s| s.objects == 0).await;
        let error = producer.try_allocate(1usize << 44).await.unwrap().unwrap();
        let TensorError::OutOfMemory { device, used_bytes, holders, .. } = &error else {
            panic!("{error}")
        };
        assert_eq!((device.as_str(), *used_bytes), ("cuda:0", 4 * MIB as u64));
        assert_eq!(*holders, [format!("Gpu#1 holds {}", 4 * MIB)]);
        assert_eq!(producer.try_allocate(MIB).await.unwrap(), None);
    }
}

#[stayput::test]
async fn a_full_gpu_gives_up_dropped_tensors_and_empty_arenas_before_it_fails() {
    if has_double() {
        let limit = (128 * MIB).to_string();
        let actor = Gpu::spawn().gpus(0.1).env("STAYPUT_DOUBLE_MEMORY_BYTES", limit).await.unwrap();
        actor.keep_filled(20 * MIB, 1.0).await.unwrap();
        assert!(actor.try_allocate(100 * MIB).await.unwrap().is_some());
        actor.spin(crate::actor::SLOW);
        actor.drop_kept();
        assert_eq!(actor.try_allocate(100 * MIB).await.unwrap(), None);
    }
}

#[stayput::test]
async fn a_gpu_that_could_not_be_opened_is_tried_again() {
    if has_double() {
        let actor = sharing().await;
        actor.fail_driver_call("cuDevicePrimaryCtxRetain", UNKNOWN, 1).await.unwrap();
        assert!(matches!(
            actor.try_allocate(1usize).await.unwrap(),
            Some(TensorError::Device { .. })
        ));
        assert_eq!(actor.try_allocate(1usize).await.unwrap(), None);
    }
}

#[stayput::test]
async fn a_forked_child_is_refused_its_parents_gpu() {
    if has_gpus(1) {
        let (parent, gate) = (sharing().await, Gate::new());
        parent.keep_filled(1000, 7.0).await.unwrap();
        assert!(parent.fork(gate.path()).await.unwrap().passes(&gate).await);
        assert_eq!(uniform(&parent.first_kept().await.unwrap()).unwrap(), Some(7.0));
    }
}

#[stayput::test]
async fn a_view_is_kept_for_a_reader_that_was_given_up_until_its_process_ends() {
    if has_gpus(1) {
        stayput::chaos::set_detection(Duration::from_secs(1)).unwrap();
        let far = LocalNode::new("far").start().unwrap();
        let on = |node| Gpu::spawn().gpus(0.1).on_node(node).env("STAYPUT_MEMORY_DOMAIN", "one");
        let (producer, reader) = (on("local").await.unwrap(), on(far.as_str()).await.unwrap());
        reader.keep(producer.filled(1000, 7.0)).await.unwrap();
        let pid = stats(&reader).await.pid;
        stayput::chaos::cut_node(&far, Duration::from_secs(3600)).await.unwrap();
        until_stats(&producer, |s| s.holders.is_empty()).await;
        let kept = stats(&producer).await;
        assert!(kept.views > 0 && kept.devices[0].used_bytes > 0, "{kept:#?}");
        signal(pid, Signal::KILL);
        until_stats(&producer, |s| (s.views, s.devices[0].used_bytes) == (0, 0)).await;
    }
}
