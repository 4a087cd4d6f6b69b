//! What differs between drivers and between GPUs. The double plays each of them.

use stayput::{DeathCause, Error, TensorError};

use crate::actor::{ENDLESS, Gpu, sharing, uniform};
use crate::driver::{has_double, has_gpus};
use crate::support::{promptly, until_stats};

#[stayput::test]
async fn each_error_that_ends_a_context_ends_its_actor() {
    if has_double() {
        for (code, name) in [
            (226, "CUDA_ERROR_CONTAINED"),
            (721, "CUDA_ERROR_TENSOR_MEMORY_LEAK"),
            (810, "CUDA error 810"),
            (911, "CUDA error 911"),
        ] {
            let actor = sharing().await;
            actor.keep_filled(1, 1.0).await.unwrap();
            actor.fail_driver_call("cuStreamQuery", code, u32::MAX);
            let error = promptly(actor.devices()).await.unwrap_err();
            let Error::Died { cause: DeathCause::Crashed(why), .. } = &error else {
                panic!("{code}: {error}")
            };
            assert!(why.contains(name), "{why}");
        }
    }
}

#[stayput::test]
async fn an_error_that_only_a_later_driver_has_is_reported_by_its_number() {
    if has_double() {
        let actor = sharing().await;
        actor.fail_driver_call("cuMemCreate", 54321, 1).await.unwrap();
        let error = actor.try_allocate(1usize).await.unwrap().unwrap();
        let TensorError::Device { cause, .. } = error else { panic!("{error}") };
        assert_eq!(cause, "CUDA error 54321 in cuMemCreate");
        assert_eq!(actor.try_allocate(1usize).await.unwrap(), None);
    }
}

#[stayput::test]
async fn the_slices_of_one_gpu_are_told_apart() {
    if has_double() && has_gpus(2) {
        let slice = || Gpu::spawn().gpus(1.0).env("STAYPUT_DOUBLE_SLICES", "1");
        let (a, b) = (slice().await.unwrap(), slice().await.unwrap());
        assert_ne!(a.devices().await.unwrap().1, b.devices().await.unwrap().1);
    }
}

/// On a real GPU this shows whatever its driver does. The double always waits.
#[stayput::test]
async fn a_first_mapping_that_waits_for_a_kernel_holds_up_nothing_else() {
    if has_gpus(1) {
        let consumer = Gpu::spawn().gpus(0.1).env("STAYPUT_DOUBLE_MAPPING_WAITS", "1");
        let (producer, consumer) = (sharing().await, consumer.await.unwrap());
        let (theirs, own) = (producer.filled(1000, 1.0), consumer.filled(1000, 2.0));
        stayput::wait([theirs.clone(), own.clone()], 2, None).await;
        consumer.spin(ENDLESS).await.unwrap();
        let waiting = consumer.inspect(theirs);
        // The keeper sends a description, and the consumer goes on to map what it names.
        until_stats(&producer, |stats| stats.views > 0).await;

        assert_eq!(uniform(&promptly(own).await.unwrap()).unwrap(), Some(2.0));
        promptly(stayput::store_stats(&consumer)).await.unwrap();
        promptly(stayput::kill(&consumer)).await;
        assert!(matches!(promptly(waiting).await, Err(Error::Died { .. })));
    }
}
