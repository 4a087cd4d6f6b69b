//! Host tensors as [ndarray] views.

#[doc(no_inline)]
pub use ::ndarray::{self, ArrayViewD, ArrayViewMutD};
use ::ndarray::{ArrayRef, Dimension, IxDyn, ShapeBuilder};
use stayput_gpu_objects::{Element, Tensor};

use crate::InteropError;

fn failed(cause: impl ToString) -> InteropError {
    InteropError::of("ndarray", cause)
}

/// Views a host tensor of any layout, with no copy.
pub fn view<T: Element>(tensor: &Tensor) -> Result<ArrayViewD<'_, T>, InteropError> {
    let (shape, elements) = (IxDyn(tensor.shape()), tensor.as_span()?);
    match tensor.numel() {
        0 => ArrayViewD::from_shape(shape, elements),
        _ => ArrayViewD::from_shape(shape.strides(IxDyn(tensor.strides())), elements),
    }
    .map_err(failed)
}

/// Views a host tensor for writing. As with [`Tensor::make_mut`], it becomes a copy first unless
/// it [is unique](Tensor::is_unique).
pub fn view_mut<T: Element>(tensor: &mut Tensor) -> Result<ArrayViewMutD<'_, T>, InteropError> {
    ArrayViewMutD::from_shape(IxDyn(tensor.shape()), tensor.make_mut()?).map_err(failed)
}

/// A contiguous host copy of an array. To spare the copy, compute into [`view_mut`] instead.
pub fn from_array<T: Element, D: Dimension>(
    array: &ArrayRef<T, D>,
) -> Result<Tensor, InteropError> {
    let mut elements = array.iter();
    Ok(match array.as_slice() {
        Some(elements) => Tensor::from_slice(array.shape(), elements)?,
        None => Tensor::from_fn(array.shape(), |_| *elements.next().expect("one for each"))?,
    })
}
