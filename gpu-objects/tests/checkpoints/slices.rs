//! A slice from the file is the slice of the whole tensor, and costs only its own bytes.

use std::iter::repeat_with;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use stayput_gpu_objects::safetensors::{Checkpoint, save};
use stayput_gpu_objects::{DType, Tensor};
use tempfile::TempDir;

use crate::assert_refused;

/// A tensor of seeded bytes, and a checkpoint that has it as `w`, after another.
fn stored(dtype: DType, shape: &[usize]) -> (Tensor, Checkpoint) {
    let mut random = fastrand::Rng::with_seed(1);
    let len_bytes = shape.iter().product::<usize>() * dtype.bits() / 8;
    let bytes = Vec::from_iter(repeat_with(|| random.u8(..)).take(len_bytes));
    let tensor = Tensor::from_bytes(dtype, shape, &bytes).unwrap();
    let folder = TempDir::new().unwrap();
    let other = Tensor::full(&[3], 7u64).unwrap();
    save(folder.path().join("m.safetensors"), [("a", &other), ("w", &tensor)]).unwrap();
    (tensor, Checkpoint::open(folder).unwrap())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_slice_equals_that_of_the_whole_tensor(
        dtype in prop::sample::select(&[DType::U8, DType::BF16, DType::F32, DType::F64][..]),
        mut shape in prop::collection::vec(0..5usize, 1..4),
        // Makes gaps that are too long to read through.
        stretch in prop::sample::select(&[1, 700][..]),
        [stretched, dim, a, b] in any::<[usize; 4]>(),
    ) {
        let dims = shape.len();
        shape[stretched % dims] *= stretch;
        let (dim, (whole, checkpoint)) = (dim % dims, stored(dtype, &shape));
        let [a, b] = [a, b].map(|end| end % (shape[dim] + 1));
        let range = a.min(b)..a.max(b);
        let slice = checkpoint.load_slice("w", dim, range.clone()).unwrap();
        prop_assert_eq!(slice, whole.slice(dim, range).unwrap());
    }
}

#[test]
fn short_rows_are_read_in_several_batches() {
    let (whole, checkpoint) = stored(DType::U8, &[2500, 1000]);
    assert_eq!(checkpoint.load_slice("w", 1, 990..), whole.slice(1, 990..));
}

#[test]
fn only_the_slice_is_read() {
    let read_bytes = || -> Option<usize> {
        let counts = std::fs::read_to_string("/proc/thread-self/io").ok()?;
        counts.lines().find_map(|line| line.strip_prefix("rchar: "))?.parse().ok()
    };
    let (_, checkpoint) = stored(DType::F32, &[64, 4096]);
    for (dim, range) in [(0, 16..32), (1, 1024..2048)] {
        // The first allocation reads the machine's limits.
        checkpoint.load_slice("w", dim, range.clone()).unwrap();
        let Some(before) = read_bytes() else {
            return eprintln!("skipped: this kernel does not count a thread's reads");
        };
        let len_bytes = checkpoint.load_slice("w", dim, range).unwrap().len_bytes();
        let read = read_bytes().unwrap() - before;
        assert!((len_bytes..len_bytes + 16_384).contains(&read), "{read} for {len_bytes}");
    }
}

#[test]
fn a_packed_type_is_sliced_on_whole_bytes() {
    let (whole, checkpoint) = stored(DType::F4, &[2, 6]);
    let bytes = whole.as_bytes().unwrap();
    let slice = checkpoint.load_slice("w", 1, 2..4).unwrap();
    assert_eq!(slice.as_bytes(), Ok(&[bytes[1], bytes[4]][..]));
    assert_refused(checkpoint.load_slice("w", 1, 1..3), &["\"w\"", "whole bytes"]);
}

#[test]
fn a_slice_outside_the_tensor_is_refused() {
    let (_, checkpoint) = stored(DType::F32, &[2, 3]);
    assert_refused(checkpoint.load_slice("w", 2, ..), &["\"w\"", "[2, 3]", "no dimension 2"]);
    assert_refused(checkpoint.load_slice("w", 1, 2..=usize::MAX), &["\"w\"", "no range"]);
}
