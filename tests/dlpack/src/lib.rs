//! A library for `check.py` to load. It keeps the last tensor that it was given.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::{CString, c_char};

use stayput_gpu_objects::Tensor;
use stayput_interop::dlpack::dlpark::ffi::DLManagedTensorVersioned as Managed;
use stayput_interop::dlpack::{Dlpack, from_dlpack, into_dlpack, to_dlpack};

thread_local! {
    static KEPT: RefCell<Option<Tensor>> = RefCell::default();
    static TEXT: RefCell<CString> = RefCell::default();
}

fn kept<T>(read: impl FnOnce(&Tensor) -> T) -> T {
    KEPT.with_borrow(|kept| read(kept.as_ref().expect("one was taken")))
}

/// Takes a tensor. It gives its type, shape and bytes, or else the error, until the next call.
///
/// # Safety
///
/// `managed` must be a live host tensor that the caller gives away.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn take(managed: *mut Managed) -> *const c_char {
    // SAFETY: the caller vouches for it.
    let taken = unsafe { from_dlpack(&Dlpack::from_raw(managed).expect("it is not null")) };
    let text = match &taken {
        Ok(tensor) => format!("{} {:?} {:?}", tensor.dtype(), tensor.shape(), tensor.as_bytes()),
        Err(error) => error.to_string(),
    };
    KEPT.set(taken.ok());
    TEXT.set(CString::new(text).expect("it has no zero byte"));
    TEXT.with_borrow(|text| text.as_ptr())
}

/// Lends the tensor, or the transpose of its columns from the second on.
#[unsafe(no_mangle)]
pub extern "C" fn lend(as_view: bool) -> *mut Managed {
    let lent = kept(|tensor| match as_view {
        true => to_dlpack(&tensor.slice(1, 1..)?.transpose(0, 1)?),
        false => to_dlpack(tensor),
    });
    lent.expect("it came by DLPack").into_raw()
}

/// Gives the tensor away.
#[unsafe(no_mangle)]
pub extern "C" fn give() -> *mut Managed {
    into_dlpack(KEPT.take().expect("one was taken")).expect("it came by DLPack").into_raw()
}

/// Where the tensor's bytes are.
#[unsafe(no_mangle)]
pub extern "C" fn address() -> usize {
    kept(|tensor| tensor.as_bytes().expect("it is on the host").as_ptr().addr())
}

/// Whether anything else holds the tensor.
#[unsafe(no_mangle)]
pub extern "C" fn is_lent() -> bool {
    !kept(Tensor::is_unique)
}
