//! Finding, checking and writing changes, on seeded blocks of the host's.

use fastrand::Rng;
use stayput_gpu_objects::delta::{Change, Delta, Write, write_all};
use stayput_gpu_objects::{BoxError, DType, Envelope, Tensor};

fn noise(rng: &mut Rng, dtype: DType, shape: &[usize]) -> Tensor {
    let mut tensor = Tensor::zeros(dtype, shape).unwrap();
    rng.fill(tensor.make_mut_bytes().unwrap());
    tensor
}

fn flipped(rng: &mut Rng, tensor: &Tensor, bits: usize) -> Tensor {
    let mut copy = tensor.copy().unwrap();
    let bytes = copy.make_mut_bytes().unwrap();
    (0..bits).for_each(|_| bytes[rng.usize(..bytes.len())] ^= 1 << rng.u8(..8));
    copy
}

/// A tensor, and a block of it that is not empty.
fn case(rng: &mut Rng) -> (Tensor, Vec<std::ops::Range<usize>>) {
    let dtype = rng.choice([DType::U8, DType::BF16, DType::F32, DType::C64]).unwrap();
    let dims = rng.usize(1..=3);
    let shape = Vec::from_iter((0..dims).map(|_| rng.usize(1..[20_000, 150, 30][dims - 1])));
    let range =
        |&len: &usize| if rng.bool() { 0..len } else { rng.usize(..=len / 3)..len - len / 5 };
    let block = shape.iter().map(range).collect();
    (noise(rng, dtype, &shape), block)
}

#[test]
fn a_change_makes_the_old_block_the_new_one_and_no_other_block_passes_for_the_old() {
    let mut deltas = 0;
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let (mut tensor, block) = case(rng);
        let old = tensor.block(&block).unwrap().copy().unwrap();
        let bits = old.numel() * rng.choice([0, 1, 10, 100]).unwrap() / 100;
        let new = flipped(rng, &old, bits);
        let change = Change::between(&old, new.clone()).unwrap();
        if let Change::Delta(delta) = &change {
            deltas += 1;
            assert!(delta.mends(&tensor.block(&block).unwrap()).unwrap(), "seed {seed}");
            // Unless the delta overwrites the element that differs.
            let mut other = flipped(rng, &old, 1);
            let passes = delta.mends(&other).unwrap();
            let block = other.shape().iter().map(|&len| 0..len).collect();
            write_all([(&mut other, &[Write { block, change: change.clone() }][..])]).unwrap();
            assert_eq!(passes, other == new, "seed {seed}");
        }
        let mut expected = tensor.clone();
        expected.write_block(&Vec::from_iter(block.iter().map(|it| it.start)), &new).unwrap();
        write_all([(&mut tensor, &[Write { block, change }][..])]).unwrap();
        assert!(tensor == expected, "seed {seed}");
    }
    assert!((200..280).contains(&deltas), "{deltas}");
}

#[test]
fn the_checksum_tells_equal_elements_in_other_places_apart() {
    let zeros = Tensor::zeros(DType::U64, &[2048]).unwrap();
    let one_at = |place| Tensor::from_fn(&[2048], |at| u64::from(at == place)).unwrap();
    let Change::Delta(same) = Change::between(&one_at(3), one_at(3)).unwrap() else { panic!() };
    assert!(!same.mends(&zeros).unwrap());
    (0..2048).for_each(|place| assert_eq!(same.mends(&one_at(place)).unwrap(), place == 3));
}

#[test]
fn a_garbled_delta_is_refused_and_writes_nothing_outside_its_block() {
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let (before, block) = case(rng);
        let view = before.block(&block).unwrap();
        let count = rng.usize(1..40);
        let len_bytes = (count * view.dtype().bits() / 8).next_multiple_of(4)
            + 4 * view.len_bytes().div_ceil(4096)
            + 2 * count;
        let words = len_bytes.div_ceil(8) + rng.usize(..4) / 3;
        let mut data = noise(rng, DType::U64, &[words]);
        // Small numbers are more often in range.
        data.make_mut::<u64>().unwrap().iter_mut().for_each(|it| *it &= 0x0000_001f_0000_001f);
        let forged = Envelope::encode::<_, BoxError>(&(rng.u64(..), count, Some(data))).unwrap();
        let delta: Delta = forged.decode().unwrap();
        assert!(!delta.mends(&view).unwrap(), "seed {seed}");

        let (mut after, offsets) =
            (before.clone(), Vec::from_iter(block.iter().map(|it| it.start)));
        let _ = write_all([(&mut after, &[Write { block, change: Change::Delta(delta) }][..])]);
        after.write_block(&offsets, &view).unwrap();
        assert!(after == before, "seed {seed}");
    }
}

#[test]
fn large_whole_blocks_are_written_at_any_alignment() {
    let rng = &mut Rng::with_seed(1);
    let mut tensor = noise(rng, DType::U8, &[1500, 4001]);
    let (new, mut expected) = (noise(rng, DType::U8, &[1499, 3900]), tensor.clone());
    expected.write_block(&[1, 7], &new).unwrap();
    let write = Write { block: vec![1..1500, 7..3907], change: Change::Whole(new) };
    write_all([(&mut tensor, &[write][..])]).unwrap();
    assert!(tensor == expected);
}
