//! Packs, casts and reductions: the same bits as on the host, with nothing passing through it.

use stayput::collective::ReduceOp;
use stayput::prelude::*;
use stayput::{Result, TensorError};

use crate::actor::ENDLESS;
use crate::collectives::rank::{Step, all_ok};
use crate::driver::{calls, has_double, has_gpus, is_busy};
use crate::kernels;
use crate::nccl::sharing_a_gpu;

const FLOATS: [DType; 4] = [DType::F16, DType::BF16, DType::F32, DType::F64];
const COUNTED: [&str; 4] =
    ["cuLaunchKernel", "cuMemcpyDtoDAsync", "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync"];

fn noise(random: &mut fastrand::Rng, dtype: DType, shape: &[usize]) -> Tensor {
    let mut tensor = Tensor::zeros(dtype, shape).unwrap();
    random.fill(tensor.make_mut_bytes().unwrap());
    tensor
}

fn here(tensor: &Tensor) -> Tensor {
    tensor.to_device(Device::current()).unwrap()
}

/// Slices, turns and repeats a tensor in a way that depends only on its shape and the seed.
fn view(tensor: &Tensor, seed: u64) -> Result<Tensor, TensorError> {
    let (mut random, mut view) = (fastrand::Rng::with_seed(seed), tensor.clone());
    for (dim, &len) in tensor.shape().iter().enumerate() {
        if random.bool() {
            let start = random.usize(..len.div_ceil(3));
            view = view.slice(dim, start..random.usize(start + (len - start) / 2..=len))?;
        }
    }
    let mut order = Vec::from_iter(0..view.shape().len());
    if random.u8(..3) > 0 {
        random.shuffle(&mut order);
    }
    let view = view.permute(&order)?;
    if random.u8(..5) > 0 { Ok(view) } else { view.broadcast_to(&[&[2], view.shape()].concat()) }
}

/// Every 16-bit pattern. For a wider type, each is its top bits, and under them are the patterns
/// that decide a rounding.
fn every_kind_of(dtype: DType) -> Tensor {
    let ties = [0, 1, 0x0fff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xf000];
    let tops = || 0..=u64::from(u16::MAX);
    let bytes: Vec<u8> = match dtype.bits() {
        16 => tops().flat_map(|top| (top as u16).to_ne_bytes()).collect(),
        32 => tops()
            .flat_map(|top| ties.map(|low| (top << 16) as u32 | low))
            .flat_map(u32::to_ne_bytes)
            .collect(),
        _ => tops()
            .flat_map(|top| [0, 1, 1 << 28, 3 << 28].map(|low| top << 48 | low))
            .flat_map(u64::to_ne_bytes)
            .collect(),
    };
    Tensor::from_bytes(dtype, &[bytes.len() * 8 / dtype.bits()], &bytes).unwrap()
}

#[derive(Default)]
struct Worker;

#[stayput::actor]
impl Worker {
    fn pack_and_unpack(&self, seed: u64) -> Result<()> {
        let random = &mut fastrand::Rng::with_seed(seed);
        let dtype = random.choice([DType::U8, DType::BF16, DType::F32, DType::C64]).unwrap();
        let dims = random.usize(1..=4);
        let lens: &[usize] =
            [&[70, 1000][..], &[2, 16, 64, 67, 130], &[1, 3, 20, 32], &[1, 2, 5, 8]][dims - 1];
        let shape = Vec::from_iter((0..dims).map(|_| *random.choice(lens).unwrap()));
        let whole = noise(random, dtype, &shape);
        let (expected, on_gpu) = (view(&whole, seed)?, view(&here(&whole), seed)?);
        assert!(on_gpu.copy()? == expected, "seed {seed}: packing {expected:?}");

        let offsets = Vec::from_iter(expected.shape().iter().map(|_| random.usize(..3)));
        let room = |(len, offset): (&usize, &usize)| len + offset + random.usize(..2);
        let shape = Vec::from_iter(expected.shape().iter().zip(&offsets).map(room));
        let mut target = noise(random, dtype, &shape);
        let mut targets = [here(&target), here(&target)];
        target.write_block(&offsets, &expected)?;
        for (written, source) in targets.iter_mut().zip([&on_gpu, &expected]) {
            written.write_block(&offsets, source)?;
            assert!(*written == target, "seed {seed}: unpacking {source:?} at {offsets:?}");
        }
        Ok(())
    }

    /// More dimensions than merge, and more units than a grid has threads.
    fn pack_the_extremes(&self) -> Result<()> {
        let random = &mut fastrand::Rng::with_seed(1);
        let deep = noise(random, DType::U16, &[2; 16]);
        let backwards = Vec::from_iter((0..16).rev());
        assert!(here(&deep).permute(&backwards)?.copy()? == deep.permute(&backwards)?);

        let (row, rows) = (noise(random, DType::U8, &[4099]), 4100);
        let long = here(&row).broadcast_to(&[rows, 4099])?.copy()?;
        assert!(long == row.broadcast_to(&[rows, 4099])?);
        Ok(())
    }

