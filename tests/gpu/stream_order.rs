//! Kernels run after the code that queued them has moved on.

use std::time::Duration;

use stayput::{DeathCause, Error};

use crate::actor::{ENDLESS, Gpu, SLOW, sharing, uniform};
use crate::driver::{UNKNOWN, has_double, has_gpus};
use crate::support::{eventually, promptly, until_empty};

const LEN: usize = 100_000;

#[stayput::test]
async fn a_consumer_sees_the_finished_values_of_a_kernel_that_was_still_running() {
    if has_gpus(1) {
        let producer = sharing().await;
        for transport in ["cuda-ipc", "stream"] {
            let consumer = Gpu::spawn().gpus(0.1).transport(transport).await.unwrap();
            for (value, time) in [(1.0, Duration::ZERO), (2.0, SLOW)] {
                let tensor = producer.filled_slowly(LEN, value, time);
                assert_eq!(consumer.inspect(tensor).await.unwrap().1, Some(value), "{transport}");
            }
        }
    }
}

#[stayput::test]
async fn the_producers_thread_does_not_wait_for_its_kernel() {
    if has_gpus(1) {
        let producer = sharing().await;
        let earlier = producer.filled(LEN, 1.0);
        stayput::wait([earlier.clone()], 1, None).await;
        let unfinished = producer.filled_slowly(LEN, 2.0, ENDLESS);
        assert!(promptly(producer.is_busy()).await.unwrap());
        // Nor does the system lane: what was published before is still served.
        assert_eq!(uniform(&promptly(earlier).await.unwrap()).unwrap(), Some(1.0));
        stayput::kill(&producer).await;
        assert!(matches!(promptly(unfinished).await, Err(Error::Died { .. })));
    }
}

#[stayput::test]
async fn a_put_waits_for_the_work_on_its_tensors_too() {
    if has_gpus(1) {
        let (producer, consumer) = (sharing().await, sharing().await);
        consumer.inspect(producer.filled(LEN, 1.0)).await.unwrap();
        assert_eq!(producer.pass_slowly(&consumer, LEN, 2.0).await.unwrap(), Some(2.0));
    }
}

#[stayput::test]
async fn memory_is_not_reused_while_a_consumers_kernel_still_reads_it() {
    if has_gpus(1) {
        let (producer, consumer) = (sharing().await, sharing().await);
        consumer.read_slowly(producer.filled(LEN, 1.0)).await.unwrap();
        // As soon as the producer has the memory back, it writes over it.
        until_empty(&producer).await;
        for _ in 0..4 {
            producer.keep_filled(LEN, 9.0).await.unwrap();
        }
        assert_eq!(uniform(&consumer.kept().await.unwrap()[0]).unwrap(), Some(1.0));
    }
}

#[stayput::test]
async fn a_fetch_into_buffers_waits_for_the_kernels_that_use_them() {
    if has_gpus(1) {
        let (producer, consumer) = (sharing().await, sharing().await);
        producer.keep_filled(LEN, 2.0).await.unwrap();
        consumer.keep_filled(LEN, 1.0).await.unwrap();
        let before = consumer.refill(producer.kept()).await.unwrap();
        assert_eq!(uniform(&before).unwrap(), Some(1.0));
        assert_eq!(uniform(&consumer.kept().await.unwrap()[0]).unwrap(), Some(2.0));
    }
}

#[stayput::test]
async fn a_users_own_slice_arrives_with_its_finished_values() {
    if has_gpus(1) {
        let (producer, consumer) = (sharing().await, sharing().await);
        let doubled = consumer.scaled(producer.own_slice(vec![1.0, 2.0, 3.0]), 2.0).await.unwrap();
        assert_eq!(doubled.as_slice::<f32>().unwrap(), [2.0, 4.0, 6.0]);
    }
}

#[stayput::test]
async fn a_sticky_error_is_the_actors_crash_and_nobody_elses() {
    if has_gpus(1) {
        let (faulty, consumer) = (sharing().await, sharing().await);
        let names_the_error = |error: Error| matches!(&error, Error::Died { cause: DeathCause::Crashed(why), .. } if why.contains("CUDA_ERROR_ILLEGAL_ADDRESS"));
        assert!(names_the_error(promptly(consumer.inspect(faulty.fault())).await.unwrap_err()));
        assert!(names_the_error(promptly(faulty.devices()).await.unwrap_err()));
        assert_eq!(consumer.inspect(consumer.filled(LEN, 1.0)).await.unwrap().1, Some(1.0));
    }
}

#[stayput::test]
async fn no_method_runs_after_a_sticky_error() {
    if has_gpus(1) {
        let (actor, folder) = (sharing().await, tempfile::tempdir().unwrap());
        let (happened, touched) = (folder.path().join("happened"), folder.path().join("touched"));
        actor.fault_unnoticed(&happened).await.unwrap();
        eventually("the kernel faults", async || happened.exists()).await;
        assert!(matches!(actor.touch(&touched).await, Err(Error::Died { .. })));
        assert!(!touched.exists());
    }
}

#[stayput::test]
async fn a_passing_driver_error_ends_no_actor_and_frees_nothing_early() {
    if has_double() {
        let (producer, consumer) = (sharing().await, sharing().await);
        consumer.keep_filled(1, 1.0).await.unwrap();
        consumer.fail_driver_call("cuStreamQuery", UNKNOWN, 12).await.unwrap();
        consumer.read_slowly(producer.filled(LEN, 1.0)).await.unwrap();
        until_empty(&producer).await;
        producer.keep_filled(LEN, 9.0).await.unwrap();
        assert_eq!(uniform(&consumer.kept().await.unwrap()[1]).unwrap(), Some(1.0));
    }
}
