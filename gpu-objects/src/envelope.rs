//! A published value: its serde form, and the tensors and holds that were found in it.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::codec::{self, Mark, Structure};
use crate::{CodecError, Device, Fences, Hold, Manifest, ProcessId, Tensor, TensorError};

/// The largest serde form that travels over the link. A larger one moves as a tensor does.
pub const INLINE_LIMIT_BYTES: usize = 32 << 10;

/// What a value's indices point at.
#[derive(Debug, Default)]
pub(crate) struct Tables {
    pub tensors: Vec<Tensor>,
    pub holds: Vec<Hold>,
    /// The indices of the first entries. They are not zero in a part split from a tuple.
    pub first_tensor: usize,
    pub first_hold: usize,
}

#[derive(Debug)]
pub(crate) enum Body {
    Inline(Vec<u8>),
    /// A contiguous host tensor of bytes. The box keeps every envelope small enough to move cheaply.
    Stored(Box<Tensor>),
}

impl Body {
    #[inline]
    fn of(bytes: Vec<u8>) -> Result<Self, TensorError> {
        Ok(match bytes.len() {
            0..=INLINE_LIMIT_BYTES => Self::Inline(bytes),
            len => Self::Stored(Box::new(Tensor::from_slice(&[len], &bytes)?)),
        })
    }

    #[inline]
    pub fn bytes(&self) -> Result<&[u8], TensorError> {
        match self {
            Self::Inline(bytes) => Ok(bytes),
            Self::Stored(tensor) => tensor.as_bytes(),
        }
    }
}

/// An immutable value. It pins its tensors where they lie and keeps the objects it refers to.
#[derive(Debug)]
pub struct Envelope {
    pub(crate) body: Body,
    /// `None` when empty, which spares most calls an allocation.
    pub(crate) tables: Option<Arc<Tables>>,
    /// Whoever takes the value apart to send it sends this too, if the copy may be split.
    pub structure: Structure,
    fences: Fences,
    /// The only transport that may move its tensors, if the call that made it named one.
    pub transport: Option<Arc<str>>,
    /// The kind of device that each tensor was published on, if this process lacks one of those and
    /// has the tensor on the host instead.
    pub published_on: Option<Arc<[String]>>,
    /// If it only stands for the object of its one hold: that one's size, and who has its bytes.
    moved: Option<Box<(u64, ProcessId)>>,
}

impl Envelope {
    pub(crate) fn new(body: Body, tables: Tables) -> Self {
        let is_empty = tables.tensors.is_empty() && tables.holds.is_empty();
        Self {
            body,
            tables: (!is_empty).then(|| Arc::new(tables)),
            structure: Structure::default(),
            fences: Fences::default(),
            transport: None,
            published_on: None,
            moved: None,
        }
    }

    /// Publishes a value. Only a view with gaps is copied, so that no foreign bytes move with it.
    pub fn encode<T, E>(value: &T) -> Result<Self, E>
    where
        T: Serialize + ?Sized,
        E: From<CodecError> + From<TensorError>,
    {
        let (bytes, mut tables, structure) = codec::encode(value)?;
        // The original stays in the map so that its storage's id is not reused meanwhile.
        let mut compacted = FxHashMap::<_, (Tensor, Tensor)>::default();
        for tensor in &mut tables.tensors {
            tensor.check_valid()?;
            if !tensor.is_contiguous() {
                let key = (tensor.region_key(), tensor.layout().clone());
                if !compacted.contains_key(&key) {
                    compacted.insert(key.clone(), (tensor.clone(), tensor.without_gaps()?));
                }
                *tensor = compacted[&key].1.clone();
            }
        }
        let body = Body::of(bytes)?;
        let fences = Fences::record(&tables.tensors)?;
        Ok(Self { structure, fences, ..Self::new(body, tables) })
    }

    /// The value that [`as_inline`](Self::as_inline) and [`holds`](Self::holds) took apart.
    #[inline]
    pub fn from_inline(bytes: Vec<u8>, structure: Structure, holds: Vec<Hold>) -> Self {
        Self { structure, ..Self::new(Body::Inline(bytes), Tables { holds, ..Tables::default() }) }
    }

    /// Stands for another object, whose `len_bytes` are with `home`.
    pub fn moved(object: Hold, len_bytes: u64, home: ProcessId) -> Self {
        let structure = Structure { members: vec![0], ..Structure::default() };
        Self {
            moved: Some(Box::new((len_bytes, home))),
            ..Self::from_inline(Vec::new(), structure, vec![object])
        }
    }

    /// What [`moved`](Self::moved) was given, if that made it.
    pub fn as_moved(&self) -> Option<(&Hold, u64, ProcessId)> {
        self.moved.as_deref().map(|&(len_bytes, home)| (&self.holds()[0], len_bytes, home))
    }

    /// The kind of device of each of a manifest's tensors, if one of them cannot arrive on its like.
    pub fn kinds_if_displaced(manifest: &Manifest) -> Option<Arc<[String]>> {
        let is_displaced = manifest.kinds.iter().any(|kind| Device::arrival(kind).kind() != kind);
        let tensors = is_displaced.then(|| manifest.value_tensors())?.iter();
        Some(
            tensors
                .map(|entry| manifest.kinds[manifest.regions[entry.region].kind].clone())
                .collect(),
        )
    }

