//! What a library asks about contexts that it did not make.

use std::sync::atomic::Ordering::Relaxed;

use crate::driver::driver;
use crate::error::ensure;
use crate::ffi::{Out, Text, entry_points};

/// The values of `CUdriverProcAddressQueryResult`.
const FOUND: u32 = 0;
const SYMBOL_NOT_FOUND: u32 = 1;

entry_points! {
    fn cuDevicePrimaryCtxGetState(ordinal: i32, flags: Out<u32>, is_active: Out<i32>) {
        let driver = driver()?;
        let context = driver.context(driver.primary(ordinal)?).ok();
        is_active.set(context.is_some().into())?;
        flags.set(context.map_or(0, |context| context.flags.load(Relaxed)))
    }

    fn cuCtxGetId(context: usize, id: Out<u64>) {
        let driver = driver()?;
        id.set(if context == 0 { driver.asked_for_current() } else { driver.context(context) }?.id)
    }

    fn cuCtxGetFlags(flags: Out<u32>) {
        flags.set(driver()?.asked_for_current()?.flags.load(Relaxed))
    }

    fn cuCtxSetFlags(flags: u32) {
        ensure!(flags <= 0xff, INVALID_VALUE, "unknown flags {flags:#x}");
        driver()?.asked_for_current()?.flags.store(flags, Relaxed);
        Ok(())
    }

    // UCX links to every function but this one, and to another that needs dma_buf.
    fn cuGetProcAddress_v2(name: Text, function: Out<usize>, _version: i32, _flags: u64, status: Out<u32>) {
        let is_known = name.get()? == "cuCtxSetFlags";
        function.set(if is_known { cuCtxSetFlags as *const () as usize } else { 0 })?;
        if status.is_null() {
            return Ok(());
        }
        status.set(if is_known { FOUND } else { SYMBOL_NOT_FOUND })
    }
}
