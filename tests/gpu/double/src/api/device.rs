//! Start-up, error names, devices and contexts.

use std::ffi::c_char;

use crate::devices::Device;
use crate::driver::{self, driver, with_stack};
use crate::error::{self, Code, Error, INVALID_CONTEXT, INVALID_VALUE, Result, ensure};
use crate::ffi::{HostBuffer, Out, entry_points};
use crate::settings::SETTINGS;

const NAME: &[u8] = b"Stayput test double";

entry_points! {
    fn cuInit(flags: u32) {
        ensure!(flags == 0, INVALID_VALUE, "the flags must be zero");
        driver::init()
    }

    fn cuDriverGetVersion(version: Out<i32>) {
        version.set(SETTINGS.driver_version)
    }

    fn cuGetErrorName(code: Code, name: Out<*const c_char>) {
        describe(code, name)
    }

    fn cuGetErrorString(code: Code, text: Out<*const c_char>) {
        describe(code, text)
    }

    fn cuDeviceGetCount(count: Out<i32>) {
        count.set(driver()?.devices.len() as i32)
    }

    fn cuDeviceGet(device: Out<i32>, ordinal: i32) {
        driver()?.device(ordinal)?;
        device.set(ordinal)
    }

    fn cuDeviceGetName(name: HostBuffer, len: i32, ordinal: i32) {
        driver()?.device(ordinal)?;
        ensure!(len > 0, INVALID_VALUE, "there is no room for a name");
        let text = [&NAME[..NAME.len().min(len as usize - 1)], &[0]].concat();
        name.lend(len as usize, |name| {
            name.write(0, &text);
            Ok(())
        })
    }

    fn cuDeviceGetUuid(uuid: Out<[u8; 16]>, ordinal: i32) {
        let device = driver()?.device(ordinal)?;
        uuid.set(if SETTINGS.are_slices { Device(u8::MAX) } else { device }.uuid())
    }

    fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, ordinal: i32) {
        uuid.set(driver()?.device(ordinal)?.uuid())
    }

    fn cuDeviceTotalMem_v2(bytes: Out<usize>, ordinal: i32) {
        driver()?.device(ordinal)?;
        bytes.set(SETTINGS.memory_bytes)
    }

    fn cuDeviceGetAttribute(value: Out<i32>, attribute: u32, ordinal: i32) {
        value.set(driver()?.device(ordinal)?.attribute(attribute)?)
    }

    fn cuDeviceCanAccessPeer(can: Out<i32>, ordinal: i32, peer: i32) {
        let (device, peer) = (driver()?.device(ordinal)?, driver()?.device(peer)?);
        can.set((device != peer && device.can_map(peer)).into())
    }

    fn cuDevicePrimaryCtxRetain(context: Out<usize>, ordinal: i32) {
        context.set(driver()?.retain(ordinal)?)
    }

    fn cuDevicePrimaryCtxRelease_v2(ordinal: i32) {
        driver()?.release(ordinal)
    }

    fn cuCtxSetCurrent(context: usize) {
        let driver = driver()?;
        let context = (context != 0).then(|| driver.context(context).map(|_| context)).transpose()?;
        with_stack(|stack| {
            stack.pop();
            stack.extend(context);
        });
        Ok(())
    }

    fn cuCtxGetCurrent(context: Out<usize>) {
        driver()?;
        context.set(with_stack(|stack| stack.last().copied()).unwrap_or(0))
    }

    fn cuCtxPushCurrent_v2(context: usize) {
        driver()?.context(context)?;
        with_stack(|stack| stack.push(context));
        Ok(())
    }

    fn cuCtxPopCurrent_v2(context: Out<usize>) {
        driver()?;
        let empty = || Error::new(INVALID_CONTEXT, "this thread has no current context");
        let popped = with_stack(Vec::pop).ok_or_else(empty)?;
        if context.is_null() { Ok(()) } else { context.set(popped) }
    }

    fn cuCtxGetDevice(ordinal: Out<i32>) {
        let driver = driver()?;
        ordinal.set(driver.ordinal(driver.asked_for_current()?.device)?)
    }

    fn cuCtxSynchronize() {
        driver()?.current()?.synchronize()
    }
}

fn describe(code: Code, text: Out<*const c_char>) -> Result {
    let name = error::name(code);
    text.set(name.map_or(std::ptr::null(), |name| name.as_ptr()))?;
    name.map(drop).ok_or(Error::quiet(INVALID_VALUE))
}
