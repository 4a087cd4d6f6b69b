//! Quantising on the way, beside the plainest way to do it to a whole tensor.

use fastrand::Rng;
use stayput::prelude::*;
use stayput::reshard::{Scales, share};

use super::rig::{self, Model, Rig, Take, cell, cells};

fn value_of(bits: u8) -> f64 {
    let (exponent, fraction) = (i32::from(bits >> 3), f64::from(bits & 7) / 8.0);
    if exponent == 0 { fraction / 64.0 } else { (1.0 + fraction) * 2f64.powi(exponent - 7) }
}

/// Of two that are as near, the even one.
fn nearest(x: f32, values: &[f64]) -> u8 {
    let size = f64::from(x.abs());
    let above = values.partition_point(|&value| value < size).clamp(1, values.len() - 1);
    let (down, up) = (size - values[above - 1], values[above] - size);
    let bits = if down < up || (down == up && above % 2 == 1) { above - 1 } else { above };
    if x.is_nan() { 0x7f } else { bits as u8 | u8::from(x.is_sign_negative()) << 7 }
}

/// The rows and the columns that share a scale.
fn cell_of(scales: Scales, [rows, columns]: [usize; 2]) -> [usize; 2] {
    match scales {
        Scales::PerTensor => [rows, columns],
        Scales::PerChannel => [1, columns],
        _ => [128, 128],
    }
}

/// A matrix's values and scales.
fn quantised(matrix: &Tensor, scales: Scales) -> (Tensor, Tensor) {
    let shape = [matrix.shape()[0], matrix.shape()[1]];
    let (cell, floats) = (cell_of(scales, shape), matrix.to_dtype(DType::F32).unwrap());
    let (grid, floats) =
        ([0, 1].map(|dim| shape[dim].div_ceil(cell[dim])), floats.to_vec::<f32>().unwrap());
    let cell_at = |at: usize| at / shape[1] / cell[0] * grid[1] + at % shape[1] / cell[1];
    let mut scales = vec![1e-12f32; grid[0] * grid[1]];
    for (at, x) in floats.iter().enumerate() {
        scales[cell_at(at)] = x.abs().max(scales[cell_at(at)]);
    }
    scales.iter_mut().for_each(|scale| *scale /= 448.0);
    let values = Vec::from_iter((0..0x7f).map(value_of));
    let bytes = floats.iter().enumerate().map(|(at, x)| nearest(x / scales[cell_at(at)], &values));
    let values = Tensor::from_bytes(DType::F8E4M3, &shape, &Vec::from_iter(bytes)).unwrap();
    (values, Tensor::from_slice(&grid, &scales).unwrap())
}

/// Its rows differ in size by far, and some are all zero.
pub fn matrix(rng: &mut Rng, shape: [usize; 2]) -> Tensor {
    let element =
        |at: usize| (rng.f32() - 0.5) * (at / shape[1] % 7) as f32 * 10f32.powi(rng.i32(-4..1));
    Tensor::from_fn(&shape, element).unwrap().to_dtype(DType::BF16).unwrap()
}

pub async fn quantised_shards_are_slices_of_the_quantised_whole(rig: Rig) {
    const SHAPE: [usize; 2] = [300, 270];
    let (trainers, generator) = (rig.trainers(4).await, rig.far_generator().await);
    let (rng, sources) = (&mut Rng::with_seed(3), cells(&[2, 2]));
    let mut model = Model::from([("w".into(), matrix(rng, SHAPE))]);
    rig::open_all(&trainers, "policy").await;
    rig::publish(&trainers, &sources, 0, &model).await;

    // Each edge, of the trainers' and of this, cuts a block.
    let mine = vec![(1, 3), (2, 3)];
    let kinds = [
        (Scales::PerTensor, "t", "t_scale"),
        (Scales::PerChannel, "c", "c_scale"),
        (Scales::PerBlock, "b", "b_scale_inv"),
    ];
    let take = |(scales, buffer, _): (_, &str, _)| Take {
        buffer: buffer.into(),
        grid: mine.clone(),
        scales: Some(scales),
        ..Take::of("w")
    };
    generator.open("policy", kinds.map(take).to_vec(), None).await.unwrap();
    // The last change is outside the slice, in one of its blocks and rows, and larger than any.
    for (step, (row, column, value)) in (0..).zip([(0, 0, 0.0), (150, 200, 0.01), (150, 130, 99.0)])
    {
        if step > 0 {
            let elements = model.get_mut("w").unwrap().make_mut::<bf16>().unwrap();
            elements[row * SHAPE[1] + column] = bf16::from_f32(value);
            rig::publish(&trainers, &sources, step, &model).await;
        }
        let moved = generator.bytes_to_sync().await;
        assert!(step != 1 || moved < 2000, "one change moved {moved} bytes");
        let weights = generator.weights().await.unwrap();
        for (kind, buffer, scales_buffer) in kinds {
            let (values, mut scales) = quantised(&model["w"], kind);
            for (dim, (side, (rank, ranks))) in
                cell_of(kind, SHAPE).into_iter().zip(&mine).enumerate()
            {
                let range = share(SHAPE[dim], *rank, *ranks);
                scales = scales.slice(dim, range.start / side..range.end.div_ceil(side)).unwrap();
            }
            if kind == Scales::PerTensor {
                scales = scales.reshape(&[1]).unwrap();
            }
            assert!(weights[buffer] == cell(&values, &mine).0, "{kind:?} at step {step}");
            assert!(weights[scales_buffer] == scales, "{kind:?} at step {step}");
        }
    }
}

pub async fn every_bf16_value_is_quantised_to_the_nearest(rig: Rig) {
    let (trainers, generator) = (rig.trainers(1).await, rig.generator().await);
    let all = (0..=u16::MAX).map(bf16::from_bits).filter(|x| x.to_f32().abs() <= 448.0);
    let all = Vec::from_iter(all);
    let broken = [bf16::ONE, bf16::NAN, bf16::ONE, bf16::INFINITY];
    let model = Model::from([
        ("all".into(), Tensor::from_slice(&[1, all.len()], &all).unwrap()),
        ("broken".into(), Tensor::from_slice(&[2, 2], &broken).unwrap()),
    ]);
    rig::open_all(&trainers, "policy").await;
    rig::publish(&trainers, &[vec![]], 0, &model).await;
    let take = |take| Take { scales: Some(Scales::PerChannel), ..take };
    generator
        .open("policy", Vec::from_iter(Take::all(&model).into_iter().map(take)), None)
        .await
        .unwrap();
    generator.sync().await;

    let weights = generator.weights().await.unwrap();
    assert_eq!(weights["all_scale"].to_vec::<f32>().unwrap(), [1.0]);
    assert!(weights["all"] == quantised(&model["all"], Scales::PerChannel).0);
    // What is not finite is not hidden.
    assert_eq!(weights["broken"].as_bytes().unwrap(), [0x7f, 0x7f, 0, 0x7f]);
    assert!(weights["broken_scale"].to_vec::<f32>().unwrap().iter().all(|it| !it.is_finite()));
}
