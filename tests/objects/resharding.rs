//! Reading sharded tensors under another layout.

use std::collections::BTreeMap;
use std::fmt::Debug;

use fastrand::Rng;
use stayput::bf16;
use stayput::prelude::*;
use stayput::reshard::{Move, Piece, Pieces, Plan, ReshardError, Scales, Sharded};

use crate::support::{received_here, stats, until_empty};
use crate::weights::fp8::matrix;
use crate::weights::rig::{Grid, cell, cells};

over_each_transport! {
    random_shapes_and_layouts_arrive_exactly_and_only_the_overlaps_move,
}

fn whole(shape: &[usize], step: u32) -> Tensor {
    Tensor::from_fn(shape, |i| i as f32 * 1.001 + step as f32).unwrap()
}

#[derive(Default)]
struct Holder;

#[stayput::actor]
impl Holder {
    fn pieces(&self, shape: Vec<usize>, grid: Grid, step: u32) -> Result<Pieces, ReshardError> {
        let (part, offsets) = cell(&whole(&shape, step), &grid);
        Ok([("w".to_owned(), Piece::new(part, &shape, &offsets)?)].into())
    }
}

async fn random_shapes_and_layouts_arrive_exactly_and_only_the_overlaps_move(path: &str) {
    let holders = [Holder::spawn().await.unwrap(), Holder::spawn().await.unwrap()];
    let mut rng = Rng::with_seed(8);
    for _ in 0..60 {
        let shape: Vec<_> = (0..rng.usize(..4)).map(|_| rng.usize(..14)).collect();
        let mut sources = cells(&shape.iter().map(|_| rng.usize(1..3)).collect::<Vec<_>>());
        // Some parts are held twice, and one holder may have all.
        sources.extend(sources.clone().into_iter().filter(|_| rng.u8(..4) == 0));
        sources.extend((rng.u8(..8) == 0).then(|| vec![(0, 1); shape.len()]));
        rng.shuffle(&mut sources);
        let version = |step: u32| -> Sharded {
            let holders = holders.iter().cycle().map(|holder| stayput::via(holder, path));
            holders.zip(&sources).map(|(holder, grid)| holder.pieces(&shape, grid, step)).collect()
        };

        let ranks = shape.iter().map(|_| rng.usize(1..4)).collect::<Vec<_>>();
        let mine: Grid = ranks.into_iter().map(|ranks| (rng.usize(..ranks), ranks)).collect();
        let dtype = [DType::F32, DType::BF16, DType::F16][rng.usize(..3)];
        let narrow = |step: Move, (dim, &(rank, ranks))| step.share(dim, rank, ranks);
        let mut plan = Plan::with_scratch(version(0).layout().await.unwrap(), 4096 << rng.u8(..3));
        plan.add(mine.iter().enumerate().fold(Move::of("w").cast(dtype), narrow)).unwrap();

        let mut buffers = plan.buffers(Device::CPU).unwrap();
        for step in 1..3 {
            let before = received_here().await;
            plan.run(&version(step), &mut buffers).await.unwrap();
            let expected = cell(&whole(&shape, step), &mine).0.to_dtype(dtype).unwrap();
            assert_eq!(buffers["w"], expected, "{shape:?} from {sources:?} to {mine:?}");
            let needed_bytes = expected.len_bytes() as u64;
            assert_eq!(
                (received_here().await - before, plan.len_bytes()),
                (needed_bytes, needed_bytes)
            );
        }
    }
    for holder in &holders {
        until_empty(holder).await;
    }
}

fn by_rows(tensors: &[(&str, Tensor)], ranks: usize) -> Sharded {
    let piece = |rank, (name, tensor): &(&str, Tensor)| {
        (name.to_string(), Piece::share_of(tensor, 0, rank, ranks).unwrap())
    };
    let pieces = |rank| tensors.iter().map(|named| piece(rank, named)).collect::<Pieces>();
    (0..ranks).map(|rank| stayput::put(pieces(rank)).unwrap()).collect()
}

#[stayput::test]
async fn a_plan_fuses_projections_repeats_heads_casts_and_transforms() {
    let [q, k] = [0, 100].map(|step| whole(&[8, 5], step));
    let version = by_rows(&[("q", q.clone()), ("k", k.clone())], 3);
    let mut plan = Plan::new(version.layout().await.unwrap());
    plan.add(Move::of("q").share(0, 1, 2).to("fused")).unwrap();
    for offset in [4, 6] {
        plan.add(Move::of("k").slice(0, 2..4).to("fused").at(0, offset)).unwrap();
    }
    let transposed = Move::of("k").cast(DType::BF16).transform(&[5, 8], |it| it.transpose(0, 1));
    plan.add(transposed.to("turned").at(1, 1)).unwrap();

    let mut buffers = plan.buffers(Device::CPU).unwrap();
    let place = buffers["fused"].as_bytes().unwrap().as_ptr();
    plan.run(&version, &mut buffers).await.unwrap();
    let rows = |tensor: &Tensor, range| tensor.slice(0, range).unwrap().to_vec::<f32>().unwrap();
    assert_eq!(
        rows(&buffers["fused"], 0..8),
        [rows(&q, 4..8), rows(&k, 2..4), rows(&k, 2..4)].concat()
    );
    assert_eq!(buffers["fused"].as_bytes().unwrap().as_ptr(), place);
    let turned = buffers["turned"].slice(1, 1..).unwrap().transpose(0, 1).unwrap();
    let rounded: Vec<_> = rows(&k, 0..8).into_iter().map(bf16::from_f32).collect();
    assert_eq!(turned.to_vec::<bf16>().unwrap(), rounded);
}

