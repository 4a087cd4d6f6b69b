#![allow(unsafe_code)]

use stayput::dlpack::{from_dlpack, into_dlpack, to_dlpack};
use stayput::prelude::*;

#[test]
fn every_type_of_whole_bytes_comes_back_as_it_left_and_the_others_are_refused() {
    for &dtype in DType::ALL {
        let tensor = Tensor::zeros(dtype, &[2, 4]).unwrap();
        match to_dlpack(&tensor) {
            // SAFETY: the export holds the tensor, which nothing writes.
            Ok(lent) => assert_eq!(unsafe { from_dlpack(&lent) }, Ok(tensor)),
            Err(error) => assert!(dtype.bits() < 8, "{error}"),
        }
    }
}

#[test]
fn a_tensor_that_is_given_away_is_copied_only_if_something_else_holds_it() {
    let tensor = Tensor::full(&[8], 1u8).unwrap();
    let start = tensor.as_bytes().unwrap().as_ptr().addr();
    let address = |tensor| into_dlpack(tensor).unwrap().validate().unwrap().data_ptr().addr();
    assert_ne!(address(tensor.clone()), start);
    assert_eq!(address(tensor), start);
}
