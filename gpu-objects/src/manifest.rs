//! The metadata of a published value: all that a reader needs except the tensors' bytes.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::codec::Structure;
use crate::envelope::Body;
use crate::layout::Layout;
use crate::{DType, Envelope, Region};

/// Describes a value as tensors over a list of regions. Tensors that cover the same bytes share one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    /// `None` if the body is the last tensor.
    #[serde(with = "serde_bytes")]
    pub(crate) body: Option<Vec<u8>>,
    pub(crate) first_tensor: usize,
    pub(crate) first_hold: usize,
    pub(crate) tensors: Vec<TensorEntry>,
    pub(crate) regions: Vec<RegionEntry>,
    /// The kinds of device that the regions are on.
    pub(crate) kinds: Vec<String>,
    /// The envelope's forced transport.
    pub transport: Option<String>,
    pub(crate) structure: Structure,
}

/// A manifest as it is stored, in version 1 of checkpoints and constructors' arguments. Those are
/// only ever decoded, so they need no structure. Its serde form must not change.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Manifest")]
pub struct StoredManifest {
    #[serde(with = "serde_bytes")]
    body: Option<Vec<u8>>,
    first_tensor: usize,
    first_hold: usize,
    tensors: Vec<TensorEntry>,
    regions: Vec<RegionEntry>,
    kinds: Vec<String>,
    transport: Option<String>,
    #[serde(skip)]
    structure: Structure,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TensorEntry {
    pub dtype: DType,
    pub layout: Layout,
    pub region: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RegionEntry {
    pub len_bytes: usize,
    pub kind: usize,
}

impl Manifest {
    /// The manifest of an envelope, and its regions.
    pub fn of(envelope: &Envelope) -> (Self, Vec<Region>) {
        let tables = envelope.tables.as_deref();
        let mut manifest = Self {
            body: match &envelope.body {
                Body::Inline(bytes) => Some(bytes.clone()),
                Body::Stored(_) => None,
            },
            first_tensor: tables.map_or(0, |tables| tables.first_tensor),
            first_hold: tables.map_or(0, |tables| tables.first_hold),
            tensors: Vec::new(),
            regions: Vec::new(),
            kinds: Vec::new(),
            transport: envelope.transport.as_deref().map(str::to_owned),
            structure: envelope.structure.clone(),
        };
        let mut regions = Vec::new();
        let mut seen = FxHashMap::default();
        for tensor in envelope.tensors() {
            let region = *seen.entry(tensor.region_key()).or_insert_with(|| {
                regions.push(tensor.clone().into_region());
                regions.len() - 1
            });
            let (dtype, layout) = (tensor.dtype(), tensor.layout().clone());
            manifest.tensors.push(TensorEntry { dtype, layout, region });
        }
        for region in &regions {
            let name = region.device().kind();
            let kind = manifest.kinds.iter().position(|kind| kind == name).unwrap_or_else(|| {
                manifest.kinds.push(name.to_owned());
                manifest.kinds.len() - 1
            });
            manifest.regions.push(RegionEntry { len_bytes: region.len_bytes(), kind });
        }
        (manifest, regions)
    }

    /// The kinds of device that have bytes to move. Each is one transfer.
    pub fn kinds(&self) -> impl Iterator<Item = &str> {
        self.kinds.iter().map(String::as_str).filter(|kind| self.moving(kind).next().is_some())
    }

    /// The positions of the regions that the transfer for `kind` moves. Empty ones need no moving.
    pub(crate) fn moving(&self, kind: &str) -> impl Iterator<Item = usize> {
        let kind = self.kinds.iter().position(|name| name == kind);
        let regions = self.regions.iter().enumerate();
        regions
            .filter(move |(_, entry)| Some(entry.kind) == kind && entry.len_bytes > 0)
            .map(|(i, _)| i)
    }

    /// The size of every region.
    pub fn lens_bytes(&self) -> impl Iterator<Item = usize> {
        self.regions.iter().map(|region| region.len_bytes)
    }

    /// The producer's side of the transfer for `kind`: the same regions, in the same order.
    pub fn sources(regions: &[Region], kind: &str) -> Vec<Region> {
        let moves = |region: &&Region| region.device().kind() == kind && region.len_bytes() > 0;
        regions.iter().filter(moves).cloned().collect()
    }

    /// Whether every index is in range and every tensor fits its region.
    pub(crate) fn is_consistent(&self) -> bool {
        let fits = |tensor: &TensorEntry| {
            let region = self.regions.get(tensor.region);
            region.is_some_and(|region| region.len_bytes == tensor.layout.span_bytes(tensor.dtype))
        };
        self.regions.iter().all(|region| region.kind < self.kinds.len())
            && self.tensors.iter().all(fits)
            && (self.body.is_some() || !self.tensors.is_empty())
    }

    /// Whether the user's value has any tensor with bytes, and is not just plain data too large for the
    /// link.
    pub fn has_tensors(&self) -> bool {
        let has_bytes =
            |it: &TensorEntry| self.regions.get(it.region).is_some_and(|it| it.len_bytes > 0);
        self.tensors.iter().rev().skip(usize::from(self.body.is_none())).any(has_bytes)
    }

    /// The tensors of the user's value.
    pub(crate) fn value_tensors(&self) -> &[TensorEntry] {
        &self.tensors[..self.tensors.len() - usize::from(self.body.is_none())]
    }
}