    /// Moves each tensor to the kind of device that it was published on, where this process has
    /// one. It blocks meanwhile.
    pub fn return_to(&mut self, kinds: Arc<[String]>) -> Result<(), TensorError> {
        let Some(tables) = self.tables.as_mut().and_then(Arc::get_mut) else { return Ok(()) };
        for (tensor, kind) in tables.tensors.iter_mut().zip(kinds.iter()) {
            if tensor.device().kind() != Device::arrival(kind).kind() {
                *tensor = tensor.to_device(Device::arrival(kind))?;
            }
        }
        Fences::record(&tables.tensors)?.wait()?;
        self.published_on = Some(kinds);
        Ok(())
    }

    /// A copy of the value. Its tensors share the envelope's memory.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, CodecError> {
        let bytes = self.body.bytes().map_err(|cause| CodecError::new(cause).within::<T>())?;
        codec::decode(bytes, self.tables.clone())
    }

    /// Says that its serde form was stored in version 1. Only [`decode_stored`](Self::decode_stored)
    /// reads it.
    pub fn of_version_1(self) -> Result<Self, TensorError> {
        let body = Body::of([&[codec::version_1::MARK], self.body.bytes()?].concat())?;
        Ok(Self { body, ..self })
    }

    /// Like [`decode`](Self::decode), for a checkpoint or a constructor's argument.
    pub fn decode_stored<T: DeserializeOwned>(&self) -> Result<T, CodecError> {
        let bytes = self.body.bytes().map_err(|cause| CodecError::new(cause).within::<T>())?;
        codec::decode_stored(bytes, self.tables.clone())
    }

    /// The serde form, if the value is small, has no tensors and so can ride in a message.
    #[inline]
    pub fn as_inline(&self) -> Option<&[u8]> {
        let plain = self.tables.as_ref().is_none_or(|t| t.tensors.is_empty() && t.first_hold == 0);
        match &self.body {
            Body::Inline(bytes) if plain && self.moved.is_none() => Some(bytes),
            _ => None,
        }
    }

    /// The device work that was queued when the value was published. No other process may be
    /// shown the tensors before it has ended.
    pub fn fences(&self) -> &Fences {
        &self.fences
    }

    /// The refs and handles in the value.
    #[inline]
    pub fn holds(&self) -> &[Hold] {
        self.tables.as_ref().map_or(&[], |tables| &tables.holds)
    }

    /// Those of them that are revoked with it.
    pub fn members(&self) -> Vec<Hold> {
        self.structure.members_in(self.holds())
    }

    /// The value's tensors, in the order in which they serialize.
    pub fn value_tensors(&self) -> &[Tensor] {
        self.tables.as_ref().map_or(&[], |tables| &tables.tensors)
    }

    /// The value's tensors, then its body if that is stored as one.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        let body = match &self.body {
            Body::Stored(tensor) => Some(&**tensor),
            Body::Inline(_) => None,
        };
        self.tables.iter().flat_map(|tables| &tables.tensors).chain(body)
    }

    /// An upper bound of the bytes that a fetch moves.
    pub fn len_bytes(&self) -> u64 {
        self.tensors().map(|tensor| tensor.region_key().1.len() as u64).sum()
    }

    /// One envelope for each part of a tuple, each pinning only its own tensors and holds.
    pub fn split(&self, parts: usize) -> Option<Vec<Envelope>> {
        let groups: Vec<_> = self.structure.marks.split_inclusive(|mark| mark.depth == 1).collect();
        if groups.len() != parts {
            return None;
        }
        let empty = Tables::default();
        let tables = self.tables.as_deref().unwrap_or(&empty);
        // A tuple starts with its length, in one byte.
        let mut previous = Mark { bytes: 1, ..Mark::default() };
        let part = |group: &[Mark]| {
            let (end, inner) = group.split_last()?;
            let start = std::mem::replace(&mut previous, *end);
            let range = start.bytes..end.bytes;
            let body = match &self.body {
                Body::Inline(bytes) => Body::Inline(bytes.get(range)?.to_vec()),
                Body::Stored(tensor) if range.len() <= INLINE_LIMIT_BYTES => {
                    Body::Inline(tensor.as_bytes().ok()?.get(range)?.to_vec())
                }
                Body::Stored(tensor) => Body::Stored(Box::new(tensor.slice(0, range).ok()?)),
            };
            let tables = Tables {
                tensors: tables.tensors.get(start.tensors..end.tensors)?.to_vec(),
                holds: tables.holds.get(start.holds..end.holds)?.to_vec(),
                first_tensor: tables.first_tensor.checked_add(start.tensors)?,
                first_hold: tables.first_hold.checked_add(start.holds)?,
            };
            let published_on = match &self.published_on {
                Some(kinds) => Some(kinds.get(start.tensors..end.tensors)?.into()),
                None => None,
            };
            let (structure, transport) =
                (self.structure.of_part(start, inner, *end)?, self.transport.clone());
            Some(Self { structure, transport, published_on, ..Self::new(body, tables) })
        };
        groups.into_iter().map(part).collect()
    }
}
