//! Where a fetched object's bytes land: views, fresh memory or the caller's own buffers.
//!
//! Invariants:
//! 1. A landing owns every target, so whoever holds it knows that nothing writes to them.
//! 2. The caller's buffers are checked before any is written, and are invalid from the first write
//!    until the last.

mod buffers;
mod matching;

use std::mem;

pub use buffers::Buffers;
use buffers::Memory;
use rustc_hash::FxHashMap;

use crate::envelope::{Body, Tables};
use crate::tensor::copy_elements;
use crate::{Device, Envelope, Hold, Manifest, Region, RegionMut, Tensor, TensorError};

/// One fetch's destination. Fill it with views or targets for each kind, then finish it.
pub struct Landing {
    manifest: Manifest,
    views: Vec<Option<Region>>,
    transfers: Vec<Transfer>,
    buffers: Option<Buffers>,
    /// For each of the caller's buffers, the tensor that it receives.
    sources: Vec<usize>,
    /// For each tensor, the position among the caller's that it goes to.
    places: Vec<usize>,
}

/// The targets of the regions of one kind of device.
struct Transfer {
    kind: String,
    targets: Vec<RegionMut>,
    /// For each target, its region, and the caller's buffer that it is.
    places: Vec<(usize, Option<usize>)>,
}

fn malformed() -> TensorError {
    TensorError::shape(&[], "the producer's description of the object is malformed")
}

impl Landing {
    /// A landing in views and fresh memory.
    pub fn new(manifest: Manifest) -> Result<Self, TensorError> {
        if !manifest.is_consistent() {
            return Err(malformed());
        }
        let views = manifest.regions.iter().map(|_| None).collect();
        Ok(Self {
            manifest,
            views,
            transfers: Vec::new(),
            buffers: None,
            sources: Vec::new(),
            places: Vec::new(),
        })
    }

    /// A landing whose source is an envelope in this process, ready to finish.
    pub fn from_envelope(envelope: &Envelope) -> Self {
        let (manifest, regions) = Manifest::of(envelope);
        Self::from_regions(manifest, regions)
    }

    pub(crate) fn from_regions(manifest: Manifest, regions: Vec<Region>) -> Self {
        let views = regions.into_iter().map(Some).collect();
        Self {
            manifest,
            views,
            transfers: Vec::new(),
            buffers: None,
            sources: Vec::new(),
            places: Vec::new(),
        }
    }

    /// Makes the caller's buffers the destination. They stay in `buffers` if they do not fit.
    pub fn redirect(&mut self, buffers: &mut Option<Buffers>) -> Result<(), TensorError> {
        if let Some(checked) = buffers {
            (self.sources, self.places) = checked.sources(&self.manifest)?;
            checked.set_valid(false);
            self.buffers = buffers.take();
        }
        Ok(())
    }

    /// What is being fetched.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// The size of each region of `kind`.
    pub fn lens_bytes(&self, kind: &str) -> Vec<usize> {
        self.manifest.moving(kind).map(|region| self.manifest.regions[region].len_bytes).collect()
    }

    /// Sets the regions of `kind` to views of the producer's memory.
    pub fn set_views(&mut self, kind: &str, views: Vec<Region>) {
        for (region, view) in self.manifest.moving(kind).zip(views) {
            self.views[region] = Some(view);
        }
    }

    /// The memory to receive the regions of `kind` into. A retry gets the same again.
    pub fn targets(&mut self, kind: &str) -> Result<&mut [RegionMut], TensorError> {
        self.replace_taken()?;
        let known = self.transfers.iter().position(|transfer| transfer.kind == kind);
        let index = known.unwrap_or_else(|| {
            self.transfers.push(Transfer {
                kind: kind.to_owned(),
                targets: Vec::new(),
                places: Vec::new(),
            });
            self.transfers.len() - 1
        });
        let transfer = &mut self.transfers[index];
        // A buffer can be written directly when its tensor is its region, byte for byte.
        let entries = self.sources.iter().map(|&source| &self.manifest.tensors[source]).enumerate();
        let direct: FxHashMap<usize, usize> = entries
            .filter(|(_, entry)| entry.layout.is_contiguous())
            .map(|(buffer, entry)| (entry.region, buffer))
            .collect();
        for region in self.manifest.moving(kind).skip(transfer.targets.len()) {
            let buffer = direct.get(&region).copied();
            let lent = buffer.zip(self.buffers.as_mut());
            let target =
                match lent.map(|(i, all)| mem::replace(&mut all.buffers[i].memory, Memory::Lent)) {
                    Some(Memory::Ours(target)) => target,
                    _ => RegionMut::allocate(
                        Device::arrival(kind),
                        self.manifest.regions[region].len_bytes,
                    )?,
                };
            transfer.targets.push(target);
            transfer.places.push((region, buffer));
        }
        Ok(&mut transfer.targets)
    }

