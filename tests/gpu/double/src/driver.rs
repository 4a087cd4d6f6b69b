//! What a process has after `cuInit`: its devices, contexts, handles and address space.

use std::cell::RefCell;
use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::context::{Context, Stream};
use crate::devices::{self, Device};
use crate::error::{self, Code, Error, Result, ensure};
use crate::kernels::Module;
use crate::memory::Memory;
use crate::on_host::Kernel;
use crate::queue::Done;
use crate::space::{Access, Engine, Kind, Space, Span};

/// The handle of a primary context is this plus its ordinal. It is the same after a reset.
const FIRST_CONTEXT: usize = 0xc000;

static DRIVER: OnceLock<std::result::Result<Driver, Code>> = OnceLock::new();

thread_local! {
    /// Has no destructor, so that the destructors of other thread-locals can still call in.
    static STACK: ManuallyDrop<RefCell<Vec<usize>>> =
        const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

/// Gives `body` the calling thread's stack of context handles.
pub fn with_stack<R>(body: impl FnOnce(&mut Vec<usize>) -> R) -> R {
    STACK.with(|stack| body(&mut stack.borrow_mut()))
}

pub fn init() -> Result {
    let driver = DRIVER.get_or_init(|| {
        let list = std::env::var_os("CUDA_VISIBLE_DEVICES");
        let devices = devices::visible(list.as_ref().map(|list| list.to_string_lossy()).as_deref());
        let devices = devices.inspect_err(|error| error.report("cuInit")).map_err(|e| e.code)?;
        Ok(Driver { process: std::process::id(), devices, ..Driver::default() })
    });
    driver.as_ref().map_err(|code| Error::quiet(*code))?;
    self::driver().map(drop)
}

pub fn driver() -> Result<&'static Driver> {
    let Some(Ok(driver)) = DRIVER.get() else {
        return Err(Error::new(error::NOT_INITIALIZED, "cuInit has not succeeded"));
    };
    ensure!(driver.process == std::process::id(), NOT_INITIALIZED, "the process has forked");
    Ok(driver)
}

/// The driver, for a call that needs no context but fails in a faulted one.
pub fn healthy_driver() -> Result<&'static Driver> {
    let driver = driver()?;
    if let Ok(context) = driver.current_unchecked() {
        context.check()?;
    }
    Ok(driver)
}

