//! Copies by way of host memory. candle keeps those elements in a `Vec` of its own.

use candle_core::{CpuStorage, Storage};
use stayput_gpu_objects::{DType, Device, Element, Tensor};

use super::{failed, types};
use crate::InteropError;

pub(super) fn from_candle(tensor: &candle_core::Tensor) -> Result<Tensor, InteropError> {
    let on_host = tensor.to_device(&candle_core::Device::Cpu).map_err(failed)?;
    let packed = on_host.contiguous().map_err(failed)?;
    let (storage, layout) = packed.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { unreachable!("it was moved to the host") };
    fn copy<T: Element>(all: &[T], layout: &candle_core::Layout) -> Result<Tensor, InteropError> {
        let elements = all.get(layout.start_offset()..).unwrap_or(&[]);
        Ok(Tensor::from_slice(layout.dims(), &elements[..layout.shape().elem_count()])?)
    }
    match storage {
        CpuStorage::U8(all) => copy(all, layout),
        CpuStorage::U32(all) => copy(all, layout),
        CpuStorage::I16(all) => copy(all, layout),
        CpuStorage::I32(all) => copy(all, layout),
        CpuStorage::I64(all) => copy(all, layout),
        CpuStorage::BF16(all) => copy(all, layout),
        CpuStorage::F16(all) => copy(all, layout),
        CpuStorage::F32(all) => copy(all, layout),
        CpuStorage::F64(all) => copy(all, layout),
        CpuStorage::F8E4M3(all) => {
            let elements = all.iter().skip(layout.start_offset()).take(packed.elem_count());
            let bytes: Vec<_> = elements.map(|element| element.to_bits()).collect();
            Ok(Tensor::from_bytes(DType::F8E4M3, layout.dims(), &bytes)?)
        }
        _ => Err(types::placeholder(packed.dtype())),
    }
}

pub(super) fn to_candle(
    tensor: &Tensor,
    device: &candle_core::Device,
) -> Result<candle_core::Tensor, InteropError> {
    let dtype = types::theirs(tensor.dtype())?;
    let packed = tensor.to_device(Device::CPU)?.contiguous()?;
    match packed.numel() {
        0 => candle_core::Tensor::zeros(packed.shape(), dtype, device),
        _ => {
            candle_core::Tensor::from_raw_buffer(packed.as_bytes()?, dtype, packed.shape(), device)
        }
    }
    .map_err(failed)
}