    /// Writes a part of a region, once the [`targets`](Self::targets) of its kind have been made.
    pub fn write(
        &mut self,
        region: usize,
        offset_bytes: usize,
        bytes: &[u8],
    ) -> Result<(), TensorError> {
        let target = self.transfers.iter_mut().find_map(|transfer| {
            let at = transfer.places.binary_search_by_key(&region, |place| place.0).ok()?;
            transfer.targets.get_mut(at)
        });
        target.ok_or_else(malformed)?.write(offset_bytes, bytes)
    }

    /// Makes the value from what has landed. After an error, [`abandon`](Self::abandon) it.
    pub fn finish(&mut self, holds: Vec<Hold>) -> Result<Envelope, TensorError> {
        for (view, entry) in self.views.iter_mut().zip(&self.manifest.regions) {
            if entry.len_bytes == 0 {
                let device = Device::arrival(&self.manifest.kinds[entry.kind]);
                *view = Some(RegionMut::allocate(device, 0)?.freeze());
            }
        }
        if self.replace_taken()? {
            return Err(TensorError::shape(&[], "a transport kept a target that it had taken"));
        }
        self.copy_to_buffers()?;
        self.return_targets();

        let tensor = |index: usize| {
            let entry = &self.manifest.tensors[index];
            let region = self.views[entry.region].clone().ok_or_else(malformed)?;
            Tensor::from_region(region, entry.dtype, entry.layout.clone())
        };
        let count = self.manifest.value_tensors().len();
        let body = match &self.manifest.body {
            Some(bytes) => Body::Inline(bytes.clone()),
            None => Body::Stored(Box::new(tensor(count)?)),
        };
        let tensors = match self.buffers.take() {
            Some(mut buffers) => {
                buffers.set_valid(true);
                let tensors = buffers.take_tensors();
                self.places.iter().map(|&place| tensors[place].clone()).collect()
            }
            None => (0..count).map(tensor).collect::<Result<_, _>>()?,
        };
        self.views.clear();
        let Manifest { first_tensor, first_hold, .. } = self.manifest;
        let mut envelope = Envelope::new(body, Tables { tensors, holds, first_tensor, first_hold });
        envelope.structure = self.manifest.structure.clone();
        Ok(envelope)
    }

    /// Gives the caller's buffers back, marked invalid, unless one that a transport has taken
    /// cannot be replaced.
    pub fn abandon(mut self) -> Option<Buffers> {
        self.buffers.as_ref()?;
        self.replace_taken().ok()?;
        self.return_targets();
        self.buffers
    }

    /// Gives fresh memory to each target that a transport has [taken](RegionMut::take). True if
    /// there was one.
    fn replace_taken(&mut self) -> Result<bool, TensorError> {
        let mut replaced = false;
        for transfer in &mut self.transfers {
            for (target, &(region, buffer)) in transfer.targets.iter_mut().zip(&transfer.places) {
                let len_bytes = self.manifest.regions[region].len_bytes;
                if target.len_bytes() != len_bytes {
                    *target = RegionMut::allocate(target.device(), len_bytes)?;
                    target.set_valid(buffer.is_none());
                    replaced = true;
                }
            }
        }
        Ok(replaced)
    }

    /// Fills the buffers that were not written directly.
    fn copy_to_buffers(&mut self) -> Result<(), TensorError> {
        let Some(buffers) = &mut self.buffers else { return Ok(()) };
        let mut landed: Vec<Option<&Region>> = self.views.iter().map(Option::as_ref).collect();
        for transfer in &self.transfers {
            for (target, &(region, _)) in transfer.targets.iter().zip(&transfer.places) {
                landed[region] = Some(target.as_region());
            }
        }
        for (buffer, &source) in buffers.buffers.iter_mut().zip(&self.sources) {
            if let Memory::Ours(target) = &mut buffer.memory {
                let entry = &self.manifest.tensors[source];
                let region = landed[entry.region].ok_or_else(malformed)?;
                copy_elements(region, entry.dtype, &entry.layout, target)?;
            }
        }
        Ok(())
    }

    fn return_targets(&mut self) {
        for transfer in self.transfers.drain(..) {
            for (target, (region, buffer)) in transfer.targets.into_iter().zip(transfer.places) {
                match buffer.zip(self.buffers.as_mut()) {
                    Some((index, all)) => all.buffers[index].memory = Memory::Ours(target),
                    None => self.views[region] = Some(target.freeze()),
                }
            }
        }
    }
}
