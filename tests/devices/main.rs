//! The device manager, with a backend from outside the runtime.

#[path = "../support/model.rs"]
mod model;
mod nnccl;
mod npu;

use std::collections::BTreeMap;

use model::Model;
use stayput::prelude::*;
use stayput::reshard::{Move, Plan, Scales};
use stayput::versions::{self, Publisher, Replica};
use stayput::{Error, Result, TensorError, safetensors};

#[derive(Default)]
struct Probe;

#[stayput::actor]
impl Probe {
    fn devices(&self) -> (String, Vec<String>) {
        let id = |device: &Device| device.info().unwrap().id().to_owned();
        (Device::current().to_string(), Device::assigned().iter().map(id).collect())
    }

    /// Takes two versions from itself, as they are and quantised, and saves the second.
    async fn sync(&self, path: std::path::PathBuf) -> anyhow::Result<()> {
        let version = |value: f32| Tensor::full(&[3, 200], value)?.to_device(Device::current());
        let mut publisher = Publisher::open("policy").await?;
        publisher.publish(&version(1.0)?).await?;
        let mut plan = Plan::new(versions::layout("policy").await?);
        plan.add(Move::of("").to("plain"))?;
        plan.add(Move::of("").to("fp8").quantize(Scales::PerTensor))?;
        let buffers = plan.buffers(Device::current())?;
        let replica = Replica::open("policy", plan, buffers).await?;
        replica.apply(replica.fetch().await?).await?;
        publisher.publish(&version(896.0)?).await?;
        replica.apply(replica.fetch().await?).await?;
        Ok(safetensors::save(path, &*replica.weights().await?)?)
    }

    /// The host tensor, and a copy on the device that is still to be made.
    fn both(&self, host: Tensor) -> Result<(Tensor, Tensor)> {
        let original = host.to_device(Device::current())?;
        let copy = original.copy()?;
        assert_eq!(Device::current().context::<npu::Stream>()?.queued(), 1);
        Ok((host, copy))
    }

    fn places(&self, pair: (Tensor, Tensor)) -> (String, String, bool) {
        (pair.0.device().to_string(), pair.1.device().to_string(), pair.0 == pair.1)
    }

    /// Fetches into two host buffers, and says why not, and whether they are untouched.
    async fn fetch_to_host(&self, pair: ObjectRef<(Tensor, Tensor)>) -> Result<(Error, bool)> {
        let zeros = || Tensor::zeros(DType::I64, &[3]);
        let failed = pair.fetch().into_buffers([zeros()?, zeros()?]).await.unwrap_err();
        Ok((failed.error().clone(), failed.into_buffers() == Some([zeros()?, zeros()?])))
    }
}

async fn on_npu(amount: f64) -> ProbeHandle {
    Probe::spawn().accelerator("npu", amount).await.unwrap()
}

fn sample() -> Tensor {
    Tensor::from_slice(&[3], &[1i64, 2, 3]).unwrap()
}

#[stayput::test]
async fn the_main_job_runs_on_another_crates_device() -> anyhow::Result<()> {
    let trainer = Model::spawn().accelerator("NPU", 1.0).await?;
    let generator = Model::spawn().accelerator("neuralunit", 1.0).await?;
    for step in 0..4usize {
        assert!(generator.load(trainer.weights(step), step).await?);
    }
    let stats = stayput::store_stats(&generator).await?;
    assert!(stats.devices[0].device == "npu:0" && stats.devices[0].used_bytes >= 9_880_000);
    assert_eq!(
        (stats.paths[0].device_kind.as_str(), stats.paths[0].transport.as_str()),
        ("npu", "stream")
    );
    Ok(())
}

#[stayput::test]
async fn a_replica_works_on_another_crates_device() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("saved");
    on_npu(1.0).await.sync(&path).await?;
    let expected = [
        ("fp8", Tensor::from_bytes(DType::F8E4M3, &[3, 200], &[0x7e; 600])?),
        ("fp8_scale", Tensor::full(&[1], 2f32)?),
        ("plain", Tensor::full(&[3, 200], 896f32)?),
    ];
    assert_eq!(
        safetensors::load(path)?,
        BTreeMap::from(expected.map(|(name, it)| (name.into(), it)))
    );
    Ok(())
}

#[stayput::test]
async fn an_actor_sees_the_devices_that_it_was_given() -> Result<()> {
    let (one, two, none) = (on_npu(0.5).await, on_npu(2.0).await, Probe::spawn().await?);
    assert_eq!(one.devices().await?, ("npu:0".into(), vec!["left".into()]));
    assert_eq!(two.devices().await?, ("npu:0".into(), vec!["middle".into(), "right".into()]));
    assert_eq!(none.devices().await?, ("cpu".into(), Vec::new()));
    Ok(())
}

#[stayput::test]
async fn host_and_device_tensors_in_one_value_arrive_on_the_matching_kind() -> Result<()> {
    let (producer, consumer, on_host) =
        (on_npu(1.0).await, on_npu(1.0).await, Probe::spawn().await?);
    let pair = producer.both(sample());
    assert_eq!(consumer.places(&pair).await?, ("cpu".into(), "npu:0".into(), true));
    assert_eq!(on_host.places(&pair).await?, ("cpu".into(), "cpu".into(), true));
    Ok(())
}

#[stayput::test]
async fn buffers_on_another_device_are_refused_before_any_is_written() -> Result<()> {
    let (producer, consumer) = (on_npu(1.0).await, on_npu(1.0).await);
    let (error, untouched) = consumer.fetch_to_host(producer.both(sample())).await?;
    let Error::Tensor(TensorError::Buffers { reason, .. }) = &error else { panic!("{error}") };
    assert!(
        untouched && reason.starts_with("buffer 1 is i64 [3] on cpu") && reason.contains("npu:0"),
        "{reason}"
    );
    Ok(())
}

#[stayput::test]
async fn a_bad_request_for_devices_says_what_is_wrong() {
    let cases = [
        (Probe::spawn().accelerator("npu", 1.0).gpus(1.0), "both cuda and npu"),
        (
            Probe::spawn().accelerator("npu", 4.0),
            r#"needs 4 npu, which the cluster cannot give: node "local" has 3 npu"#,
        ),
        (Probe::spawn().accelerator("hpu", 1.0), r#"register_device!("hpu""#),
        (Probe::spawn().gpus(1.5), "1.5 is no amount"),
        (Probe::spawn().gpus(-1.0), "-1 is no amount"),
        (Probe::spawn().gpus(f64::NAN), "NaN is no amount"),
    ];
    for (spawn, expected) in cases {
        let error = spawn.await.unwrap_err();
        assert!(
            matches!(&error, Error::Spawn { cause, .. } if cause.contains(expected)),
            "{error}"
        );
    }
}

#[test]
fn a_device_is_found_by_name_in_any_letter_case() {
    let name = |name: &str| {
        name.parse::<Device>().map(|device| device.to_string()).map_err(|e| e.to_string())
    };
    assert_eq!(name("CPU").unwrap(), "cpu");
    assert_eq!(name("Npu").unwrap(), "npu:0");
    assert_eq!(name("NEURALUNIT:2").unwrap(), "npu:2");
    assert!(name("npu:3").unwrap_err().contains("sees only 3"));
    assert!(name("npu:x").unwrap_err().contains("KIND:INDEX"));
    assert!(
        name("HPU").unwrap_err().contains("the known kinds are cpu, cuda (GPU), npu (NeuralUnit)")
    );
}
