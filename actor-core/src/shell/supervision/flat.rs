//! A value with its tensors' bytes inside it, as the head keeps one.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{Envelope, Hold, Landing, Manifest, StoredManifest};

use crate::{Error, Result};

#[derive(Serialize, Deserialize)]
pub struct Flat {
    #[serde(with = "StoredManifest")]
    manifest: Manifest,
    /// The regions of each kind of device, in the manifest's order.
    regions: Vec<Vec<Bytes>>,
}

impl Flat {
    /// It blocks until the work queued on device tensors has ended.
    pub fn of(envelope: &Envelope) -> Result<Self> {
        envelope.fences().wait()?;
        let (manifest, regions) = Manifest::of(envelope);
        let read = |kind| {
            let copies = Manifest::sources(&regions, kind).into_iter().map(|region| {
                let mut bytes = vec![0; region.len_bytes()];
                region.read(0, &mut bytes).map(|()| bytes.into())
            });
            copies.collect()
        };
        let regions = manifest.kinds().map(read).collect::<Result<_, _>>()?;
        Ok(Self { manifest, regions })
    }

    pub fn into_envelope(self, holds: Vec<Hold>) -> Result<Envelope> {
        let kinds: Vec<_> = self.manifest.kinds().map(str::to_owned).collect();
        let mut landing = Landing::new(self.manifest)?;
        for (index, kind) in kinds.iter().enumerate() {
            let regions = self.regions.get(index).map_or(&[][..], Vec::as_slice);
            if !regions.iter().map(Bytes::len).eq(landing.lens_bytes(kind)) {
                return Err(Error::usage("a kept value disagrees with its description"));
            }
            for (target, bytes) in landing.targets(kind)?.iter_mut().zip(regions) {
                target.write(0, bytes)?;
            }
        }
        Ok(landing.finish(holds)?)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use stayput_gpu_objects::Tensor;

    use super::super::read_checkpoint;

    /// A checkpoint of version 1. Never rewrite it.
    const VERSION_1: &[u8] = &[
        1, 1, 5, 7, 1, 1, 119, 0, 0, 0, 1, 4, 1, 2, 1, 1, 0, 1, 2, 0, 1, 3, 99, 112, 117, 0, 1, 1,
        2, 8, 9,
    ];

    #[test]
    fn a_checkpoint_of_version_1_opens() {
        let weights =
            BTreeMap::from([("w".to_owned(), Tensor::from_slice(&[2], &[8u8, 9]).unwrap())]);
        assert_eq!(read_checkpoint(VERSION_1), Ok((7u32, weights)));
    }
}
