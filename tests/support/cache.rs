//! An actor with a page pool on its device.

#![allow(dead_code, reason = "each test binary uses a part")]

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use stayput::pages::{Page, PageError, PageList, PagePool};
use stayput::prelude::*;

use crate::support::{PATIENCE, eventually};

pub const PAGE_BYTES: usize = 3000;

/// It keeps lists of pages by number. Every byte of a page is that page's mark.
pub struct Cache {
    pool: PagePool,
    requests: BTreeMap<u32, Vec<Page>>,
}

#[stayput::actor]
impl Cache {
    pub fn new(pages: usize) -> Result<Self> {
        let pool = PagePool::new(Device::current(), DType::U8, &[3, PAGE_BYTES / 3], pages)?;
        Ok(Self { pool, requests: BTreeMap::new() })
    }

    /// Adds a page to a request for each mark, and publishes all its pages.
    pub async fn write(&mut self, request: u32, marks: Vec<u8>) -> Result<PageList> {
        let mut pages = self.pool.allocate_within(marks.len(), PATIENCE).await?;
        for (page, mark) in pages.iter_mut().zip(marks) {
            page.write_bytes(0, &[mark; PAGE_BYTES])?;
        }
        let all = self.requests.entry(request).or_default();
        all.extend(pages);
        Ok(self.pool.publish(all)?)
    }

    /// Starts a request with another's first pages.
    pub fn fork(&mut self, request: u32, from: u32, pages: usize) {
        self.requests.insert(request, self.requests[&from][..pages].to_vec());
    }

    pub fn overwrite(&mut self, request: u32, mark: u8) -> (Result<(), PageError>,) {
        let write = |page: &mut Page| page.write_bytes(0, &[mark; PAGE_BYTES]);
        (self.requests.get_mut(&request).unwrap().iter_mut().try_for_each(write),)
    }

    pub fn unshare(&mut self, request: u32) -> Result<(), PageError> {
        self.requests.get_mut(&request).unwrap().iter_mut().try_for_each(|p| self.pool.unshare(p))
    }

    pub async fn fetch(
        &mut self,
        request: u32,
        list: PageList,
        timeout: Duration,
    ) -> (Result<(), PageError>,) {
        let fetched = self.pool.fetch(&list, timeout).await;
        (fetched.map(|pages| drop(self.requests.insert(request, pages))),)
    }

    /// The marks of a request's pages, each of which must lie at its index in the pool's buffer.
    pub fn marks(&self, request: u32) -> Result<Vec<u8>> {
        let (mut marks, mut buffer) = (Vec::new(), self.pool.device_address());
        for page in &self.requests[&request] {
            let (tensor, bytes) = (page.tensor(), page.tensor().to_vec::<u8>()?);
            let on_host = tensor.as_bytes().map(|bytes| bytes.as_ptr().addr() as u64);
            let start = on_host.or(tensor.device_address())? - (page.index() * PAGE_BYTES) as u64;
            assert_eq!(start, *buffer.get_or_insert(start));
            assert_eq!(bytes, [bytes[0]; PAGE_BYTES]);
            marks.push(bytes[0]);
        }
        Ok(marks)
    }

    pub fn finish(&mut self, request: u32) {
        self.requests.remove(&request);
    }

    pub fn free_pages(&self) -> usize {
        self.pool.free_pages()
    }
}

impl CacheHandle {
    /// Fetches a list as a request, and gives its marks.
    pub async fn take(&self, request: u32, list: &PageList) -> Vec<u8> {
        assert_eq!(self.fetch(request, list, PATIENCE).await.unwrap().0, Ok(()));
        self.marks(request).await.unwrap()
    }

    pub async fn until_free(&self, pages: usize) {
        let are_free = async || self.free_pages().await.unwrap() == pages;
        eventually(&format!("{pages} pages are free"), are_free).await;
    }
}

/// Passes far more pages than either pool of 8 has, each list while the next is being written.
pub async fn stream_pages(producer: &CacheHandle, consumer: &CacheHandle) {
    let marks = |request: u32| Vec::from_iter((0..=request % 4).map(|i| (request * 4 + i) as u8));
    let mut fetched = Vec::new();
    for request in 0..40 {
        let list = producer.write(request, marks(request));
        drop(producer.finish(request));
        fetched.push((consumer.fetch(request, list, PATIENCE), consumer.marks(request)));
        drop(consumer.finish(request));
    }
    for (request, (fetch, found)) in (0..).zip(fetched) {
        assert_eq!((fetch.await.unwrap().0, found.await), (Ok(()), Ok(marks(request))));
    }
    producer.until_free(8).await;
    consumer.until_free(8).await;
}
