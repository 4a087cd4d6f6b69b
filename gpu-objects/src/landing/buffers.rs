//! The caller's own tensors, taken over for the length of a fetch.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::matching::pair;
use crate::codec::Structure;
use crate::envelope::Tables;
use crate::layout::Layout;
use crate::{
    CodecError, DType, Device, Fences, Hold, Manifest, Region, RegionMut, Tensor, TensorError,
    codec,
};

/// The tensors of a value, in the order in which it serializes, with what it takes to rebuild it.
pub struct Buffers {
    body: Vec<u8>,
    holds: Vec<Hold>,
    structure: Structure,
    /// Each position's buffer. Tied tensors share one.
    pub(super) positions: Vec<usize>,
    pub(super) buffers: Vec<Buffer>,
}

pub(super) struct Buffer {
    pub dtype: DType,
    pub layout: Layout,
    pub memory: Memory,
}

pub(super) enum Memory {
    Ours(RegionMut),
    /// Something else holds the storage, so it cannot be written.
    Shared(Region),
    /// Being filled as one of a landing's targets.
    Lent,
}

fn mismatch(reason: String) -> TensorError {
    TensorError::Buffers { reason }
}

impl Buffers {
    /// Takes the tensors out of `value`. If it cannot be rebuilt, it comes back with the reason.
    pub fn take<B: Serialize + DeserializeOwned>(value: B) -> Result<Self, (B, CodecError)> {
        let encoded = codec::encode(&value).and_then(|(body, tables, structure)| {
            let tables = Arc::new(tables);
            codec::decode::<B>(&body, Some(tables.clone()))?;
            Ok((body, Arc::into_inner(tables).expect("decoding has ended"), structure))
        });
        let (body, Tables { tensors, holds, .. }, structure) = match encoded {
            Ok(encoded) => encoded,
            Err(error) => return Err((value, error)),
        };
        drop(value);

        let mut distinct = Vec::new();
        let mut seen = FxHashMap::default();
        let place = |tensor: Tensor| {
            *seen.entry((tensor.region_key(), tensor.layout().clone())).or_insert_with(|| {
                distinct.push(tensor);
                distinct.len() - 1
            })
        };
        let positions = tensors.into_iter().map(place).collect();
        let claim = |tensor: Tensor| Buffer {
            dtype: tensor.dtype(),
            layout: tensor.layout().clone(),
            memory: RegionMut::claim(tensor.into_region())
                .map_or_else(Memory::Shared, Memory::Ours),
        };
        Ok(Self {
            body,
            holds,
            structure,
            positions,
            buffers: distinct.into_iter().map(claim).collect(),
        })
    }

    /// Marks the device work that may still use the buffers.
    pub fn fences(&self) -> Result<Fences, TensorError> {
        Fences::for_storages(self.buffers.iter().filter_map(|buffer| match &buffer.memory {
            Memory::Ours(region) => Some(&region.as_region().storage),
            Memory::Shared(_) | Memory::Lent => None,
        }))
    }

    /// Rebuilds the value that [`take`](Self::take) took apart.
    pub fn give_back<B: DeserializeOwned>(mut self) -> B {
        let tensors = self.take_tensors();
        let tables = Tables { tensors, holds: self.holds, ..Tables::default() };
        codec::decode(&self.body, Some(Arc::new(tables))).expect("it decoded when it was taken")
    }

    /// The tensor at each position.
    pub(super) fn take_tensors(&mut self) -> Vec<Tensor> {
        let rebuild = |Buffer { dtype, layout, memory }| {
            let region = match memory {
                Memory::Ours(region) => region.freeze(),
                Memory::Shared(region) => region,
                Memory::Lent => unreachable!("a landing returns what it borrowed"),
            };
            Tensor::from_region(region, dtype, layout).expect("it was a tensor before")
        };
        let distinct: Vec<_> = self.buffers.drain(..).map(rebuild).collect();
        self.positions.iter().map(|&buffer| distinct[buffer].clone()).collect()
    }

    pub(super) fn set_valid(&mut self, valid: bool) {
        for buffer in &mut self.buffers {
            if let Memory::Ours(region) = &mut buffer.memory {
                region.set_valid(valid);
            }
        }
    }

    /// Checks that the object's tensors can land here, and returns each buffer's source among them,
    /// and each one's position here.
    pub(super) fn sources(
        &self,
        manifest: &Manifest,
    ) -> Result<(Vec<usize>, Vec<usize>), TensorError> {
        let entries = manifest.value_tensors();
        if entries.len() != self.positions.len() {
            let (theirs, ours) = (entries.len(), self.positions.len());
            return Err(mismatch(format!(
                "the object has {theirs} tensors, and there are {ours} buffers"
            )));
        }
        let names = self.structure.names(entries.len());
        let places =
            pair(manifest.structure.names(entries.len()), names.clone()).map_err(mismatch)?;
        let mut sources = vec![None; self.buffers.len()];
        for (tensor, (entry, &position)) in entries.iter().zip(&places).enumerate() {
            let (index, name) = (self.positions[position], &names[position]);
            let Buffer { dtype, layout, memory } = &self.buffers[index];
            let refuse = |fault: &str| match name.0.is_empty() {
                true => Err(mismatch(format!("buffer {position} {fault}"))),
                false => Err(mismatch(format!("buffer {name} {fault}"))),
            };
            let Memory::Ours(region) = memory else {
                return refuse(
                    "shares its memory with another tensor or a reader; pass a copy() of it",
                );
            };
            let device = Device::arrival(&manifest.kinds[manifest.regions[entry.region].kind]);
            if (*dtype, layout.shape(), region.device())
                != (entry.dtype, entry.layout.shape(), device)
            {
                return refuse(&format!(
                    "is {dtype} {:?} on {}, and the object's tensor is {} {:?} on {device}",
                    layout.shape(),
                    region.device(),
                    entry.dtype,
                    entry.layout.shape(),
                ));
            }
            if !layout.is_contiguous() {
                return refuse("is a strided view; pass a contiguous() one");
            }
            match sources[index].map(|first: usize| &entries[first]) {
                None => sources[index] = Some(tensor),
                Some(first) if (first.region, &first.layout) == (entry.region, &entry.layout) => {}
                Some(_) => {
                    return refuse("is tied to another, and the object's tensor is not");
                }
            }
        }
        Ok((sources.into_iter().flatten().collect(), places))
    }
}
