//! The unified address space of a process: what is mapped where, and who may touch it.
//!
//! Work resolves its pointers here when it runs (rule 4), and then copies with the lock released.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::devices::Device;
use crate::error::{Code, Error, ILLEGAL_ADDRESS, INVALID_VALUE, Result, ensure};
use crate::memory::{IpcHandle, Memory};
use crate::region::{Addresses, Region};

/// The values of `CUmemAccess_flags`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
pub enum Access {
    None,
    Read,
    Write,
}

/// The part of a device that touches memory. A copy engine reaches the ordinary allocations of
/// other devices, and a kernel does not.
#[derive(Clone, Copy, Debug)]
pub enum Engine {
    Copy(Device),
    Kernel(Device),
}

pub enum Kind {
    /// From `cuMemAlloc`.
    Plain,
    /// From `cuMemAllocAsync`. It is `ready` once its stream has reached the allocation.
    Pool { ready: bool, free_queued: bool },
    /// From `cuMemHostAlloc`.
    Pinned,
    /// From `cuMemHostRegister`, which was given the address `host`.
    Registered { host: usize, access: Access },
    /// From `cuMemMap`.
    Virtual(HashMap<Device, Access>),
    /// From `cuIpcOpenMemHandle`.
    Ipc { handle: IpcHandle, opener: Device, opens: usize },
}

pub struct Mapping {
    pub memory: Arc<Memory>,
    pub len: usize,
    pub kind: Kind,
}

impl Mapping {
    fn allows(&self, engine: Engine, access: Access) -> Result {
        let (Engine::Copy(device) | Engine::Kernel(device)) = engine;
        let reaches = |owner| device == owner || matches!(engine, Engine::Copy(_));
        let allowed = match &self.kind {
            Kind::Pinned => true,
            Kind::Registered { access: most, .. } => {
                device == self.memory.device && *most >= access
            }
            Kind::Plain => reaches(self.memory.device),
            Kind::Pool { ready, .. } => {
                ensure!(*ready, ILLEGAL_ADDRESS, "the allocation's stream has not reached it");
                reaches(self.memory.device)
            }
            Kind::Virtual(grants) => grants.get(&device).is_some_and(|grant| *grant >= access),
            Kind::Ipc { handle, opener, .. } => {
                ensure!(handle.is_live(), ILLEGAL_ADDRESS, "the exporter freed the memory or died");
                reaches(*opener)
            }
        };
        ensure!(allowed, ILLEGAL_ADDRESS, "{device:?} has no {access:?} access to the memory");
        Ok(())
    }
}

#[derive(Default)]
pub struct Space {
    pub addresses: Addresses,
    /// The length of each range from `cuMemAddressReserve`, by its start.
    pub reservations: BTreeMap<usize, usize>,
    pub mappings: BTreeMap<usize, Mapping>,
}

impl Space {
    /// Maps all of `memory` at a new address, at the same offset in its page, so that a kernel can
    /// be given a window on it.
    pub fn place(&mut self, memory: Memory, kind: Kind) -> Result<usize> {
        let len = memory.region.len();
        let start = match kind {
            Kind::Pinned => memory.region.address(),
            _ => {
                let page_bytes = rustix::param::page_size();
                let skipped = memory.region.address() % page_bytes;
                self.addresses.take(skipped + len.next_multiple_of(page_bytes), page_bytes)?
                    + skipped
            }
        };
        self.mappings.insert(start, Mapping { memory: Arc::new(memory), len, kind });
        Ok(start)
    }

    /// The mapping that starts at `start`.
    pub fn base(&mut self, start: usize) -> Result<&mut Mapping> {
        let stale =
            || Error::new(INVALID_VALUE, format!("no live allocation starts at {start:#x}"));
        self.mappings.get_mut(&start).ok_or_else(stale)
    }