    fn cast(&self, from: DType) -> Result<()> {
        let all = every_kind_of(from);
        let on_gpu = here(&all);
        for to in FLOATS {
            assert!(on_gpu.to_dtype(to)? == all.to_dtype(to)?, "{from} to {to}");
            // Not aligned, with a tail, shorter than a group, empty, and strided.
            for range in [1..1000, 8..1003, 16..21, 5..5] {
                let cast = |tensor: &Tensor| tensor.slice(0, range.clone())?.to_dtype(to);
                assert!(cast(&on_gpu)? == cast(&all)?, "{from} to {to}, {range:?}");
            }
            let turned = |tensor: &Tensor| {
                tensor.slice(0, 15_000..15_600)?.reshape(&[20, 30])?.transpose(0, 1)?.to_dtype(to)
            };
            assert!(turned(&on_gpu)? == turned(&all)?, "{from} to {to}, transposed");
        }
        Ok(())
    }

    /// The [`COUNTED`] calls of a transposition, of packing and unpacking 70,000 runs, of a cast,
    /// and of unpacking from the host.
    fn count(&self) -> Result<Vec<[u64; 4]>> {
        let (mut tall, column) =
            (here(&Tensor::full(&[70_000, 3], 1f32)?), Tensor::full(&[70_000, 1], 2f32)?);
        let (source, block) = (tall.copy()?, here(&column));
        let mut counts = Vec::new();
        let mut count = |work: &mut dyn FnMut() -> Result<(), TensorError>| {
            let before = COUNTED.map(calls);
            work().map(|()| counts.push(std::array::from_fn(|i| calls(COUNTED[i]) - before[i])))
        };
        count(&mut || source.reshape(&[300, 700])?.transpose(0, 1)?.copy().map(drop))?;
        count(&mut || source.slice(1, 1..)?.copy().map(drop))?;
        count(&mut || tall.write_block(&[0, 1], &block))?;
        count(&mut || source.to_dtype(DType::BF16).map(drop))?;
        count(&mut || tall.write_block(&[0, 2], &column))?;
        Ok(counts)
    }

    fn many(&self, seed: u64) -> Result<Vec<Tensor>> {
        let random = &mut fastrand::Rng::with_seed(seed);
        let lens = [0, 1, 15, 16, 17, 4000, 16_384, 16_385, 50_000];
        let one = |i: usize| here(&noise(random, DType::U8, &[lens[i % 9] + 3]));
        // Six start at an odd address, and five of those have bytes.
        let cut = |(i, whole): (usize, Tensor)| match i % 50 {
            7 => whole.slice(0, 3..),
            _ => whole.slice(0, ..whole.numel() - 3),
        };
        Ok((0..300).map(one).enumerate().map(cut).collect::<Result<_, _>>()?)
    }

    /// Fetches [`many`](Self::many) into buffers, and gives the launches and the copies that it took.
    async fn load(&self, source: ObjectRef<Vec<Tensor>>, is_counted: bool) -> Result<[u64; 2]> {
        let count =
            || [COUNTED[0], COUNTED[1]].map(|name| if is_counted { calls(name) } else { 0 });
        let (buffers, before) = (self.many(2)?, count());
        let (filled, after) = (source.fetch().into_buffers(buffers).await?, count());
        assert!(filled == self.many(1)?);
        Ok([0, 1].map(|i| after[i] - before[i]))
    }

    /// Whether its kernel is still running when the packs and the cast have been queued.
    fn queues_behind_a_kernel(&self) -> Result<bool> {
        let tall = here(&Tensor::full(&[70_000, 3], 1f32)?);
        let work = || tall.slice(1, 1..)?.to_dtype(DType::F16)?.transpose(0, 1)?.copy();
        // Loading a kernel may wait.
        work()?;
        kernels::spin(ENDLESS);
        work()?;
        Ok(is_busy())
    }
}

async fn worker() -> WorkerHandle {
    Worker::spawn().gpus(0.1).await.unwrap()
}

#[stayput::test]
async fn any_view_is_packed_and_unpacked_as_on_the_host() {
    if has_gpus(1) {
        let worker = worker().await;
        for seed in 0..300u64 {
            worker.pack_and_unpack(seed).await.unwrap();
        }
        worker.pack_the_extremes().await.unwrap();
    }
}

#[stayput::test]
async fn every_cast_gives_the_hosts_bits() {
    if has_gpus(1) {
        let worker = worker().await;
        for dtype in FLOATS {
            worker.cast(dtype).await.unwrap();
        }
    }
}

#[stayput::test]
async fn a_pack_or_a_cast_is_one_launch_and_waits_for_nothing() {
    if has_double() {
        let worker = worker().await;
        let launch = [1, 0, 0, 0];
        assert_eq!(worker.count().await.unwrap(), [launch, launch, launch, launch, [1, 0, 1, 0]]);
        assert!(crate::support::promptly(worker.queues_behind_a_kernel()).await.unwrap());
        stayput::kill(&worker).await;
    }
}

