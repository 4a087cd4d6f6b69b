//! The buffers of one run of a plan. From its first write until its end they hold no one version, so
//! a run that stops in between leaves them invalid.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use stayput_gpu_objects::delta::{Change, write_all};
use stayput_gpu_objects::{Device, Tensor, TensorKey};

use super::schedule::Schedule;
use super::serve::cut;
use super::transfer::{Ends, Request, Writes};
use super::{ReshardError, Result, Sharded};

/// The buffers that a plan's last runs have left invalid. What it does not write of those is sound.
#[derive(Clone, Default)]
pub(super) struct Spoilt(Arc<Mutex<HashSet<TensorKey>>>);

impl Spoilt {
    pub fn has(&self, buffer: &Tensor) -> bool {
        self.0.lock().contains(&buffer.key())
    }
}

pub(super) struct Targets<'a> {
    version: &'a Sharded,
    schedule: &'a Schedule,
    buffers: Mutex<Written<'a>>,
}

struct Written<'a> {
    buffers: BTreeMap<&'a String, &'a mut Tensor>,
    spoilt: &'a Spoilt,
    is_mixed: bool,
}

impl<'a> Targets<'a> {
    pub fn new(
        version: &'a Sharded,
        schedule: &'a Schedule,
        buffers: impl Iterator<Item = (&'a String, &'a mut Tensor)>,
        spoilt: &'a Spoilt,
    ) -> Self {
        let buffers = Mutex::new(Written { buffers: buffers.collect(), spoilt, is_mixed: false });
        Self { version, schedule, buffers }
    }

    /// Every write has been made.
    pub fn finish(self) -> Result<()> {
        let mut written = self.buffers.into_inner();
        // Buffers with no elements have had no write.
        written.open()?;
        written.is_mixed = false;
        Ok(())
    }
}

impl Ends for Targets<'_> {
    type Error = ReshardError;

    async fn fetch(&self, request: &Request) -> Result<Vec<Change>> {
        let holder = self.schedule.batches[request.batch].holder;
        cut(&self.version.0[holder], &request.order, None).await?
    }

    async fn land(&self, mut writes: Writes, _: Option<usize>) -> Result<()> {
        for (name, writes) in &mut writes {
            for write in writes {
                write.change = write.change.to_device(self.device(name))?;
            }
        }
        let mut written = self.buffers.lock();
        written.open()?;
        let buffers = written.buffers.iter_mut();
        Ok(write_all(buffers.filter_map(|(name, it)| Some((&mut **it, &writes.get(*name)?[..]))))?)
    }

    fn device(&self, buffer: &str) -> Device {
        self.buffers.lock().buffers[&buffer.to_owned()].device()
    }
}

impl Written<'_> {
    /// Makes every buffer unique, so that each can be marked, and then valid, so that it can be written.
    fn open(&mut self) -> Result<()> {
        if !self.is_mixed {
            self.buffers.values_mut().try_for_each(|buffer| buffer.make_unique())?;
            self.is_mixed = true;
            self.mark(true);
        }
        Ok(())
    }

    fn mark(&mut self, is_valid: bool) {
        let mut spoilt = self.spoilt.0.lock();
        for buffer in self.buffers.values_mut() {
            buffer.set_valid(is_valid);
            let _ =
                if is_valid { spoilt.remove(&buffer.key()) } else { spoilt.insert(buffer.key()) };
        }
    }
}

impl Drop for Written<'_> {
    fn drop(&mut self) {
        if self.is_mixed {
            self.mark(false);
        }
    }
}
