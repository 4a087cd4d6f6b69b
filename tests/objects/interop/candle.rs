use anyhow::Result;
use stayput::candle::candle_core::{self, DType as Type, Device::Cpu};
use stayput::candle::{Candle, from_candle, to_candle};
use stayput::prelude::*;

use crate::support::stats;

/// 1 to 6, as two rows.
fn matrix() -> candle_core::Tensor {
    candle_core::Tensor::new(&[[1f32, 2.0, 3.0], [4.0, 5.0, 6.0]], &Cpu).unwrap()
}

fn rows(tensor: &candle_core::Tensor) -> Vec<Vec<f32>> {
    tensor.to_dtype(Type::F32).unwrap().to_vec2().unwrap()
}

#[test]
fn every_type_and_layout_crosses_both_ways() {
    for (theirs, ours) in [
        (Type::U8, DType::U8),
        (Type::U32, DType::U32),
        (Type::I16, DType::I16),
        (Type::I32, DType::I32),
        (Type::I64, DType::I64),
        (Type::F8E4M3, DType::F8E4M3),
        (Type::BF16, DType::BF16),
        (Type::F16, DType::F16),
        (Type::F32, DType::F32),
        (Type::F64, DType::F64),
    ] {
        let whole = matrix().to_dtype(theirs).unwrap();
        let all = from_candle(&whole).unwrap();
        assert_eq!((all.dtype(), all.shape()), (ours, &[2, 3][..]));
        for (view, same) in [
            (whole.t(), all.transpose(0, 1)),
            (whole.narrow(0, 1, 1), all.slice(0, 1..)),
            (whole.narrow(1, 1, 2), all.slice(1, 1..)),
        ] {
            let (view, same) = (view.unwrap(), same.unwrap());
            assert_eq!(from_candle(&view).as_ref(), Ok(&same));
            let back = to_candle(&same, &Cpu).unwrap();
            assert_eq!((back.dtype(), rows(&back)), (theirs, rows(&view)));
        }
    }
    assert_eq!(from_candle(&matrix()).unwrap().to_vec(), Ok(vec![1f32, 2.0, 3.0, 4.0, 5.0, 6.0]));
}

#[test]
fn a_scalar_and_an_empty_tensor_cross_and_a_type_that_candle_lacks_is_an_error() {
    for shape in [&[][..], &[0, 3]] {
        let tensor = Tensor::full(shape, 2.5f32).unwrap();
        assert_eq!(from_candle(&to_candle(&tensor, &Cpu).unwrap()), Ok(tensor));
    }
    let error = to_candle(&Tensor::full(&[1], true).unwrap(), &Cpu).unwrap_err();
    assert_eq!(error.to_string(), "candle: it cannot compute with bool; convert it first");
}

#[derive(Serialize, Deserialize)]
struct Output {
    step: u32,
    layers: Vec<Candle>,
}

#[derive(Default)]
struct Model;

#[stayput::actor]
impl Model {
    fn run(&self) -> Result<Output> {
        Ok(Output { step: 7, layers: vec![matrix().into(), matrix().t()?.into()] })
    }

    fn pass_on(&self, output: Output) -> Output {
        output
    }

    fn product(&self, Output { layers, step }: Output) -> Result<Candle> {
        let product = layers[0].to_candle(&Cpu)?.matmul(&layers[1].to_candle(&Cpu)?)?;
        Ok((product + f64::from(step))?.into())
    }
}

#[stayput::test]
async fn candle_tensors_are_fields_of_a_result_and_are_passed_on_with_no_copy() {
    let model = async || Model::spawn().await.unwrap();
    let (first, middle, last) = (model().await, model().await, model().await);
    let passed = middle.pass_on(first.run());
    let product = last.product(&passed).await.unwrap();
    assert_eq!(rows(&product.to_candle(&Cpu).unwrap()), [[21.0, 39.0], [39.0, 84.0]]);
    assert_eq!(stats(&middle).await.host_used_bytes, 0);
}