#[stayput::test]
async fn hundreds_of_tensors_reach_their_buffers_in_a_few_launches() {
    if has_gpus(1) {
        let (producer, consumer, is_counted) = (worker().await, worker().await, has_double());
        let counts = consumer.load(producer.many(1u64), is_counted).await.unwrap();
        assert!(!is_counted || counts == [2, 5], "{counts:?}");
    }
}

#[stayput::test]
async fn the_kernels_load_on_a_v100_with_the_oldest_driver() {
    if has_double() {
        let old = [("COMPUTE_CAPABILITY", "70"), ("DRIVER_VERSION", "12000")];
        let set = |spawn: stayput::Spawn<_>, (name, value)| {
            spawn.env(format!("STAYPUT_DOUBLE_{name}"), value)
        };
        let worker = old.into_iter().fold(Worker::spawn().gpus(0.1), set).await.unwrap();
        assert_eq!(worker.count().await.unwrap().len(), 5);
        let holder = crate::unified::Holder::spawn().beside(&worker).await.unwrap();
        holder.check(&holder.build(&[(9, "cuda")], 4).await).await;
    }
}

/// Equal, except that any NaN is as good as another.
fn are_alike(a: &Tensor, b: &Tensor) -> bool {
    let wide = |tensor: &Tensor| Some(tensor.to_dtype(DType::F64).ok()?.to_vec::<f64>().unwrap());
    let is_same = |(a, b): (&f64, f64)| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
    a == b
        || wide(a)
            .zip(wide(b))
            .is_some_and(|(a, b)| a.len() == b.len() && a.iter().zip(b).all(is_same))
}

#[stayput::test]
async fn ranks_that_share_a_gpu_reduce_as_ranks_on_the_host_do() {
    let Some(rig) = sharing_a_gpu() else { return };
    let integers = [DType::U8, DType::I8, DType::U32, DType::I32, DType::U64, DType::I64];
    let steps = |rank: usize| {
        let (random, mut steps) = (&mut fastrand::Rng::with_seed(rank as u64), Vec::new());
        for dtype in integers.into_iter().chain(FLOATS) {
            let mean = FLOATS.contains(&dtype).then_some(ReduceOp::Mean);
            let ops = [ReduceOp::Sum, ReduceOp::Product, ReduceOp::Min, ReduceOp::Max];
            let step = |op| Step::AllReduce(noise(random, dtype, &[1001]), op);
            steps.extend(ops.into_iter().chain(mean).map(step));
        }
        // Large enough to go in shares.
        steps.push(Step::AllReduce(noise(random, DType::I32, &[200, 101]), ReduceOp::Sum));
        steps
    };
    let mut results = Vec::new();
    for rig in
        [rig, crate::collectives::rank::Rig { kind: "cpu", amount: 0.0, transport: "shm", ..rig }]
    {
        let (ranks, group) = rig.group(3).await;
        results.push(all_ok(&ranks, &group, steps).await.concat());
    }
    assert_eq!(results[0].len(), 3 * 45);
    for (step, (on_gpu, on_host)) in results[0].iter().zip(&results[1]).enumerate() {
        assert!(are_alike(on_gpu, on_host), "step {}: {on_host:?}", step % 45);
    }
}

#[derive(Default)]
struct Adder;

#[stayput::actor]
impl Adder {
    /// The sum, and how many copies to the host it took.
    async fn sum(
        &self,
        group: stayput::collective::Group,
        len: usize,
    ) -> anyhow::Result<(Tensor, u64)> {
        let (ones, before) = (kernels::filled(len, 1.0)?, calls("cuMemcpyDtoHAsync"));
        let sum = group.all_reduce(&ones, ReduceOp::Sum);
        // The last rank's share is then late, and its readers must wait for it.
        if group.rank()? == 2 {
            kernels::spin(crate::actor::SLOW);
        }
        let sum = sum.await?;
        group.barrier().await?;
        Ok((sum, calls("cuMemcpyDtoHAsync") - before))
    }
}

#[stayput::test]
async fn a_reduction_on_one_gpu_copies_nothing_to_the_host() {
    if has_double() {
        let adder = || Adder::spawn().gpus(0.1).into_future();
        let adders = futures::future::try_join_all([adder(), adder(), adder()]).await.unwrap();
        let group = stayput::collective::Group::of(&adders).await.unwrap();
        for len in [100usize, 100_000] {
            let sums = Vec::from_iter(adders.iter().map(|adder| adder.sum(&group, len)));
            stayput::wait(sums.clone(), 3, None).await;
            for sum in sums {
                assert_eq!(sum.await.unwrap(), (Tensor::full(&[len], 3f32).unwrap(), 0));
            }
        }
    }
}
