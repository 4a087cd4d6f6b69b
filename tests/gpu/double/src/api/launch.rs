//! Modules, kernel launches and host functions (rule 9).

use std::sync::Arc;

use crate::driver::driver;
use crate::error::{Error, INVALID_CONTEXT, NOT_SUPPORTED, Result, ensure};
use crate::ffi::{Arguments, HostFunction, Out, Text, entry_points};
use crate::kernels::Module;

entry_points! {
    fn cuModuleLoadData(module: Out<usize>, image: Text) {
        let loaded = Module::load(driver()?.current()?, &image.get()?)?;
        module.set(driver()?.modules.insert(|_| Ok(Arc::new(loaded)))?)
    }

    // A program with candle links to these three, and does not start without them.
    fn cuModuleLoad(_module: usize, _path: usize) {
        Err(Error::new(NOT_SUPPORTED, "loading a file is not modelled"))
    }

    fn cuCtxDestroy_v2(_context: usize) {
        Err(Error::new(INVALID_CONTEXT, "a primary context cannot be destroyed"))
    }

    fn cuStreamIsCapturing(stream: usize, status: Out<u32>) {
        driver()?.stream(stream).and_then(|_| status.set(0))
    }

    fn cuModuleUnload(module: usize) {
        current_module(module)?;
        driver()?.modules.remove(module).map(drop)
    }

    fn cuModuleGetFunction(function: Out<usize>, module: usize, name: Text) {
        let kernel = current_module(module)?.kernel(&name.get()?)?;
        function.set(driver()?.functions.insert(|_| Ok((kernel, module)))?)
    }

    fn cuLaunchKernel(
        function: usize,
        grid_x: u32,
        grid_y: u32,
        grid_z: u32,
        block_x: u32,
        block_y: u32,
        block_z: u32,
        shared_bytes: u32,
        stream: usize,
        arguments: Arguments,
        extra: usize,
    ) {
        let driver = driver()?;
        let stream = driver.current_stream(stream)?;
        let (kernel, module) = driver.functions.get(function)?;
        stream.accepts(&driver.modules.get(module)?.context)?;
        let others = [grid_y, grid_z, block_y, block_z];
        let fits = (1..1 << 31).contains(&grid_x)
            && (1..=1024).contains(&block_x)
            && !others.contains(&0)
            && shared_bytes <= 48 << 10;
        ensure!(fits, INVALID_VALUE, "the launch's dimensions are out of range");
        ensure!(others == [1; 4], NOT_SUPPORTED, "the kernels are one-dimensional");
        ensure!(extra == 0, NOT_SUPPORTED, "packed arguments are not modelled");
        ensure!(shared_bytes == 0, NOT_SUPPORTED, "dynamic shared memory is not modelled");
        let work = kernel.launch(stream.context.device, grid_x, block_x, arguments);
        stream.submit("a kernel", None, work).map(drop)
    }

    fn cuLaunchHostFunc(stream: usize, function: HostFunction, data: usize) {
        let stream = driver()?.current_stream(stream)?;
        let call = function.bind(data)?;
        let work = move || {
            call();
            Ok(())
        };
        stream.submit("a host function", None, work).map(drop)
    }
}

fn current_module(handle: usize) -> Result<Arc<Module>> {
    let (context, module) = (driver()?.current()?, driver()?.modules.get(handle)?);
    let current = Arc::ptr_eq(&context, &module.context);
    ensure!(current, INVALID_CONTEXT, "the module's context is not current");
    Ok(module)
}
