//! A pool of equal pages in one buffer, as a paged KV cache needs.
//!
//! Each page is held on its own. So some can be published while others are written, a prefix that
//! several lists share lives by count, and a fetch lands in pages of the consumer's own pool.

mod error;
mod page;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use error::PageError;
use error::Result;
pub use page::Page;
use serde::{Deserialize, Serialize};
use stayput_actor_core::{Error, ObjectRef, put};
use stayput_gpu_objects::{DType, Device, Paged, Tensor};

use crate::timeout::within;

/// One buffer of pages, on the host or a GPU. Clones share it, within one process.
///
/// A page comes back when its last holder in any process lets go and, on a GPU, the work queued
/// before that has ended. So it may come back a moment after it is dropped.
#[derive(Clone)]
pub struct PagePool(Arc<Shared>);

struct Shared {
    buffer: Paged,
    device: Device,
    layout: PageLayout,
    pages: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct PageLayout {
    dtype: DType,
    shape: Vec<usize>,
}

/// Published pages. It holds each of them, and passes between actors like any value.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PageList {
    layout: PageLayout,
    len: usize,
    on_host: bool,
    #[serde(serialize_with = "stayput_gpu_objects::serialize_as_member")]
    pages: ObjectRef<Vec<Tensor>>,
}

impl PageList {
    /// How many pages it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// [Revokes](Self::revoke) it after this time from now.
    pub fn lease(self, duration: Duration) -> Self {
        Self { pages: self.pages.lease(duration), ..self }
    }

    /// Takes the pages from every copy of this list, as [revoking](ObjectRef::revoke) a ref to it
    /// does. Each goes back to its pool once nothing else holds it and no fetch reads it.
    pub async fn revoke(&self) -> Result<()> {
        Ok(self.pages.revoke().await?)
    }
}

impl PagePool {
    /// Allocates `pages` pages of one type and shape, as a tensor of shape `[pages, ..page_shape]`
    /// would be. Their contents are unspecified.
    pub fn new(device: Device, dtype: DType, page_shape: &[usize], pages: usize) -> Result<Self> {
        let buffer = Paged::new(device, dtype, page_shape, pages)?;
        let layout = PageLayout { dtype, shape: page_shape.to_vec() };
        Ok(Self(Arc::new(Shared { buffer, device, layout, pages })))
    }

    /// How many pages it has in all.
    pub fn pages(&self) -> usize {
        self.0.pages
    }

    /// How many of them nothing holds.
    pub fn free_pages(&self) -> usize {
        self.0.buffer.free_pages()
    }

    /// Where the pages are.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// On a GPU, the address of page 0, for a kernel that takes a table of [indices](Page::index).
    /// It may write only to pages that [are unique](Page::is_unique).
    pub fn device_address(&self) -> Option<u64> {
        self.0.buffer.device_address()
    }

    /// Takes `count` pages, or none, with no waiting. They hold whatever they held before.
    pub fn allocate(&self, count: usize) -> Result<Vec<Page>> {
        let taken = self.0.buffer.try_take(self.check_count(count)?);
        Ok(self.wrap(taken.ok_or_else(|| self.exhausted(count))??))
    }

    /// Like [`allocate`](Self::allocate), but waits up to `timeout` for pages to come back. Those
    /// who wait are served in order. Cancel safe.
    pub async fn allocate_within(&self, count: usize, timeout: Duration) -> Result<Vec<Page>> {
        let taken = within(Some(timeout), self.0.buffer.take(self.check_count(count)?)).await;
        Ok(self.wrap(taken.ok_or_else(|| self.exhausted(count))??))
    }

    /// Makes a page writable: if anything else holds it, it becomes a copy in another page.
    pub fn unshare(&self, page: &mut Page) -> Result<()> {
        if !page.is_unique() {
            let mut copy = self.allocate(1)?.remove(0);
            copy.copy_from(page.tensor())?;
            *page = copy;
        }
        Ok(())
    }

    /// Publishes pages with no copy. None of them can be written while the list lives anywhere.
    pub fn publish(&self, pages: &[Page]) -> Result<PageList> {
        let tensors: Vec<_> = pages.iter().map(|page| page.tensor().clone()).collect();
        for tensor in &tensors {
            self.check_layout(tensor.dtype(), tensor.shape())?;
        }
        let on_host = tensors.iter().all(|tensor| tensor.device().is_cpu());
        let (layout, len) = (self.0.layout.clone(), pages.len());
        Ok(PageList { layout, len, on_host, pages: put(tensors)? })
    }

    /// Brings a list's pages straight into pages of this pool, for which it waits up to `timeout`.
    ///
    /// Between a pool on the host and one on a GPU there is one more copy. After an error, or if
    /// this is dropped, the pages that it took go back once nothing writes to them.
    pub async fn fetch(&self, list: &PageList, timeout: Duration) -> Result<Vec<Page>> {
        self.check_layout(list.layout.dtype, &list.layout.shape)?;
        let mut pages = self.allocate_within(list.len, timeout).await?;
        let arrival = if list.on_host { Device::CPU } else { Device::current() };
        if arrival != self.device() {
            for (page, tensor) in pages.iter_mut().zip((&list.pages).await?) {
                page.copy_from(&tensor)?;
            }
            return Ok(pages);
        }
        let (indices, buffers): (Vec<_>, Vec<_>) = pages.into_iter().map(Page::into_parts).unzip();
        let filled = list.pages.fetch().into_buffers(buffers).await.map_err(Error::from)?;
        Ok(self.wrap(indices.into_iter().zip(filled).collect()))
    }

    fn wrap(&self, taken: Vec<(usize, Tensor)>) -> Vec<Page> {
        taken.into_iter().map(|(index, tensor)| Page::new(index, tensor)).collect()
    }

    fn check_count(&self, count: usize) -> Result<u32> {
        if count <= self.pages() { Ok(count as u32) } else { Err(self.exhausted(count)) }
    }

    fn exhausted(&self, asked: usize) -> PageError {
        PageError::Exhausted { asked, free: self.free_pages(), pages: self.pages() }
    }

    fn check_layout(&self, dtype: DType, shape: &[usize]) -> Result<()> {
        let ours = &self.0.layout;
        if (dtype, shape) == (ours.dtype, &ours.shape) {
            return Ok(());
        }
        let (theirs, ours) =
            (format!("{dtype} {shape:?}"), format!("{} {:?}", ours.dtype, ours.shape));
        Err(PageError::Layout { theirs, ours })
    }
}

impl fmt::Debug for PagePool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (free, pages, device) = (self.free_pages(), self.pages(), self.device());
        write!(f, "PagePool({free} of {pages} pages free on {device})")
    }
}