/// Objects by handle. No handle is used twice, in this table or another.
pub struct Table<T>(Mutex<HashMap<usize, T>>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> Table<T> {
    pub fn insert(&self, make: impl FnOnce(usize) -> Result<T>) -> Result<usize> {
        static NEXT: AtomicUsize = AtomicUsize::new(0x10_0000);
        let handle = NEXT.fetch_add(16, Relaxed);
        let object = make(handle)?;
        self.0.lock().insert(handle, object);
        Ok(handle)
    }

    pub fn get(&self, handle: usize) -> Result<T> {
        self.0.lock().get(&handle).cloned().ok_or_else(|| stale(handle))
    }

    pub fn remove(&self, handle: usize) -> Result<T> {
        self.0.lock().remove(&handle).ok_or_else(|| stale(handle))
    }
}

fn stale(handle: usize) -> Error {
    Error::new(error::INVALID_HANDLE, format!("handle {handle:#x} was destroyed or never made"))
}

pub struct Event {
    pub context: Arc<Context>,
    pub timed: bool,
    /// The latest record.
    pub record: Mutex<Option<Done>>,
}

#[derive(Default)]
pub struct Driver {
    process: u32,
    pub devices: Vec<Device>,
    /// The live contexts by handle, each with its count of retains.
    contexts: Mutex<HashMap<usize, (Arc<Context>, usize)>>,
    pub streams: Table<Stream>,
    pub events: Table<Arc<Event>>,
    pub modules: Table<Arc<Module>>,
    /// Each function with the handle of its module.
    pub functions: Table<(Kernel, usize)>,
    pub allocations: Table<Arc<Memory>>,
    pub space: Mutex<Space>,
}

impl Driver {
    pub fn device(&self, ordinal: i32) -> Result<Device> {
        let device = usize::try_from(ordinal).ok().and_then(|ordinal| self.devices.get(ordinal));
        device
            .copied()
            .ok_or_else(|| Error::new(error::INVALID_DEVICE, format!("ordinal {ordinal}")))
    }

    pub fn ordinal(&self, device: Device) -> Result<i32> {
        let ordinal = self.devices.iter().position(|visible| *visible == device);
        let hidden = || Error::new(error::INVALID_DEVICE, format!("{device:?} is not visible"));
        ordinal.map(|ordinal| ordinal as i32).ok_or_else(hidden)
    }

    /// Checks that this process may import memory of `owner`, which may be hidden from it.
    pub fn check_reachable(&self, owner: Device) -> Result {
        let reachable = self.devices.iter().any(|device| device.can_map(owner));
        ensure!(reachable, INVALID_DEVICE, "no visible device has peer access to {owner:?}");
        Ok(())
    }

    /// The handle of a device's primary context, live or not.
    pub fn primary(&self, ordinal: i32) -> Result<usize> {
        self.device(ordinal).map(|_| FIRST_CONTEXT + ordinal as usize)
    }

    pub fn retain(&self, ordinal: i32) -> Result<usize> {
        let (device, handle) = (self.device(ordinal)?, self.primary(ordinal)?);
        let mut contexts = self.contexts.lock();
        if let Some((context, retains)) = contexts.get_mut(&handle) {
            context.check()?;
            *retains += 1;
        } else {
            contexts.insert(handle, (Context::new(device)?, 1));
        }
        Ok(handle)
    }

    pub fn release(&self, ordinal: i32) -> Result {
        let (device, handle) = (self.device(ordinal)?, self.primary(ordinal)?);
        let mut contexts = self.contexts.lock();
        let Some((context, retains)) = contexts.get_mut(&handle) else {
            return Err(Error::new(error::INVALID_CONTEXT, "the context is not retained"));
        };
        *retains -= 1;
        if *retains == 0 {
            context.destroy();
            contexts.remove(&handle);
            self.space.lock().mappings.retain(|_, mapping| match mapping.kind {
                Kind::Virtual(_) => true,
                Kind::Ipc { opener, .. } => opener != device,
                _ => mapping.memory.device != device,
            });
        }
        Ok(())
    }

    /// The live context with this handle, faulted or not.
    pub fn context(&self, handle: usize) -> Result<Arc<Context>> {
        let known = (FIRST_CONTEXT..FIRST_CONTEXT + self.devices.len()).contains(&handle);
        ensure!(known, INVALID_CONTEXT, "{handle:#x} is not a context");
        let context = self.contexts.lock().get(&handle).map(|(context, _)| context.clone());
        context.ok_or_else(|| Error::new(error::CONTEXT_IS_DESTROYED, "the context was released"))
    }

    fn current_unchecked(&self) -> Result<Arc<Context>> {
        let none = || Error::new(error::INVALID_CONTEXT, "this thread has no current context");
        self.context(with_stack(|stack| stack.last().copied()).ok_or_else(none)?)
    }

    pub fn current(&self) -> Result<Arc<Context>> {
        let context = self.current_unchecked()?;
        context.check().map(|()| context)
    }

    /// The current context, for a call by which a correct program asks whether there is one.
    pub fn asked_for_current(&self) -> Result<Arc<Context>> {
        with_stack(|stack| stack.last().map(drop)).ok_or(Error::quiet(error::INVALID_CONTEXT))?;
        self.current()
    }

    /// A stream of any context.
    pub fn stream(&self, handle: usize) -> Result<Stream> {
        let stream = match handle {
            0 | 1 => self.current()?.legacy_stream(),
            2 => self.current()?.per_thread_stream()?,
            _ => self.streams.get(handle)?,
        };
        stream.context.check().map(|()| stream)
    }

    /// A stream of the current context (rule 6).
    pub fn current_stream(&self, handle: usize) -> Result<Stream> {
        let stream = self.stream(handle)?;
        let current = Arc::ptr_eq(&stream.context, &self.current()?);
        ensure!(current, INVALID_CONTEXT, "the stream's context is not current");
        Ok(stream)
    }

    pub fn event(&self, handle: usize) -> Result<Arc<Event>> {
        let event = self.events.get(handle)?;
        event.context.check().map(|()| event)
    }

    pub fn resolve(&self, start: usize, len: usize, by: Engine, access: Access) -> Result<Span> {
        self.space.lock().resolve(start, len, by, access)
    }
}
