//! The buffers of one run of a plan. From its first write until its end they hold no one version, so
//! a run that stops in between leaves them invalid.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use stayput_gpu_objects::{Tensor, TensorKey};

use super::Result;

pub(super) type Buffers = BTreeMap<String, Tensor>;

/// The buffers that a plan's last runs have left invalid. What it does not write of those is sound.
#[derive(Clone, Default)]
pub(super) struct Spoilt(Arc<Mutex<HashSet<TensorKey>>>);

impl Spoilt {
    pub fn has(&self, buffer: &Tensor) -> bool {
        self.0.lock().contains(&buffer.key())
    }
}

pub(super) struct Targets<'a> {
    /// Those that the plan writes to.
    buffers: BTreeMap<&'a str, &'a mut Tensor>,
    spoilt: &'a Spoilt,
    is_mixed: bool,
}

impl<'a> Targets<'a> {
    pub fn new(
        all: &'a mut Buffers,
        is_written: impl Fn(&str) -> bool,
        spoilt: &'a Spoilt,
    ) -> Self {
        let written = all.iter_mut().map(|(name, it)| (&**name, it)).filter(|it| is_written(it.0));
        Self { buffers: written.collect(), spoilt, is_mixed: false }
    }

    pub fn get(&self, name: &str) -> &Tensor {
        self.buffers[name]
    }

    pub fn write(&mut self, name: &str, offsets: &[usize], block: &Tensor) -> Result<()> {
        self.open()?;
        Ok(self.buffers.get_mut(name).expect("it was checked").write_block(offsets, block)?)
    }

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

    /// Every write has been made.
    pub fn finish(mut self) -> Result<()> {
        // Buffers with no elements have had no write.
        self.open()?;
        self.is_mixed = false;
        Ok(())
    }
}

impl Drop for Targets<'_> {
    fn drop(&mut self) {
        if self.is_mixed {
            self.mark(false);
        }
    }
}
