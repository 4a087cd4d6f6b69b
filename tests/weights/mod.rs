//! Weight sync, from a trainer's ranks to a generator's. The cases here run on any device.

pub mod fp8;
pub mod rig;

use fastrand::Rng;
use rig::{Grid, Model, Rig, Take, cell, cells, changed, noise};
use stayput::prelude::*;

use crate::support::promptly;

/// Makes a test of each case, on the devices that `$rig` gives, or none if it gives `None`.
macro_rules! weights_suite {
    ($name:ident, $rig:expr) => {
        mod $name {
            crate::weights::weights_suite!(@ $rig,
                any_layout_and_type_gets_every_version_exactly_in_the_same_memory
                only_what_has_changed_moves_and_a_dense_block_moves_whole
                a_block_that_differs_from_its_base_is_fetched_whole
                quantised_shards_are_slices_of_the_quantised_whole
                every_bf16_value_is_quantised_to_the_nearest
            );
        }
    };
    (@ $rig:expr, $($case:ident)*) => {$(
        #[stayput::test]
        async fn $case() {
            if let Some(rig) = $rig {
                crate::weights::$case(rig).await;
            }
        }
    )*};
}
pub use fp8::{
    every_bf16_value_is_quantised_to_the_nearest,
    quantised_shards_are_slices_of_the_quantised_whole,
};
pub(crate) use weights_suite;

pub async fn any_layout_and_type_gets_every_version_exactly_in_the_same_memory(rig: Rig) {
    let (trainers, mut rng) = (rig.trainers(4).await, Rng::with_seed(18));
    let generators = [rig.generator().await, rig.far_generator().await];
    for round in 0..12 {
        let dtype = rng.choice([DType::U8, DType::BF16, DType::F32, DType::F64]).unwrap();
        let lens: &[&[usize]] = &[&[], &[9001], &[67, 130], &[3, 0], &[5, 40, 33], &[3, 4, 20, 31]];
        let shape = lens[round % lens.len()];
        let mut split = vec![1; shape.len()];
        (0..2).filter(|_| !shape.is_empty()).for_each(|_| split[rng.usize(..shape.len())] *= 2);
        let (sources, name) = (cells(&split), format!("round {round}"));
        let ranks = &trainers[..sources.len()];
        rig::open_all(ranks, &name).await;
        let mut model = Model::from([("w".into(), noise(&mut rng, dtype, shape))]);
        rig::publish(ranks, &sources, 0, &model).await;

        // It lands beside other data, so that the block has gaps.
        let ranks_of = |_| rng.usize(1..4);
        let mine = Vec::from_iter(shape.iter().map(ranks_of));
        let mine: Grid = mine.into_iter().map(|ranks| (rng.usize(..ranks), ranks)).collect();
        let cast = rng.choice([DType::BF16, DType::F16, DType::F32]).filter(|_| dtype != DType::U8);
        let at = Vec::from_iter(shape.iter().map(|_| rng.usize(..3)));
        let take = Take { grid: mine.clone(), cast, at: at.clone(), ..Take::of("w") };
        let mut places = Vec::new();
        for generator in &generators {
            generator.open(&name, vec![take.clone()], None).await.unwrap();
            places.push(generator.addresses().await.unwrap());
        }
        for (step, share) in (1..).zip([0.01, 0.0, 0.2, 1.0, 0.001]) {
            model.insert("w".into(), changed(&mut rng, &model["w"], share));
            rig::publish(ranks, &sources, step, &model).await;
            let expected = cell(&model["w"], &mine).0.to_dtype(cast.unwrap_or(dtype)).unwrap();
            for (generator, places) in generators.iter().zip(&places) {
                assert_eq!(generator.sync().await.step, step);
                let inside = |got: Tensor, (dim, &at)| got.slice(dim, at..).unwrap();
                let got = generator.weights().await.unwrap()["w"].clone();
                let got = at.iter().enumerate().fold(got, inside);
                assert!(got == expected, "{dtype} {shape:?} by {split:?} to {take:?}, step {step}");
                assert_eq!(&generator.addresses().await.unwrap(), places);
            }
        }
    }
}

pub async fn only_what_has_changed_moves_and_a_dense_block_moves_whole(rig: Rig) {
    let (trainers, generator) = (rig.trainers(2).await, rig.far_generator().await);
    let (rng, sources) = (&mut Rng::with_seed(1), cells(&[2, 1]));
    let mut model =
        Model::from(["a", "b"].map(|it| (it.into(), noise(rng, DType::BF16, &[256, 512]))));
    let tensor_bytes = model["a"].len_bytes() as u64;
    rig::open_all(&trainers, "policy").await;
    rig::publish(&trainers, &sources, 0, &model).await;
    generator.open("policy", Take::all(&model), None).await.unwrap();
    assert_eq!(generator.bytes_to_sync().await, 2 * tensor_bytes);

    // A change takes 4 bytes, which is twice its element's size.
    let cases =
        [([0.01, 0.01], 0.03..0.045), ([0.0, 0.0], 0.0..0.00001), ([1.0, 0.01], 1.015..1.025)];
    for (step, (shares, tensors)) in (1..).zip(cases) {
        for (tensor, share) in model.values_mut().zip(shares) {
            *tensor = changed(rng, tensor, share);
        }
        rig::publish(&trainers, &sources, step, &model).await;
        let moved = generator.bytes_to_sync().await as f64 / tensor_bytes as f64;
        assert!(tensors.contains(&moved), "{shares:?} moved {moved} tensors");
        assert_eq!(generator.weights().await.unwrap(), model);
    }
}

pub async fn a_block_that_differs_from_its_base_is_fetched_whole(rig: Rig) {
    let (trainers, generator) = (rig.trainers(2).await, rig.far_generator().await);
    let (rng, sources) = (&mut Rng::with_seed(2), cells(&[2]));
    let mut model = Model::from([("w".into(), noise(rng, DType::F32, &[100_000]))]);
    rig::open_all(&trainers, "policy").await;
    rig::publish(&trainers, &sources, 0, &model).await;
    generator.open("policy", Take::all(&model), None).await.unwrap();
    generator.sync().await;

    for (step, share) in [(1, 0.001), (2, 0.0)] {
        promptly(generator.flip_a_bit("w", 399_999usize)).await.unwrap();
        model.insert("w".into(), changed(rng, &model["w"], share));
        rig::publish(&trainers, &sources, step, &model).await;
        let moved = generator.bytes_to_sync().await;
        assert!((200_000..202_000).contains(&moved), "{moved}");
        assert_eq!(generator.weights().await.unwrap(), model);
    }
}
