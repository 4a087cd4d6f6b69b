//! Lets the host touch device memory at the device's addresses, while a kernel that may is running.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::mm::{MapFlags, MremapFlags, ProtFlags, mmap_anonymous, mremap_fixed};

use crate::devices::Device;
use crate::driver::driver;
use crate::error::{ILLEGAL_ADDRESS, Result, ensure};
use crate::memory::Memory;
use crate::space::{Access, Engine, Kind};

/// For each mapping that is open to the host, by its start, how many kernels use it.
static USERS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// The mappings that one kernel has touched.
pub struct Windows {
    device: Device,
    open: Vec<(Range<usize>, Arc<Memory>)>,
}

/// The first page of a range, and the length from there.
fn pages(range: &Range<usize>) -> (*mut c_void, usize) {
    let first = range.start - range.start % rustix::param::page_size();
    (first as _, range.end - first)
}

impl Windows {
    pub fn new(device: Device) -> Self {
        Self { device, open: Vec::new() }
    }

    /// Checks an access, and opens the whole mapping that it lies in.
    pub fn open(&mut self, at: usize, len: usize, access: Access) -> Result<Range<usize>> {
        let space = driver()?.space.lock();
        space.resolve(at, len, Engine::Kernel(self.device), access)?;
        let cover = space.cover(at, len, ILLEGAL_ADDRESS)?;
        ensure!(cover.len() == 1, ILLEGAL_ADDRESS, "one access crosses two mappings");
        let (start, mapping) = cover[0];
        let range = start..start + mapping.len;
        if matches!(mapping.kind, Kind::Pinned) {
            return Ok(range);
        }
        let mut users = USERS.lock();
        if !users.contains_key(&start) {
            let (address, (to, len)) = (mapping.memory.region.address(), pages(&range));
            let from = pages(&(address..address)).0;
            // SAFETY: with no old length this maps shared memory a second time. The target's pages
            // are reserved for this mapping alone.
            unsafe { mremap_fixed(from, 0, len, MremapFlags::MAYMOVE, to) }?;
        }
        *users.entry(start).or_default() += 1;
        self.open.push((range.clone(), mapping.memory.clone()));
        Ok(range)
    }
}

impl Drop for Windows {
    fn drop(&mut self) {
        let mut users = USERS.lock();
        for (range, _) in &self.open {
            users.entry(range.start).and_modify(|count| *count -= 1);
            if users[&range.start] == 0 {
                users.remove(&range.start);
                let ((start, len), fixed) = (pages(range), MapFlags::PRIVATE | MapFlags::FIXED);
                // SAFETY: these are the pages that `open` mapped, and no kernel uses them any more.
                let _ = unsafe { mmap_anonymous(start, len, ProtFlags::empty(), fixed) };
            }
        }
    }
}
