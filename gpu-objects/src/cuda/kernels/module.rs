//! Loading and launching kernels. Each file of PTX is loaded when it is first needed.

#![allow(unsafe_code)]

use std::collections::hash_map::Entry;
use std::ffi::{CString, c_void};
use std::ptr;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::cuda::driver::{DriverError, Handle, call};
use crate::cuda::handles::{Context, RawStream};

/// Every kernel is written for blocks of this many threads.
pub(super) const BLOCK_THREADS: u64 = 256;
/// Every kernel loops over its work, so a larger job needs no more blocks.
const BLOCKS_LIMIT: u64 = 1 << 16;

/// One file of kernels.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Module {
    Cast,
    Copy,
    Delta,
    Fp8,
    Gather,
    Ranges,
    Reduce,
}

impl Module {
    fn ptx(self) -> &'static str {
        match self {
            Self::Cast => include_str!("cast.ptx"),
            Self::Copy => include_str!("copy.ptx"),
            Self::Delta => include_str!("delta.ptx"),
            Self::Fp8 => include_str!("fp8.ptx"),
            Self::Gather => include_str!("gather.ptx"),
            Self::Ranges => include_str!("ranges.ptx"),
            Self::Reduce => include_str!("reduce.ptx"),
        }
    }
}

/// What has been loaded on one GPU. Nothing is unloaded.
#[derive(Default)]
pub(crate) struct Kernels(Mutex<Loaded>);

#[derive(Default)]
struct Loaded {
    modules: FxHashMap<Module, Handle>,
    kernels: FxHashMap<String, Kernel>,
}

#[derive(Clone, Copy)]
pub(super) struct Kernel(Handle);

impl Kernels {
    /// It also makes the context the calling thread's.
    pub(super) fn get(
        &self,
        context: Context,
        module: Module,
        name: &str,
    ) -> Result<Kernel, DriverError> {
        context.bind()?;
        let Loaded { modules, kernels } = &mut *self.0.lock();
        if let Some(&kernel) = kernels.get(name) {
            return Ok(kernel);
        }
        let text = |text: &str| CString::new(text).expect("it has no zero byte");
        let mut handle = 0;
        let module = match modules.entry(module) {
            Entry::Occupied(loaded) => *loaded.get(),
            Entry::Vacant(place) => {
                // SAFETY: the pointers are to a live handle and to terminated PTX.
                unsafe { call!(cuModuleLoadData(&mut handle, text(module.ptx()).as_ptr())) }?;
                *place.insert(handle)
            }
        };
        // SAFETY: the module is live, and the pointers are to a live handle and a terminated name.
        unsafe { call!(cuModuleGetFunction(&mut handle, module, text(name).as_ptr())) }?;
        kernels.insert(name.to_owned(), Kernel(handle));
        Ok(Kernel(handle))
    }
}

/// Where a launch finds one of its arguments.
pub(super) fn argument<T>(value: &T) -> *const c_void {
    ptr::from_ref(value).cast()
}

impl Kernel {
    /// Queues it with `blocks` blocks, or as many as are allowed. There must be at least one.
    ///
    /// # Safety
    ///
    /// The arguments must be live and of the kernel's types, and the memory that it touches must
    /// stay mapped until it has ended. The stream's context must be current.
    pub unsafe fn launch(
        self,
        stream: &RawStream,
        blocks: u64,
        arguments: &[*const c_void],
    ) -> Result<(), DriverError> {
        let (blocks, threads) = (blocks.min(BLOCKS_LIMIT) as u32, BLOCK_THREADS as u32);
        let (stream, arguments, extra) = (stream.raw(), arguments.as_ptr(), ptr::null());
        // SAFETY: the caller's promise. The driver copies the arguments before it returns.
        unsafe {
            call!(cuLaunchKernel(self.0, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, extra))
        }
    }
}
