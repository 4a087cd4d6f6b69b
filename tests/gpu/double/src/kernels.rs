//! Modules, and the host twins of the kernels in `tests/gpu/kernels.cu`.

use std::sync::Arc;
use std::time::Duration;

use crate::context::Context;
use crate::devices::Device;
use crate::driver::driver;
use crate::error::{Error, INVALID_PTX, NOT_FOUND, NOT_SUPPORTED, Result, ensure};
use crate::ffi::Arguments;
use crate::queue::Work;
use crate::settings::SETTINGS;
use crate::space::{Access, Engine, Span};

const CHUNK_FLOATS: usize = 16 << 10;

/// Copies a launch's arguments, and returns the work to run late.
pub type Twin = fn(Device, &Arguments) -> Result<Work>;

pub struct Module {
    pub context: Arc<Context>,
    entries: Vec<String>,
}

impl Module {
    pub fn load(context: Arc<Context>, ptx: &str) -> Result<Self> {
        let code = ptx.lines().filter_map(|line| line.split("//").next());
        let words = code.flat_map(|line| line.split([' ', '\t', '(']));
        let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
        let [".version", version, ".target", ..] = words[..] else {
            return Err(Error::new(crate::error::INVALID_IMAGE, "the image is not PTX text"));
        };
        let parsed = version.split_once('.').and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()));
        let parsed = parsed.ok_or_else(|| Error::new(INVALID_PTX, "the version is malformed"))?;
        let driver = SETTINGS.driver_version;
        let known = parsed <= newest_ptx(driver);
        ensure!(known, UNSUPPORTED_PTX_VERSION, "PTX {version} is too new for driver {driver}");
        let entries = words.windows(2).filter(|pair| pair[0] == ".entry");
        Ok(Self { context, entries: entries.map(|pair| pair[1].to_owned()).collect() })
    }

    pub fn twin(&self, name: &str) -> Result<Twin> {
        if !self.entries.iter().any(|entry| entry == name) {
            return Err(Error::new(NOT_FOUND, format!("the module has no entry {name}")));
        }
        match name {
            "fill" => Ok(fill),
            "scale_add" => Ok(scale_add),
            "gather_rows" => Ok(crate::gather::gather_rows),
            "spin" => Ok(spin),
            "fault" => Ok(fault),
            _ => Err(Error::new(NOT_SUPPORTED, format!("kernel {name} has no host twin"))),
        }
    }
}

/// The newest PTX version that a driver compiles.
fn newest_ptx(driver_version: i32) -> (i32, i32) {
    match (driver_version / 1000, driver_version % 1000 / 10) {
        // CUDA 12.6 kept the PTX version of 12.5.
        (12, minor @ 6..) => (8, minor - 1),
        (major, minor) => (major - 4, minor),
    }
}

fn floats(device: Device, start: usize, count: usize, access: Access) -> Result<Span> {
    ensure!(count == 0 || start.is_multiple_of(4), MISALIGNED_ADDRESS, "a float at {start:#x}");
    driver()?.resolve(start, count.saturating_mul(4), Engine::Kernel(device), access)
}

fn fill(device: Device, arguments: &Arguments) -> Result<Work> {
    let (out, value, count) = (arguments.get(0)?, arguments.get::<f32>(1)?, arguments.get(2)?);
    Ok(Box::new(move || {
        let out = floats(device, out, count, Access::Write)?;
        let chunk = value.to_ne_bytes().repeat(count.min(CHUNK_FLOATS));
        for first in (0..count).step_by(CHUNK_FLOATS) {
            out.write(first * 4, &chunk[..CHUNK_FLOATS.min(count - first) * 4]);
        }
        Ok(())
    }))
}

fn scale_add(device: Device, arguments: &Arguments) -> Result<Work> {
    let (input, out) = (arguments.get(0)?, arguments.get(1)?);
    let (scale, add, count) = (arguments.get(2)?, arguments.get(3)?, arguments.get(4)?);
    Ok(Box::new(move || {
        let input = floats(device, input, count, Access::Read)?;
        let out = floats(device, out, count, Access::Write)?;
        let mut buffer = vec![0f32; count.min(CHUNK_FLOATS)];
        for first in (0..count).step_by(CHUNK_FLOATS) {
            let chunk = &mut buffer[..CHUNK_FLOATS.min(count - first)];
            input.read(first * 4, bytemuck::cast_slice_mut(chunk));
            for value in chunk.iter_mut() {
                *value = value.mul_add(scale, add);
            }
            out.write(first * 4, bytemuck::cast_slice(chunk));
        }
        Ok(())
    }))
}

fn spin(_: Device, arguments: &Arguments) -> Result<Work> {
    let duration = Duration::from_nanos(arguments.get(0)?);
    Ok(Box::new(move || {
        std::thread::sleep(duration);
        Ok(())
    }))
}

fn fault(device: Device, _: &Arguments) -> Result<Work> {
    Ok(Box::new(move || floats(device, 0, 1, Access::Write).map(drop)))
}
