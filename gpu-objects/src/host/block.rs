//! Slices into arenas: a [`Block`] of this process's, and a [`View`] of another's.

#![allow(unsafe_code)]

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use super::Arena;
use super::pool::{self, Allocation};
use crate::paged::Lease;
use crate::{Hold, TensorError};

/// Bytes of a local arena that nothing else covers. They hold whatever was there before.
pub(crate) struct Block {
    arena: Arc<Arena>,
    range: Range<usize>,
    /// One of these gives it the range.
    _allocation: Option<Allocation>,
    _lease: Option<Lease>,
}

impl Block {
    pub fn allocate(len_bytes: usize) -> Result<Self, TensorError> {
        let allocation = pool::allocate(len_bytes)?;
        let (arena, range) = (allocation.arena().clone(), allocation.range());
        Ok(Self { arena, range, _allocation: Some(allocation), _lease: None })
    }

    /// One page of a block that is never itself read or written.
    pub fn of_page(lease: Lease) -> Self {
        let (arena, range) = lease.on_host();
        Self { arena, range, _allocation: None, _lease: Some(lease) }
    }

    pub fn is_page(&self) -> bool {
        self._lease.is_some()
    }

    pub fn place(&self) -> (&Arc<Arena>, usize) {
        (&self.arena, self.range.start)
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the range is mapped while the arena lives, and mapped bytes are always
        // initialised. The pool, or a lease, hands a range to one block at a time, other processes
        // map it read-only, and `bytes_mut` needs `&mut self`.
        unsafe { slice::from_raw_parts(self.arena.pointer(&self.range), self.range.len()) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and local arenas are writable. While another process has a view,
        // the store keeps a clone of the block's storage, so nobody has `&mut self`.
        unsafe { slice::from_raw_parts_mut(self.arena.pointer(&self.range), self.range.len()) }
    }
}

/// Bytes of another process's arena.
pub struct View {
    arena: Arc<Arena>,
    range: Range<usize>,
    hold: Option<Hold>,
}

impl View {
    /// Views `len_bytes` at `offset_bytes`; `None` if they lie outside the arena.
    ///
    /// # Safety
    ///
    /// Whenever the view is read, the arena's owner must not write to the range. `hold` is what
    /// tells it so, unless something else does for as long as the view lives.
    pub unsafe fn new(
        arena: Arc<Arena>,
        offset_bytes: usize,
        len_bytes: usize,
        hold: Option<Hold>,
    ) -> Option<Self> {
        let end = offset_bytes.checked_add(len_bytes).filter(|&end| end <= arena.len_bytes())?;
        Some(Self { arena, range: offset_bytes..end, hold })
    }

    pub(crate) fn place(&self) -> (&Arc<Arena>, usize) {
        (&self.arena, self.range.start)
    }

    pub(crate) fn hold(&self) -> Option<&Hold> {
        self.hold.as_ref()
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the range is mapped while `self.arena` lives, and the caller of `new` promised
        // that it does not change.
        unsafe { slice::from_raw_parts(self.arena.pointer(&self.range), self.range.len()) }
    }
}
