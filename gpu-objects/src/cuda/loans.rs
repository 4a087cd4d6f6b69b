//! Memory that another library has been lent, and that must not be reused when it lets go.
//!
//! One thread for each GPU, started by its first loan, takes such memory back. It sleeps unless
//! there is some to take, or a library must be asked whether it has let go.

use std::time::Duration;
use std::{mem, thread};

use parking_lot::{Condvar, Mutex};

use super::gpu::Gpu;
use crate::{Device, DeviceContext, Tensor, TensorError};

const POLL: Duration = Duration::from_millis(100);

/// Takes back what a library that gives no notice has let go of. True if it still has any.
pub type Sweep = fn() -> bool;

#[derive(Default)]
pub(super) struct Loans {
    state: Mutex<State>,
    changed: Condvar,
    /// Held while memory is being taken back.
    settling: Mutex<()>,
}

#[derive(Default)]
struct State {
    has_thread: bool,
    /// Let go of, by a library whose work on them may still be queued.
    returned: Vec<Tensor>,
    sweep: Option<Sweep>,
    has_news: bool,
}

impl Loans {
    fn started(device: Device) -> Result<Gpu, TensorError> {
        let gpu = *device.context::<Gpu>()?;
        let mut state = gpu.loans.state.lock();
        if !state.has_thread {
            let thread = thread::Builder::new().name("stayput-loans".into());
            thread.spawn(move || gpu.loans.attend(gpu)).map_err(|e| device.error(e.into()))?;
            state.has_thread = true;
        }
        Ok(gpu)
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        state.has_news = true;
        self.changed.notify_one();
    }

    fn attend(&self, gpu: Gpu) {
        loop {
            let has_more = self.settle(gpu);
            let mut state = self.state.lock();
            if has_more {
                self.changed.wait_while_for(&mut state, |state| !state.has_news, POLL);
            } else {
                self.changed.wait_while(&mut state, |state| !state.has_news);
            }
            state.has_news = false;
        }
    }

    /// Takes back all that has been let go of by now. It blocks for the GPU's work if it must.
    /// True if it should be called again.
    pub fn settle(&self, gpu: Gpu) -> bool {
        let _settling = self.settling.lock();
        let mut state = self.state.lock();
        let (returned, sweep) = (mem::take(&mut state.returned), state.sweep);
        drop(state);
        let has_more = sweep.is_some_and(|sweep| sweep());
        // A GPU that has failed for good runs no more work.
        if !returned.is_empty() && gpu.context.synchronize().is_err() && gpu.check().is_ok() {
            self.state.lock().returned.extend(returned);
            return true;
        }
        has_more
    }
}

/// Has `sweep` called now and then until it says that nothing is out, and whenever the GPU is full.
/// There is one for a GPU.
pub fn keep_sweeping(device: Device, sweep: Sweep) -> Result<(), TensorError> {
    Loans::started(device)?.loans.update(|state| state.sweep = Some(sweep));
    Ok(())
}

/// A tensor that a library uses on streams that it has not named. After this is dropped, the tensor
/// is still held until all the work that this process had queued on its GPU has ended.
pub struct Lent {
    gpu: Gpu,
    tensor: Tensor,
}

impl Lent {
    /// Lends a tensor that is on a GPU.
    pub fn new(tensor: Tensor) -> Result<Self, TensorError> {
        Ok(Self { gpu: Loans::started(tensor.device())?, tensor })
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        self.gpu.loans.update(|state| state.returned.push(self.tensor.clone()));
    }
}