#[stayput::test]
async fn a_run_that_fails_halfway_leaves_every_buffer_invalid_until_one_succeeds() {
    let version = async |step: u32| {
        let holder = Holder::spawn().await.unwrap();
        let theirs = holder.pieces(&[64, 32], vec![(0, 1); 2], step);
        let ours =
            Pieces::from([("v".into(), Piece::share_of(&whole(&[4], step), 0, 0, 1).unwrap())]);
        (Sharded::from_iter([stayput::put(ours).unwrap(), theirs]), holder)
    };
    let (first, _holder) = version(0).await;
    let (second, holder) = version(1).await;
    let mut plan = Plan::new(first.layout().await.unwrap());
    // The first hook kills the holder of what the second needs.
    let doomed = std::sync::Arc::new(std::sync::Mutex::new(None));
    let victim = doomed.clone();
    let kill = move |tensor| {
        victim.lock().unwrap().take().inspect(|it| futures::executor::block_on(stayput::kill(it)));
        Ok(tensor)
    };
    plan.add(Move::of("v").transform(&[4], kill).at(0, 1)).unwrap();
    plan.add(Move::of("w").transform(&[64, 32], Ok)).unwrap();
    let mut buffers = plan.buffers(Device::CPU).unwrap();
    plan.run(&first, &mut buffers).await.unwrap();
    let served = buffers["w"].clone();

    *doomed.lock().unwrap() = Some(holder);
    plan.run(&second, &mut buffers).await.unwrap_err();
    assert!(buffers.values().all(|it| !it.is_valid() && it.to_vec::<f32>().is_err()));
    assert_eq!(served, whole(&[64, 32], 0));

    let mut other = Plan::new(first.layout().await.unwrap());
    other.add(Move::of("v").slice(0, 0..1)).unwrap();
    assert_refused(other.run(&first, &mut buffers).await, "writes only a part of it");
    plan.run(&version(2).await.0, &mut buffers).await.unwrap();
    assert_eq!(buffers["w"], whole(&[64, 32], 2));
    assert_eq!(buffers["v"].slice(0, 1..).unwrap(), whole(&[4], 2));
}

struct Consumer(Plan, BTreeMap<String, Tensor>);

#[stayput::actor]
impl Consumer {
    async fn new(first: Sharded) -> Result<Self, ReshardError> {
        let mut plan = Plan::with_scratch(first.layout().await?, 1 << 20);
        plan.add(Move::of("w").share(1, 0, 2))?;
        let buffers = plan.buffers(Device::CPU)?;
        Ok(Self(plan, buffers))
    }

    async fn load(&mut self, version: Sharded) -> Result<(), ReshardError> {
        self.0.run(&version, &mut self.1).await
    }
}

#[stayput::test]
async fn a_run_stays_within_its_scratch_memory() {
    let holder = Holder::spawn().memory_limit_bytes(9 << 20).await.unwrap();
    let version = Sharded::from_iter([holder.pieces(&[2048, 1024], vec![(0, 1); 2], 0)]);
    let consumer = Consumer::spawn(&version).memory_limit_bytes(5 << 20).transport("stream");
    let consumer = consumer.await.unwrap();
    consumer.load(&version).await.unwrap();
    let stats = stats(&consumer).await;
    assert_eq!((stats.moved["stream"].received_bytes, stats.copies_on_write), (4 << 20, 0));
}

#[track_caller]
fn assert_refused<T: Debug>(result: Result<T, ReshardError>, text: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(text), "{error}");
}

