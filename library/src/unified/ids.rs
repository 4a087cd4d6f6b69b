//! The forms in which a gather takes its ids.

use std::borrow::Cow;

use stayput_gpu_objects::{DType, Device, Element, Tensor};

use super::TableError;
use super::error::Result;

/// The ids of some rows: borrowed `i64`s, or a tensor of `i64`, `i32`, `u64` or `u32` on any device.
#[derive(Clone, Copy, Debug)]
pub struct RowIds<'a>(Form<'a>);

#[derive(Clone, Copy, Debug)]
enum Form<'a> {
    Slice(&'a [i64]),
    Tensor(&'a Tensor),
}

impl<'a> From<&'a [i64]> for RowIds<'a> {
    fn from(ids: &'a [i64]) -> Self {
        Self(Form::Slice(ids))
    }
}

impl<'a, const N: usize> From<&'a [i64; N]> for RowIds<'a> {
    fn from(ids: &'a [i64; N]) -> Self {
        Self(Form::Slice(ids))
    }
}

impl<'a> From<&'a Vec<i64>> for RowIds<'a> {
    fn from(ids: &'a Vec<i64>) -> Self {
        Self(Form::Slice(ids))
    }
}

impl<'a> From<&'a Tensor> for RowIds<'a> {
    fn from(ids: &'a Tensor) -> Self {
        Self(Form::Tensor(ids))
    }
}

impl<'a> RowIds<'a> {
    pub(super) fn shape(self) -> Vec<usize> {
        match self.0 {
            Form::Slice(ids) => vec![ids.len()],
            Form::Tensor(ids) => ids.shape().to_vec(),
        }
    }

    /// The ids, if `reader` can use them as they are.
    pub(super) fn on(self, reader: Device) -> Option<&'a Tensor> {
        let Form::Tensor(ids) = self.0 else { return None };
        (ids.device() == reader && ids.dtype() == DType::I64 && ids.is_contiguous()).then_some(ids)
    }

    /// `rows` is for the error about an id that is too large even for this form.
    pub(super) fn on_host(self, rows: usize) -> Result<Cow<'a, [i64]>> {
        fn widen<T: Element + Into<i128>>(ids: &Tensor, rows: usize) -> Result<Vec<i64>> {
            let each = |id: i128| id.try_into().map_err(|_| TableError::Id { id, rows });
            ids.to_vec::<T>()?.into_iter().map(|id| each(id.into())).collect()
        }
        let ids = match self.0 {
            Form::Slice(ids) => return Ok(ids.into()),
            Form::Tensor(ids) => ids,
        };
        Ok(match ids.dtype() {
            DType::I64 => ids.to_vec()?.into(),
            DType::I32 => widen::<i32>(ids, rows)?.into(),
            DType::U64 => widen::<u64>(ids, rows)?.into(),
            DType::U32 => widen::<u32>(ids, rows)?.into(),
            other => {
                return Err(TableError::usage(format!(
                    "ids are i64, i32, u64 or u32, not {other}"
                )));
            }
        })
    }
}
