//! One allocation cut into pages, each of which is a storage of its own.
//!
//! So a page is held, published and written like any tensor, whatever happens to the others.
//!
//! Invariants:
//! 1. Each index is either free or has one checkout, which its page's memory owns.
//! 2. The whole allocation is reached only through pages.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::fork::Moment;
use crate::host::{Arena, Block};
use crate::layout::Layout;
use crate::storage::Storage;
use crate::{DType, Device, Region, Tensor, TensorError, cuda};

/// A paged allocation. It is freed when its clones and all its pages are gone.
#[derive(Clone)]
pub struct Paged(Arc<Shared>);

struct Shared {
    whole: Region,
    made: Moment,
    dtype: DType,
    layout: Layout,
    page_bytes: usize,
    /// The page that came back last is on top, since it is the warmest.
    free: Mutex<Vec<usize>>,
    /// One permit for each free page. It serves waiters in order.
    turns: Semaphore,
}

/// The right to one page, given back on drop.
pub(crate) struct Checkout {
    pool: Arc<Shared>,
    index: usize,
}

impl Paged {
    /// The most pages that one allocation may have.
    pub const PAGES_LIMIT: usize = 1 << 28;

    /// Allocates `pages` pages, each of this type and shape.
    pub fn new(
        device: Device,
        dtype: DType,
        page_shape: &[usize],
        pages: usize,
    ) -> Result<Self, TensorError> {
        if !(device.is_cpu() || device.kind() == cuda::KIND) {
            return Err(device.error("only host and CUDA memory can be cut into pages".into()));
        }
        let (layout, shape) = (Layout::contiguous(page_shape)?, [&[pages], page_shape].concat());
        let page_bytes = layout.len_bytes(dtype)?;
        if page_bytes == 0 || !(1..=Self::PAGES_LIMIT).contains(&pages) {
            let reason = format!("a pool has 1 to {} pages, none empty", Self::PAGES_LIMIT);
            return Err(TensorError::shape(&shape, reason));
        }
        let made = Moment::now();
        let whole = Tensor::allocate(device, dtype, &shape)?.into_region();
        let (free, turns) = (Mutex::new((0..pages).rev().collect()), Semaphore::new(pages));
        Ok(Self(Arc::new(Shared { whole, made, dtype, layout, page_bytes, free, turns })))
    }

    /// How many pages nothing holds.
    pub fn free_pages(&self) -> usize {
        self.0.free.lock().len()
    }

    /// Where page 0 is, for a kernel. `None` on the host.
    pub fn device_address(&self) -> Option<u64> {
        self.0.whole.device_memory().map(|(memory, offset)| memory.address() + offset as u64)
    }

    /// Pages with their indices, if that many are free and nobody waits for them.
    pub fn try_take(&self, count: u32) -> Option<Result<Vec<(usize, Tensor)>, TensorError>> {
        self.0.turns.try_acquire_many(count).ok()?.forget();
        Some(self.checkout(count))
    }

    /// Waits its turn for pages. Cancel safe.
    pub async fn take(&self, count: u32) -> Result<Vec<(usize, Tensor)>, TensorError> {
        self.0.turns.acquire_many(count).await.expect("it is never closed").forget();
        self.checkout(count)
    }

    fn checkout(&self, count: u32) -> Result<Vec<(usize, Tensor)>, TensorError> {
        let checkouts: Vec<_> = {
            let mut free = self.0.free.lock();
            let index = |_| free.pop().expect("there is a page for each permit");
            (0..count).map(index).map(|index| Checkout { pool: self.0.clone(), index }).collect()
        };
        let Shared { whole, dtype, layout, page_bytes, .. } = &*self.0;
        let page = |checkout: Checkout| {
            let index = checkout.index;
            let region = match whole.device().is_cpu() {
                true => {
                    let storage = Storage::from_block(Block::of_page(checkout));
                    Region { storage, range: 0..*page_bytes }
                }
                false => cuda::page(checkout)?,
            };
            Ok((index, Tensor::from_region(region, *dtype, layout.clone())?))
        };
        checkouts.into_iter().map(page).collect()
    }
}

impl Checkout {
    pub fn whole(&self) -> &Region {
        &self.pool.whole
    }

    /// The page's bytes in an arena in which the whole starts at `start`.
    pub fn range(&self, start: usize) -> Range<usize> {
        let first = start + self.index * self.pool.page_bytes;
        first..first + self.pool.page_bytes
    }

    pub fn on_host(&self) -> (Arc<Arena>, Range<usize>, Moment) {
        let (arena, start) = self.whole().place().expect("the pool is on the host");
        (arena.clone(), self.range(start), self.pool.made)
    }
}

impl Drop for Checkout {
    fn drop(&mut self) {
        self.pool.free.lock().push(self.index);
        self.pool.turns.add_permits(1);
    }
}