    /// The mapping that an address lies in, with its start.
    pub fn find(&self, address: usize) -> Option<(usize, &Mapping)> {
        let (&base, mapping) = self.mappings.range(..=address).next_back()?;
        (address - base < mapping.len).then_some((base, mapping))
    }

    /// Whether a host address lies in a registered range.
    pub fn is_registered(&self, address: usize) -> bool {
        self.mappings.values().any(|mapping| match mapping.kind {
            Kind::Registered { host, .. } => (host..host + mapping.len).contains(&address),
            _ => false,
        })
    }

    /// The mappings that cover a range, with their starts. A gap gives `code`.
    pub fn cover(&self, start: usize, len: usize, code: Code) -> Result<Vec<(usize, &Mapping)>> {
        let mut cover = Vec::new();
        let mut next = start;
        while next < start.saturating_add(len) {
            let Some((base, mapping)) = self.find(next) else {
                let reason = format!("{next:#x} is not mapped, in {len} bytes from {start:#x}");
                return Err(Error::new(code, reason));
            };
            cover.push((base, mapping));
            next = base + mapping.len;
        }
        Ok(cover)
    }

    /// The mappings from `cuMemMap` that make up exactly this range.
    pub fn whole_mappings(&self, start: usize, len: usize) -> Result<Vec<usize>> {
        let cover = self.cover(start, len, INVALID_VALUE)?;
        let whole = cover.first().is_some_and(|(base, _)| *base == start)
            && cover.iter().map(|(_, mapping)| mapping.len).sum::<usize>() == len
            && cover.iter().all(|(_, mapping)| matches!(mapping.kind, Kind::Virtual(_)));
        ensure!(whole, INVALID_VALUE, "the range is not whole mappings from cuMemMap");
        Ok(cover.iter().map(|(base, _)| *base).collect())
    }

    /// Whether the host side of a copy is pinned, as opposed to pageable.
    pub fn is_pinned(&self, start: usize, len: usize) -> Result<bool> {
        if !self.addresses.contains(start) {
            return Ok(false);
        }
        let cover = self.cover(start, len, INVALID_VALUE)?;
        let pinned = cover.iter().all(|(_, mapping)| matches!(mapping.kind, Kind::Pinned));
        ensure!(pinned, INVALID_VALUE, "a device pointer was passed as a host pointer");
        Ok(true)
    }

    pub fn resolve(&self, start: usize, len: usize, by: Engine, access: Access) -> Result<Span> {
        let mut pieces = Vec::new();
        for (base, mapping) in self.cover(start, len, ILLEGAL_ADDRESS)? {
            mapping.allows(by, access)?;
            let (from, to) = (start.max(base), (start + len).min(base + mapping.len));
            let memory = mapping.memory.clone();
            pieces.push(Piece { memory, offset: from - base, at: from - start, len: to - from });
        }
        Ok(Span { pieces })
    }
}

/// A resolved range, which may cross from one mapping into the next.
pub struct Span {
    pieces: Vec<Piece>,
}

struct Piece {
    memory: Arc<Memory>,
    /// Where the piece starts in its memory.
    offset: usize,
    /// Where it starts in the span.
    at: usize,
    len: usize,
}

impl Span {
    /// Visits each part of a range of the span, with its region, its offset in that region and its
    /// place in the range.
    pub fn visit(
        &self,
        start: usize,
        len: usize,
        mut visitor: impl FnMut(&Region, usize, std::ops::Range<usize>),
    ) {
        for piece in &self.pieces {
            let (from, to) = (start.max(piece.at), (start + len).min(piece.at + piece.len));
            if from < to {
                let offset = piece.offset + from - piece.at;
                visitor(&piece.memory.region, offset, from - start..to - start);
            }
        }
    }

    pub fn copy_from(&self, source: &Span) {
        for piece in &source.pieces {
            self.visit(piece.at, piece.len, |region, offset, part| {
                let source_offset = piece.offset + part.start;
                region.copy_from(offset, &piece.memory.region, source_offset, part.len());
            });
        }
    }
}
