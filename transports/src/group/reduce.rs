//! Reductions on the host. Ranks are combined in their order, so every rank gets the same bits.

use bytemuck::{Pod, cast_slice_mut};
use half::{bf16, f16};
use stayput_cpu_kernels::fill_in_blocks;
use stayput_gpu_objects::{DType, Device, Element, ReduceOp, Tensor, TensorError};

use crate::TransportError;

/// How many elements are combined at a time. They stay in registers.
const BLOCK: usize = 64;

trait Number: Element + Pod {
    /// What partial results are kept in.
    type Wide: Copy + Default;

    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;
    fn reduce(op: ReduceOp, parts: &[&[Self]], target: &mut [Self]);
}

fn fold<T: Number>(
    parts: &[&[T]],
    target: &mut [T],
    combine: impl Fn(T::Wide, T::Wide) -> T::Wide + Sync,
    finish: impl Fn(T::Wide) -> T::Wide + Sync,
) {
    let (last, earlier) = parts.split_last().expect("a group has a member");
    let Some((first, middle)) = earlier.split_first() else { return target.copy_from_slice(last) };
    fill_in_blocks(
        cast_slice_mut(target),
        #[inline(always)]
        |offset_bytes, target| {
            let (start, target) = (offset_bytes / size_of::<T>(), cast_slice_mut::<_, T>(target));
            if middle.is_empty() {
                let end = start + target.len();
                for ((target, a), b) in
                    target.iter_mut().zip(&first[start..end]).zip(&last[start..end])
                {
                    *target = T::narrow(finish(combine(a.widen(), b.widen())));
                }
                return;
            }
            for (start, target) in (start..).step_by(BLOCK).zip(target.chunks_mut(BLOCK)) {
                let (mut partial, at) = ([T::Wide::default(); BLOCK], start..start + target.len());
                partial
                    .iter_mut()
                    .zip(&first[at.clone()])
                    .for_each(|(partial, a)| *partial = a.widen());
                for part in middle {
                    partial
                        .iter_mut()
                        .zip(&part[at.clone()])
                        .for_each(|(a, b)| *a = combine(*a, b.widen()));
                }
                for ((target, b), a) in target.iter_mut().zip(&last[at]).zip(&partial) {
                    *target = T::narrow(finish(combine(*a, b.widen())));
                }
            }
        },
    );
}

macro_rules! numbers {
    (
        integers { $($integer:ty),* }
        floats { $($float:ty as $wide:ty: $narrow:expr),* }
    ) => {
        $(impl Number for $integer {
            type Wide = Self;

            fn widen(self) -> Self { self }
            fn narrow(wide: Self) -> Self { wide }

            fn reduce(op: ReduceOp, parts: &[&[Self]], target: &mut [Self]) {
                match op {
                    ReduceOp::Sum => fold(parts, target, Self::wrapping_add, |x| x),
                    ReduceOp::Product => fold(parts, target, Self::wrapping_mul, |x| x),
                    ReduceOp::Min => fold(parts, target, Ord::min, |x| x),
                    ReduceOp::Max => fold(parts, target, Ord::max, |x| x),
                    _ => unreachable!("it has been checked"),
                }
            }
        })*

        $(impl Number for $float {
            type Wide = $wide;

            fn widen(self) -> $wide { self.into() }
            fn narrow(wide: $wide) -> Self { $narrow(wide) }

            fn reduce(op: ReduceOp, parts: &[&[Self]], target: &mut [Self]) {
                let count = parts.len() as $wide;
                match op {
                    ReduceOp::Sum => fold(parts, target, |a, b| a + b, |x| x),
                    ReduceOp::Mean => fold(parts, target, |a, b| a + b, |x| x / count),
                    ReduceOp::Product => fold(parts, target, |a, b| a * b, |x| x),
                    ReduceOp::Min => fold(parts, target, |a, b| if a < b || a.is_nan() { a } else { b }, |x| x),
                    ReduceOp::Max => fold(parts, target, |a, b| if a > b || a.is_nan() { a } else { b }, |x| x),
                    _ => unreachable!("it has been checked"),
                }
            }
        })*

        /// Why tensors of this type cannot be reduced so, if they cannot.
        pub(super) fn check(dtype: DType, op: ReduceOp) -> Result<(), TransportError> {
            match dtype {
                $(<$float>::DTYPE)|* => Ok(()),
                $(<$integer>::DTYPE)|* if op != ReduceOp::Mean => Ok(()),
                $(<$integer>::DTYPE)|* => Err(format!("{dtype} has no mean; take the sum, or use floats").into()),
                _ => Err(format!(
                    "{dtype} cannot be reduced; use one of {}",
                    [$(<$integer>::DTYPE,)* $(<$float>::DTYPE),*].map(|each| each.to_string()).join(", ")
                ).into()),
            }
        }

        /// Reduces contiguous host tensors of one shape and one [checked](check) type.
        pub(super) fn reduce(op: ReduceOp, parts: &[Tensor]) -> Result<Tensor, TensorError> {
            match parts[0].dtype() {
                $(<$integer>::DTYPE => typed::<$integer>(op, parts),)*
                $(<$float>::DTYPE => typed::<$float>(op, parts),)*
                _ => unreachable!("it has been checked"),
            }
        }
    };
}

numbers! {
    integers { u8, i8, u32, i32, u64, i64 }
    floats { f16 as f32: f16::from_f32, bf16 as f32: bf16::from_f32, f32 as f32: f32::from, f64 as f64: f64::from }
}

fn typed<T: Number>(op: ReduceOp, parts: &[Tensor]) -> Result<Tensor, TensorError> {
    let mut result = Tensor::allocate(Device::CPU, T::DTYPE, parts[0].shape())?;
    let parts = parts.iter().map(Tensor::as_slice).collect::<Result<Vec<_>, _>>()?;
    T::reduce(op, &parts, result.make_mut()?);
    Ok(result)
}

/// One rank's rows of a tensor. If they do not divide, the first ranks get one more.
pub(super) fn share(tensor: &Tensor, rank: usize, size: usize) -> Result<Tensor, TensorError> {
    let rows = tensor.shape()[0];
    let start = |rank: usize| rank * (rows / size) + rank.min(rows % size);
    tensor.slice(0, start(rank)..start(rank + 1))
}
