//! Slices into arenas: a [`Block`] of this process's, and a [`View`] of another's.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::slice;
use std::sync::Arc;

use super::Arena;
use super::orphans::Claim;
use super::pool::{self, Allocation};
use crate::fork::{self, Moment, Viewing};
use crate::paged::Checkout;
use crate::{Hold, TensorError};

/// Bytes of a local arena that nothing else covers. They hold whatever was there before.
pub(crate) struct Block {
    arena: Arc<Arena>,
    range: Range<usize>,
    /// When the range was allocated: for a page, with its whole pool.
    made: Moment,
    /// The first that it has of these gives it the range.
    _allocation: Option<Allocation>,
    _checkout: Option<Checkout>,
}

impl Block {
    pub fn allocate(len_bytes: usize, limit_bytes: Option<u64>) -> Result<Self, TensorError> {
        let allocation = pool::allocate(len_bytes, limit_bytes)?;
        let (arena, range, made) =
            (allocation.arena().clone(), allocation.range(), allocation.made);
        Ok(Self { arena, range, made, _allocation: Some(allocation), _checkout: None })
    }

    /// One page of a block that is never itself read or written.
    pub fn of_page(checkout: Checkout) -> Self {
        let (arena, range, made) = checkout.on_host();
        Self { arena, range, made, _allocation: None, _checkout: Some(checkout) }
    }

    pub fn is_page(&self) -> bool {
        self._checkout.is_some()
    }

    pub fn place(&self) -> (&Arc<Arena>, usize) {
        (&self.arena, self.range.start)
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the range is mapped while the arena lives, and mapped bytes are always
        // initialised. The pool, or a checkout, hands a range to one block at a time, other processes
        // map it read-only, and `bytes_mut` needs `&mut self`.
        unsafe { slice::from_raw_parts(self.arena.pointer(&self.range), self.range.len()) }
    }

    /// Moves to a copy if a fork has given the range to another process too. As with the kernel's
    /// own copy on write, no limit applies, and it panics if the machine has no memory left.
    #[inline]
    pub fn unshare(&mut self) {
        if self.made.is_inherited() || fork::is_shared(self.made) {
            let mut copy = Self::allocate(self.range.len(), None)
                .unwrap_or_else(|cause| panic!("cannot copy a tensor that a fork shares: {cause}"));
            copy.unshared_bytes().copy_from_slice(self.bytes());
            copy._checkout = self._checkout.take();
            *self = copy;
        }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.unshare();
        self.unshared_bytes()
    }

    fn unshared_bytes(&mut self) -> &mut [u8] {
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
    claim: Option<Claim>,
    made: Moment,
    _counted: Viewing,
}

/// The hold and the claim stay for as long as a forked child has the view.
impl Drop for View {
    fn drop(&mut self) {
        if fork::is_shared(self.made) {
            fork::keep_while_shared(self.made, (self.hold.take(), self.claim.take()));
        }
    }
}

impl View {
    /// Views `len_bytes` at `offset_bytes`, which must lie in the arena.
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
    ) -> io::Result<Self> {
        let end = offset_bytes.checked_add(len_bytes).filter(|&end| end <= arena.len_bytes());
        let range =
            offset_bytes..end.ok_or_else(|| io::Error::other("a view lies outside its arena"))?;
        let claim = Some(Claim::new(arena.clone(), &range)?);
        let (made, _counted) = (Moment::now(), Viewing::begin());
        Ok(Self { arena, range, hold, claim, made, _counted })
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
