//! The C boundary: exported symbols, and the pointers that callers pass.
//!
//! Only a foreign caller can make the pointer types here. The driver API obliges it to pass null
//! or a pointer that is valid for the call, which is what makes their methods safe.
#![allow(unsafe_code)]

pub mod indirect;

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_void};

use crate::error::{self, Code, Error, INVALID_VALUE, Result, ensure};
use crate::probe::{self, Plan};
use crate::region::Region;
use crate::settings::SETTINGS;

/// Exports each function under its own name, and lists the names in `SYMBOLS`. A body returns
/// `Result`, which the caller sees as a `CUresult`.
macro_rules! entry_points {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {
        pub const SYMBOLS: &[&str] = &[$(stringify!($name)),*];
        $(
            #[allow(unsafe_code)]
            // SAFETY: the double is loaded in place of the only other library with these names.
            #[unsafe(no_mangle)]
            extern "C" fn $name($($argument: $type),*) -> $crate::error::Code {
                $crate::ffi::call(stringify!($name), || $body)
            }
        )*
    };
}
pub(crate) use entry_points;

pub fn call(symbol: &str, body: impl FnOnce() -> Result) -> Code {
    let outcome = error::contain(|| {
        std::sync::LazyLock::force(&SETTINGS);
        probe::enter(symbol)?;
        ensure!(!crate::queue::on_stream_thread(), NOT_PERMITTED, "called by a host function");
        body()
    });
    outcome.inspect_err(|error| error.report(symbol)).map_or_else(|error| error.code, |()| 0)
}

// SAFETY: the name is this crate's own.
#[unsafe(no_mangle)]
extern "C" fn stayput_double_calls(name: Text) -> u64 {
    let probe = name.get().ok().and_then(|name| probe::find(&name));
    probe.map_or(u64::MAX, |probe| probe.lock().calls)
}

// SAFETY: the name is this crate's own.
#[unsafe(no_mangle)]
extern "C" fn stayput_double_fail(name: Text, code: Code, after: u32, times: u32) {
    let name = name.get().unwrap_or_default();
    match probe::find(&name) {
        Some(probe) => probe.lock().plan = Plan { code, after, times },
        None => error::abort(&format!("cannot inject a fault into unknown function {name:?}")),
    }
}

fn non_null<T>(pointer: *const T) -> Result {
    ensure!(!pointer.is_null(), INVALID_VALUE, "a pointer argument is null");
    Ok(())
}

/// Where the caller wants a result.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub fn set(self, value: T) -> Result {
        non_null(self.0)?;
        // SAFETY: the caller passed room for a `T`.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }
}

/// A value or an array that the caller passes by pointer. Any bits must make a valid `T`.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    pub fn get(self) -> Result<T> {
        self.at(0)
    }

    /// Reads an element. `index` must be below the count that the call states or implies.
    pub fn at(self, index: usize) -> Result<T> {
        non_null(self.0)?;
        // SAFETY: the caller passed as many elements as the call states or implies.
        Ok(unsafe { self.0.add(index).read_unaligned() })
    }
}

/// The array of pointers to a kernel's arguments.
#[repr(transparent)]
pub struct Arguments(*const *const c_void);

/// A string that ends with a zero byte.
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    pub fn get(&self) -> Result<Cow<'_, str>> {
        non_null(self.0)?;
        // SAFETY: the caller passed a terminated string.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_string_lossy())
    }
}

/// Host memory, whose length is another argument of the call.
#[repr(transparent)]
pub struct HostBuffer(*mut u8);

impl HostBuffer {
    pub fn address(&self) -> usize {
        self.0 as usize
    }

    /// Lends the buffer to `body`, which must not keep it, at the length that the call states.
    pub fn lend<R>(self, len: usize, body: impl FnOnce(Region) -> Result<R>) -> Result<R> {
        non_null(self.0)?;
        // SAFETY: the caller passed `len` bytes that last for the call, and `body` is done with
        // them before the call returns.
        body(unsafe { Region::borrowed(self.0, len) })
    }

    /// The buffer of a call that registers it. The region must be dropped when it is unregistered.
    pub fn registered(self, len: usize) -> Result<Region> {
        non_null(self.0)?;
        // SAFETY: the caller keeps registered memory mapped, and no work pending when it lets go.
        Ok(unsafe { Region::borrowed(self.0, len) })
    }
}

/// A function for a stream to call.
#[repr(transparent)]
pub struct HostFunction(Option<unsafe extern "C" fn(*mut c_void)>);

impl HostFunction {
    pub fn bind(self, data: usize) -> Result<impl FnOnce() + Send> {
        let function = self.0.ok_or_else(|| Error::new(INVALID_VALUE, "the function is null"))?;
        // SAFETY: the caller asked for this call, once, on a thread of the driver.
        Ok(move || unsafe { function(data as *mut c_void) })
    }
}
