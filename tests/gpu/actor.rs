//! The one actor of the GPU tests.

use std::path::PathBuf;
use std::time::Duration;

use stayput::prelude::*;
use stayput::{Result, TensorError};

use crate::support::Child;
use crate::{driver, kernels};

/// Far longer than a hand-off, so that a missing wait is certain to show.
pub const SLOW: Duration = Duration::from_millis(400);
/// Longer than any test waits; the actor is killed instead.
pub const ENDLESS: Duration = Duration::from_secs(100);

/// The one value that every element has.
pub fn uniform(tensor: &Tensor) -> Result<Option<f32>> {
    let elements = tensor.to_vec::<f32>()?;
    Ok(elements.iter().all(|x| x.to_bits() == elements[0].to_bits()).then_some(elements[0]))
}

#[derive(Default)]
pub struct Gpu {
    kept: Vec<Tensor>,
}

#[stayput::actor]
impl Gpu {
    /// The current device's name, and the ids of all that the actor was given.
    pub fn devices(&self) -> (String, Vec<String>) {
        let id = |device: &Device| device.info().unwrap().id().to_owned();
        (Device::current().to_string(), Device::assigned().iter().map(id).collect())
    }

    pub fn filled(&self, len: usize, value: f32) -> Result<Tensor> {
        kernels::filled(len, value)
    }

    /// Returns while its kernel is still queued.
    pub fn filled_slowly(&self, len: usize, value: f32, time: Duration) -> Result<Tensor> {
        kernels::spin(time);
        kernels::filled(len, value)
    }

    pub fn spin(&self, time: Duration) {
        kernels::spin(time);
    }

    pub fn is_busy(&self) -> bool {
        driver::is_busy()
    }

    /// Where the tensor arrived, and its one value.
    pub fn inspect(&self, tensor: Tensor) -> Result<(String, Option<f32>)> {
        Ok((tensor.device().to_string(), uniform(&tensor)?))
    }

    pub fn scaled(&self, tensor: Tensor, scale: f32) -> Tensor {
        kernels::scaled(&tensor, scale)
    }

    /// Queues a kernel that reads the tensor late, drops the tensor, and keeps the output.
    pub fn read_slowly(&mut self, tensor: Tensor) {
        kernels::spin(SLOW);
        self.kept.push(kernels::scaled(&tensor, 1.0));
    }

    pub fn keep(&mut self, tensor: Tensor) {
        self.kept.push(tensor);
    }

    pub fn keep_filled(&mut self, len: usize, value: f32) -> Result<()> {
        self.kept.push(kernels::filled(len, value)?);
        Ok(())
    }

    pub fn kept(&self) -> Vec<Tensor> {
        self.kept.clone()
    }

    pub fn first_kept(&self) -> Tensor {
        self.kept[0].clone()
    }

    /// Passes a tensor by value while its kernel is still queued.
    pub async fn pass_slowly(&self, to: GpuHandle, len: usize, value: f32) -> Result<Option<f32>> {
        kernels::spin(SLOW);
        Ok(to.inspect(kernels::filled(len, value)?).await?.1)
    }

    /// Forks a child, which must be refused the GPU.
    pub fn fork(&mut self, gate: PathBuf) -> Child {
        Child::fork(gate, || {
            let made = Tensor::allocate(Device::current(), DType::U8, &[4]).map(drop);
            let written = self.kept[0].write_bytes(0, &[0; 4]);
            self.kept.clear();
            [made, written].iter().all(|it| format!("{it:?}").contains("a forked child"))
        })
    }

    pub fn drop_kept(&mut self) {
        self.kept.clear();
    }

    pub fn overwrite_kept(&mut self, value: f32) {
        self.kept.iter_mut().for_each(|tensor| kernels::fill(tensor, value));
    }

    /// Fetches into the kept tensors while a kernel is still to read them, and returns its output.
    pub async fn refill(&mut self, source: ObjectRef<Vec<Tensor>>) -> Result<Tensor> {
        kernels::spin(SLOW);
        let before = kernels::scaled(&self.kept[0], 1.0);
        self.kept = source.fetch().into_buffers(std::mem::take(&mut self.kept)).await?;
        Ok(before)
    }

    /// Allocates, fills and drops on threads that have never had a context.
    pub fn on_other_threads(&self, value: f32) -> Result<Tensor> {
        let make = move || Tensor::full(&[1000], value)?.to_device(Device::current());
        let first = std::thread::spawn(make).join().unwrap()?;
        let copy = std::thread::spawn(move || first.copy()).join().unwrap()?;
        Ok(copy)
    }

    pub fn on_each_device(&self, value: f32) -> Result<Vec<Tensor>> {
        let host = Tensor::full(&[1000], value)?;
        let on =
            |&device| std::thread::scope(|s| s.spawn(|| host.to_device(device)).join().unwrap());
        Ok(Device::assigned().iter().map(on).collect::<Result<_, _>>()?)
    }

    /// A slice of its own, written late on a stream of its own.
    pub fn own_slice(&self, elements: Vec<f32>) -> anyhow::Result<Tensor> {
        let stream = stayput::cuda::stream(Device::current())?;
        kernels::spin(SLOW);
        Ok(Tensor::try_from(stream.fork()?.clone_htod(&elements)?)?)
    }

    /// A transposed view, a slice with gaps and a host tensor.
    pub fn views(&self, host: Tensor) -> Result<(Tensor, Tensor, Tensor)> {
        let device = host.to_device(Device::current())?;
        Ok((device.transpose(0, 1)?, device.slice(1, 1..3)?, host))
    }

    pub fn to_host(&self, tensors: (Tensor, Tensor, Tensor)) -> Result<Vec<(String, Tensor)>> {
        let to_host =
            |t: Tensor| Ok((t.device().to_string(), t.contiguous()?.to_device(Device::CPU)?));
        <[Tensor; 3]>::from(tensors).into_iter().map(to_host).collect()
    }

    pub fn try_allocate(&self, len_bytes: usize) -> Option<TensorError> {
        Tensor::allocate(Device::current(), DType::U8, &[len_bytes]).err()
    }

    pub fn fault(&self) -> Result<Tensor> {
        let tensor = kernels::filled(10, 1.0)?;
        kernels::spin(SLOW);
        kernels::fault();
        Ok(tensor)
    }

    /// Returns no tensor, so nothing waits for the fault. The file is made once it has happened.
    pub fn fault_unnoticed(&self, happened: PathBuf) {
        kernels::spin(SLOW);
        kernels::fault();
        let stream = stayput::cuda::stream(Device::current()).unwrap();
        std::thread::spawn(move || stream.synchronize().map_err(|_| std::fs::write(happened, "")));
    }

    pub fn touch(&self, path: PathBuf) {
        std::fs::write(path, "").unwrap();
    }

    pub fn driver_calls(&self, functions: Vec<String>) -> Vec<u64> {
        functions.iter().map(|function| driver::calls(function)).collect()
    }

    pub fn fail_driver_call(&self, function: String, code: i32, times: u32) {
        driver::fail(&function, code, times);
    }
}

/// An actor on the GPU that every other such actor of the test has.
pub async fn sharing() -> GpuHandle {
    Gpu::spawn().gpus(0.1).await.unwrap()
}
