//! Any chain of views has the values that a naive model gives it, here and once published.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use stayput_gpu_objects::{BoxError, Envelope, Tensor};

/// Every element, in row-major order.
struct Model {
    shape: Vec<usize>,
    values: Vec<u32>,
}

impl Model {
    /// The model of `shape` whose element at an index is this one's at `source(index)`.
    fn pick(&self, shape: Vec<usize>, source: impl Fn(Vec<usize>) -> Vec<usize>) -> Self {
        let value = |mut flat: usize| {
            let mut index = vec![0; shape.len()];
            for (at, &len) in index.iter_mut().zip(&shape).rev() {
                (*at, flat) = (flat % len, flat / len);
            }
            let index = source(index).into_iter().zip(&self.shape);
            self.values[index.fold(0, |flat, (at, len)| flat * len + at)]
        };
        Self { values: (0..shape.iter().product()).map(value).collect(), shape }
    }
}

fn step(tensor: &Tensor, model: &Model, [kind, a, b, c]: [usize; 4]) -> (Tensor, Model) {
    let mut shape = model.shape.clone();
    let dims = shape.len();
    match kind % 5 {
        0 | 1 if dims > 0 => {
            let dim = a % dims;
            let start = b % shape[dim].max(1);
            shape[dim] = if c % 16 == 0 { 0 } else { (shape[dim] - start).min(1 + c % 4) };
            let view = tensor.slice(dim, start..start + shape[dim]).unwrap();
            let source = |mut index: Vec<usize>| {
                index[dim] += start;
                index
            };
            (view, model.pick(shape, source))
        }
        2 | 3 if dims > 0 => {
            let mut order: Vec<_> = (0..dims).collect();
            order.rotate_left(a % dims);
            order.swap(b % dims, c % dims);
            let source = |index: Vec<usize>| {
                (0..dims).map(|dim| index[order.iter().position(|&d| d == dim).unwrap()]).collect()
            };
            let shape = order.iter().map(|&dim| shape[dim]).collect();
            (tensor.permute(&order).unwrap(), model.pick(shape, source))
        }
        _ => {
            shape.iter_mut().filter(|len| **len == 1).for_each(|len| *len += a % 3);
            let added = usize::from(dims < 5 && b % 2 == 0);
            shape.splice(..0, vec![1 + c % 3; added]);
            let source = |index: Vec<usize>| {
                index[added..].iter().zip(&model.shape).map(|(at, len)| at % len).collect()
            };
            (tensor.broadcast_to(&shape).unwrap(), model.pick(shape, source))
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(4),
        cases: 1000,
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn views_have_the_models_values_and_publish_no_other_bytes(
        shape in prop::collection::vec(1..6usize, 0..5),
        steps in prop::collection::vec(any::<[usize; 4]>(), 0..7),
    ) {
        let mut tensor = Tensor::from_fn(&shape, |i| i as u32).unwrap();
        let mut model = Model { values: (0..tensor.numel() as u32).collect(), shape };
        for numbers in steps {
            (tensor, model) = step(&tensor, &model, numbers);
            prop_assert_eq!(tensor.shape(), &model.shape);
            prop_assert_eq!(&tensor.to_vec::<u32>().unwrap(), &model.values);
        }
        let envelope = Envelope::encode::<_, BoxError>(&tensor).unwrap();
        let published: Tensor = envelope.decode().unwrap();
        prop_assert_eq!(published.shape(), &model.shape);
        prop_assert_eq!(&published.to_vec::<u32>().unwrap(), &model.values);
        let distinct: std::collections::HashSet<_> = model.values.iter().collect();
        prop_assert_eq!(envelope.len_bytes(), 4 * distinct.len() as u64);
    }
}

#[test]
fn a_filled_tensor_of_any_length_has_its_value_everywhere() {
    for len in [0, 1, 31, 33, (1 << 20) + 13] {
        let value = 0x0102_0304_0506_0708 + len as u64;
        let tensor = Tensor::full(&[len], value).unwrap();
        assert!(tensor.as_slice::<u64>().unwrap() == vec![value; len], "{len}");
    }
}