#[stayput::test]
async fn what_does_not_fit_is_refused_with_the_reason() {
    let tensor = whole(&[64, 32], 0);
    let version = by_rows(&[("w", tensor.clone())], 2);
    let mut plan = Plan::with_scratch(version.layout().await.unwrap(), 0);
    assert_refused(plan.add(Move::of("v")), r#"no holder has a tensor "v""#);
    assert_refused(plan.add(Move::of("w").slice(1, 0..33)), "has no range 0..33");
    assert_refused(plan.add(Move::of("w").share(2, 0, 1)), "no dimension 2");
    assert_refused(plan.add(Move::of("w").share(0, 0, 0)), "no rank 0");
    assert_refused(plan.add(Move::of("w").cast(DType::I8)), "not i8");
    assert_refused(plan.add(Move::of("w").transform(&[1], Ok)), "use with_scratch()");
    plan.add(Move::of("w")).unwrap();
    assert_refused(plan.add(Move::of("w").slice(0, 0..1)), "the same part");

    assert_refused(plan.run(&version, &mut BTreeMap::new()).await, r#"buffer "w" must hold"#);
    let buffers = &mut plan.buffers(Device::CPU).unwrap();
    assert_refused(plan.run(&by_rows(&[("w", tensor.clone())], 3), buffers).await, "for 2 holders");
    let longer = by_rows(&[("w", whole(&[66, 32], 0))], 2);
    assert_refused(plan.run(&longer, buffers).await, "make a new one");

    let half = Pieces::from([("w".into(), Piece::share_of(&tensor, 0, 0, 2).unwrap())]);
    let half = Sharded::from_iter([stayput::put(half).unwrap()]);
    let mut plan = Plan::new(half.layout().await.unwrap());
    assert_refused(plan.add(Move::of("w")), "no holder has [32..64, 0..32]");
    assert_refused(Piece::new(tensor, &[64, 32], &[1, 0]), "lies outside");
}

#[stayput::test]
async fn fused_projections_get_their_scales_as_checkpoints_have_them() {
    let rng = &mut Rng::with_seed(7);
    let parts = [("q", matrix(rng, [256, 200])), ("k", matrix(rng, [100, 200]))];
    let experts = Tensor::from_fn(&[2, 130, 3], |at| at as f32).unwrap();
    let others = [
        ("experts", experts),
        ("bias", whole(&[4], 0)),
        ("ids", Tensor::full(&[4, 4], 1u8).unwrap()),
    ];
    let version = by_rows(&[&parts[..], &others].concat(), 3);
    let kinds = [
        (Scales::PerTensor, "_scale", &[2][..], &[1][..]),
        (Scales::PerChannel, "_scale", &[356, 1], &[2, 130, 1]),
        (Scales::PerBlock, "_scale_inv", &[3, 2], &[2, 2, 1]),
    ];
    for (scales, suffix, shape, of_experts) in kinds {
        let mut plan = Plan::with_scratch(version.layout().await.unwrap(), 1 << 16);
        let quantised = |name| Move::of(name).quantize(scales);
        for (name, row) in [("q", 0), ("k", 256)] {
            plan.add(quantised(name).to("fused").at(0, row)).unwrap();
            plan.add(quantised(name)).unwrap();
        }
        plan.add(quantised("experts")).unwrap();
        let mut buffers = plan.buffers(Device::CPU).unwrap();
        plan.run(&version, &mut buffers).await.unwrap();
        for suffix in ["", suffix] {
            let bytes = |name| buffers[&format!("{name}{suffix}")].as_bytes().unwrap();
            assert_eq!(bytes("fused"), [bytes("q"), bytes("k")].concat(), "{scales:?}");
        }
        assert_eq!(buffers[&format!("fused{suffix}")].shape(), shape);
        let of = &buffers[&format!("experts{suffix}")];
        assert_eq!((of.shape(), of.to_vec().unwrap().pop()), (of_experts, Some(779f32 / 448.0)));

        assert_refused(plan.add(quantised("ids")), "it holds u8");
        assert_refused(plan.add(quantised("q").transform(&[1], Ok)), "has a transform");
        if scales != Scales::PerTensor {
            assert_refused(plan.add(quantised("bias")), "use Scales::PerTensor");
            assert_refused(plan.add(quantised("q").to("x").at(1, 100)), "only one scale");
        }
    }
}

/// `STAYPUT_TEST_PYTHON` names a Python that has PyTorch.
#[stayput::test]
async fn quantised_and_cast_values_are_pytorchs() {
    let mut python = std::process::Command::new(
        std::env::var_os("STAYPUT_TEST_PYTHON").unwrap_or("python3".into()),
    );
    python
        .env_remove("PYTHONPATH")
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/weights/casts.py"));
    let rng = &mut Rng::with_seed(9);
    let floats =
        Tensor::from_fn(&[300, 270], |_| (rng.f32() - 0.5) * 10f32.powi(rng.i32(-6..2))).unwrap();
    let version = by_rows(&[("w", floats)], 7);
    let mut plan = Plan::new(version.layout().await.unwrap());
    plan.add(Move::of("w")).unwrap();
    plan.add(Move::of("w").cast(DType::BF16).to("bf16")).unwrap();
    plan.add(Move::of("w").cast(DType::F16).to("f16")).unwrap();
    for (scales, name) in
        [(Scales::PerTensor, "t"), (Scales::PerChannel, "c"), (Scales::PerBlock, "b")]
    {
        plan.add(Move::of("w").quantize(scales).to(name)).unwrap();
    }
    let (mut buffers, folder) = (plan.buffers(Device::CPU).unwrap(), tempfile::tempdir().unwrap());
    plan.run(&version, &mut buffers).await.unwrap();
    for (name, buffer) in &buffers {
        std::fs::write(folder.path().join(name), buffer.as_bytes().unwrap()).unwrap();
    }
    let output = python.arg(folder.path()).output();
    match output.iter().find(|it| !String::from_utf8_lossy(&it.stderr).contains("No module named"))
    {
        Some(output) => assert_eq!(output.stdout, b"PyTorch agrees\n", "{output:?}"),
        None => crate::support::skip("name a Python that has PyTorch in STAYPUT_TEST_PYTHON"),
    }
}
