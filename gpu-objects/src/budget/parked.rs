//! A value some of whose bytes have been moved down: from a device to the host, or on to disk.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::file::Extent;
use crate::storage::Storage;
use crate::{Device, Envelope, Hold, Landing, Manifest, Region, RegionMut, StorageId, TensorError};

/// The allocations on one device that nothing but one value holds, with their sizes.
pub struct Freeable(FxHashMap<StorageId, u64>);

impl Freeable {
    fn among<'a>(storages: impl Iterator<Item = &'a Storage>, device: Device) -> Self {
        let mut clones = FxHashMap::<_, (&Storage, usize)>::default();
        for storage in storages.filter(|storage| storage.device() == device) {
            clones.entry(storage.id()).or_insert((storage, 0)).1 += 1;
        }
        clones.retain(|_, (storage, count)| storage.is_held_by_only(*count));
        Self(
            clones.into_iter().map(|(id, (storage, _))| (id, storage.len_bytes() as u64)).collect(),
        )
    }

    /// An envelope's.
    pub fn of(envelope: &Envelope, device: Device) -> Self {
        Self::among(envelope.tensors().map(|tensor| tensor.storage()), device)
    }

    /// Their total size.
    pub fn len_bytes(&self) -> u64 {
        self.0.values().sum()
    }
}

#[derive(Clone)]
enum Place {
    Memory(Region),
    Disk(Arc<Extent>),
}

/// All of an envelope but its bytes.
struct Frame {
    manifest: Manifest,
    holds: Vec<Hold>,
    published_on: Option<Arc<[String]>>,
}

/// A value that must be [restored](Self::restore) before it is read.
#[derive(Clone)]
pub struct Parked {
    frame: Arc<Frame>,
    /// For each region, the device that it belongs on, and where it is.
    regions: Vec<(Device, Place)>,
}

fn copy(source: &Region, device: Device) -> Result<Region, TensorError> {
    let mut target = RegionMut::allocate(device, source.len_bytes())?;
    match (source.as_host(), target.as_host_mut()) {
        (Some(bytes), _) => target.write(0, bytes)?,
        (None, bytes) => source.read(0, bytes.expect("one of the two is on the host"))?,
    }
    Ok(target.freeze())
}

impl Parked {
    /// The refs in the value that are revoked with it.
    pub fn members(&self) -> Vec<Hold> {
        self.frame.manifest.structure.members_in(&self.frame.holds)
    }

    /// With every byte still where it is. The device work before its publication must have ended.
    pub fn of(envelope: &Envelope) -> Self {
        let (manifest, regions) = Manifest::of(envelope);
        let frame = Frame {
            manifest,
            holds: envelope.holds().to_vec(),
            published_on: envelope.published_on.clone(),
        };
        let regions = regions.into_iter().map(|region| (region.device(), Place::Memory(region)));
        Self { frame: Arc::new(frame), regions: regions.collect() }
    }

    pub(crate) fn storages(&self) -> impl Iterator<Item = &Storage> {
        self.regions.iter().filter_map(|(_, place)| match place {
            Place::Memory(region) => Some(&region.storage),
            Place::Disk(_) => None,
        })
    }

    /// What only this holds on a device.
    pub fn freeable(&self, device: Device) -> Freeable {
        Freeable::among(self.storages(), device)
    }

    /// The size of its regions.
    pub fn len_bytes(&self) -> u64 {
        self.frame.manifest.lens_bytes().map(|len| len as u64).sum()
    }

    /// How many of those bytes are not on the device that they belong on.
    pub fn spilled_bytes(&self) -> u64 {
        let spilled = self.regions.iter().map(|(home, place)| match place {
            Place::Memory(region) if region.device() == *home => 0,
            Place::Memory(region) => region.len_bytes(),
            Place::Disk(extent) => extent.len_bytes,
        });
        spilled.sum::<usize>() as u64
    }

    /// Moves the regions in those allocations one step down. It blocks.
    pub fn spill(self, freeable: &Freeable) -> Result<Self, TensorError> {
        self.lower(|region| freeable.0.contains_key(&region.storage_id()))
    }

    /// Moves every region that is on an accelerator to the host. It blocks.
    pub fn leave_devices(self) -> Result<Self, TensorError> {
        self.lower(|region| !region.device().is_cpu())
    }

    fn lower(mut self, is_meant: impl Fn(&Region) -> bool) -> Result<Self, TensorError> {
        for (_, place) in &mut self.regions {
            let Place::Memory(region) = &*place else { continue };
            *place = match region.as_host() {
                _ if !is_meant(region) => continue,
                // It must not go on pinning its allocation.
                _ if region.len_bytes() == 0 => {
                    Place::Memory(RegionMut::allocate(region.device(), 0)?.freeze())
                }
                Some(bytes) => Place::Disk(Arc::new(Extent::write(bytes)?)),
                None => Place::Memory(copy(region, Device::CPU)?),
            };
        }
        Ok(self)
    }

    /// The value, with every tensor back on its device. It blocks.
    pub fn restore(&self) -> Result<Envelope, TensorError> {
        let restore = |(home, place): &(Device, Place)| {
            let region = match place {
                Place::Memory(region) => region.clone(),
                Place::Disk(extent) => {
                    let mut target = RegionMut::allocate(Device::CPU, extent.len_bytes)?;
                    extent.read(target.as_host_mut().expect("it was allocated on the host"))?;
                    target.freeze()
                }
            };
            if region.device() == *home { Ok(region) } else { copy(&region, *home) }
        };
        let regions = self.regions.iter().map(restore).collect::<Result<_, _>>()?;
        let Frame { manifest, holds, published_on } = &*self.frame;
        let mut envelope =
            Landing::from_regions(manifest.clone(), regions).finish(holds.clone())?;
        envelope.published_on = published_on.clone();
        envelope.transport = manifest.transport.as_deref().map(Arc::from);
        Ok(envelope)
    }
}
