use stayput::ndarray::ndarray::array;
use stayput::ndarray::{from_array, view, view_mut};
use stayput::prelude::*;
use stayput::{InteropError, TensorError};

#[test]
fn a_view_of_any_layout_shares_the_tensors_memory() {
    let array = array![[1, 2, 3], [4, 5, 6]];
    let tensor = from_array(&array).unwrap();
    let start = tensor.as_slice::<i32>().unwrap().as_ptr();
    for (ours, expected, offset) in [
        (tensor.transpose(0, 1), array.t().to_owned(), 0),
        (tensor.slice(1, 1..), array![[2, 3], [5, 6]], 1),
        (tensor.slice(0, 1..).unwrap().broadcast_to(&[2, 3]), array![[4, 5, 6], [4, 5, 6]], 3),
    ] {
        let ours = ours.unwrap();
        let seen = view::<i32>(&ours).unwrap();
        assert_eq!(
            (seen.to_owned(), seen.as_ptr()),
            (expected.into_dyn(), start.wrapping_add(offset))
        );
        assert_eq!(from_array(&seen).as_ref(), Ok(&ours));
    }
    for shape in [&[][..], &[3, 0]] {
        assert_eq!(view::<u8>(&Tensor::full(shape, 1u8).unwrap()).unwrap().shape(), shape);
    }
    assert!(matches!(view::<f32>(&tensor), Err(InteropError::Tensor(TensorError::DType { .. }))));
}

#[test]
fn a_write_through_a_view_is_in_place_unless_something_else_holds_the_tensor() {
    let mut tensor = Tensor::full(&[2, 2], 1f32).unwrap();
    let start = tensor.as_slice::<f32>().unwrap().as_ptr();
    assert_eq!(view_mut::<f32>(&mut tensor).unwrap().as_ptr(), start);
    let reader = tensor.clone();
    view_mut::<f32>(&mut tensor).unwrap()[[1, 0]] = 5.0;
    assert_eq!(tensor.to_vec(), Ok(vec![1f32, 1.0, 5.0, 1.0]));
    assert_eq!(reader.to_vec(), Ok(vec![1f32; 4]));
}
