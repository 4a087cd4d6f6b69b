//! Calls into a library that `host/compile` has made of a kernel's source.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::path::Path;

use crate::devices::Device;
use crate::error::{Code, Error, NOT_SUPPORTED, Result};
use crate::ffi::Arguments;
use crate::queue::Work;
use crate::space::Access;
use crate::window::Windows;

type Open = extern "C" fn(&mut Run, usize, usize, bool, &mut [usize; 2]) -> bool;

#[derive(Clone, Copy)]
pub struct Kernel {
    bind: unsafe extern "C" fn(Arguments) -> *mut c_void,
    run: unsafe extern "C" fn(*mut c_void, u32, u32, Open, &mut Run) -> Code,
    free: unsafe extern "C" fn(*mut c_void),
}

/// A kernel with a copy of its arguments.
struct Bound(Kernel, *mut c_void);

// SAFETY: it is plain memory with one owner.
unsafe impl Send for Bound {}

impl Drop for Bound {
    fn drop(&mut self) {
        // SAFETY: `bind` made it, and this is its last use.
        unsafe { (self.0.free)(self.1) }
    }
}

struct Run {
    windows: Windows,
    refusal: Option<Error>,
}

extern "C" fn open(
    run: &mut Run,
    at: usize,
    len: usize,
    writes: bool,
    to: &mut [usize; 2],
) -> bool {
    match run.windows.open(at, len, if writes { Access::Write } else { Access::Read }) {
        Ok(range) => *to = [range.start, range.end],
        Err(refusal) => run.refusal = Some(refusal),
    }
    run.refusal.is_none()
}

impl Kernel {
    pub fn find(library: &Path, name: &str) -> Result<Self> {
        // SAFETY: the library is never unloaded, and has the signatures of `host/run.cpp`.
        let find = || unsafe {
            let library = ManuallyDrop::new(libloading::Library::new(library)?);
            let bind = *library.get(format!("bind_{name}"))?;
            Ok(Self { bind, run: *library.get("run_bound")?, free: *library.get("free_bound")? })
        };
        find().map_err(|cause: libloading::Error| {
            Error::new(NOT_SUPPORTED, format!("{name} is not compiled for the host: {cause:?}"))
        })
    }

    /// Copies a launch's arguments, and returns the work to run late.
    pub fn launch(self, device: Device, blocks: u32, threads: u32, arguments: Arguments) -> Work {
        // SAFETY: the driver's caller passed a pointer to each of the kernel's arguments.
        let bound = Bound(self, unsafe { (self.bind)(arguments) });
        Box::new(move || {
            let (bound, mut run) = (bound, Run { windows: Windows::new(device), refusal: None });
            // SAFETY: the kernel touches only its own memory, and what `open` has allowed.
            match unsafe { (self.run)(bound.1, blocks, threads, open, &mut run) } {
                0 => Ok(()),
                code => Err(run.refusal.unwrap_or_else(|| Error::new(code, "a thread faulted"))),
            }
        })
    }
}
