//! Device memory under a limit, taking turns on one GPU, and parts of device tensors.

use stayput::cluster::LocalNode;
use stayput::prelude::*;
use stayput::reshard::{Move, Piece, Pieces, Plan, ReshardError, Sharded};
use stayput::{Offloadable, Result};

use crate::actor::{Gpu, sharing, uniform};
use crate::driver::{has_double, has_gpus};
use crate::kernels;
use crate::support::{promptly, stats};

const MIB: usize = 1 << 20;

#[stayput::test]
async fn cold_objects_go_from_the_device_to_the_host_to_disk_and_come_back() {
    if has_gpus(1) {
        let folder = tempfile::tempdir().unwrap();
        let producer = Gpu::spawn().gpus(0.1).device_memory_limit_bytes(4 * MIB as u64);
        let producer = producer.memory_limit_bytes(6 * MIB as u64).spill_to(&folder).await.unwrap();
        let mut objects = Vec::new();
        for value in 0..20u8 {
            objects.push(producer.filled(MIB / 4, f32::from(value)));
            stayput::wait(objects.clone(), objects.len(), None).await;
        }
        let held = stats(&producer).await;
        assert!(
            held.devices[0].used_bytes <= 4 * MIB as u64 && held.spilled_bytes >= 16 * MIB as u64
        );
        assert!((1..=6 * MIB as u64).contains(&held.host_used_bytes));
        let consumer = sharing().await;
        for (value, object) in (0..20u8).zip(&objects) {
            let found = promptly(consumer.inspect(object)).await.unwrap();
            assert_eq!(found, ("cuda:0".to_owned(), Some(f32::from(value))));
        }
    }
}

#[stayput::test]
async fn with_spilling_off_the_error_names_the_devices_limit() {
    if has_gpus(1) {
        let actor = Gpu::spawn().gpus(0.1).device_memory_limit_bytes(MIB as u64).await.unwrap();
        actor.keep_filled(MIB / 4, 1.0).await.unwrap();
        let error = actor.try_allocate(1usize).await.unwrap().unwrap().to_string();
        assert!(error.contains("raise device_memory_limit_bytes"), "{error}");
    }
}

struct Tenant(Offloadable<Vec<Tensor>>);

fn grid() -> Tensor {
    Tensor::from_fn(&[30, 20], |i| i as f32).unwrap()
}

#[stayput::actor]
impl Tenant {
    fn new() -> Result<Self> {
        Ok(Self(Offloadable::new(vec![kernels::filled(MIB, 3.0)?])))
    }

    fn publish(&self) -> Result<Tensor> {
        kernels::filled(MIB, 5.0)
    }

    fn leave(&mut self) -> Result<bool> {
        self.0.offload()?;
        Ok(self.0.get().is_err())
    }

    fn come_back(&mut self) -> Result<(bool, Option<f32>)> {
        let tensor = &self.0.restore()?[0];
        Ok((tensor.device() == Device::current(), uniform(tensor)?))
    }

    fn rows(&self, rank: usize) -> Result<Pieces, ReshardError> {
        let whole = grid().to_device(Device::current())?;
        Ok([("w".into(), Piece::share_of(&whole, 0, rank, 2)?)].into())
    }

    async fn columns(&self, version: Sharded) -> Result<Tensor, ReshardError> {
        let mut plan = Plan::new(version.layout().await?);
        plan.add(Move::of("w").slice(1, 0..7).cast(DType::BF16))?;
        plan.add(Move::of("w").slice(1, 7..20).cast(DType::BF16).at(1, 7))?;
        let mut buffers = plan.buffers(Device::current())?;
        plan.run(&version, &mut buffers).await?;
        Ok(buffers["w"].clone())
    }
}

#[stayput::test]
async fn an_actor_gives_up_all_its_device_memory_and_takes_it_back() {
    if has_gpus(1) {
        let tenant = Tenant::spawn().gpus(0.1).await.unwrap();
        let object = tenant.publish();
        stayput::wait([object.clone()], 1, None).await;
        assert_eq!(promptly(tenant.leave()).await, Ok(true));
        let device = &stats(&tenant).await.devices[0];
        assert_eq!((device.used_bytes, device.reserved_bytes), (0, 0));
        assert_eq!(promptly(tenant.come_back()).await, Ok((true, Some(3.0))));
        assert_eq!(sharing().await.inspect(object).await, Ok(("cuda:0".to_owned(), Some(5.0))));
    }
}

#[stayput::test]
async fn device_tensors_are_resharded_into_device_buffers() {
    if has_gpus(1) {
        let (holder, consumer) =
            (Tenant::spawn().gpus(0.1).await.unwrap(), Tenant::spawn().gpus(0.1));
        let version = Sharded::from_iter([holder.rows(0usize), holder.rows(1usize)]);
        let columns = promptly(consumer.await.unwrap().columns(version)).await.unwrap();
        assert_eq!(columns, grid().to_dtype(DType::BF16).unwrap());
    }
}

#[stayput::test]
async fn a_large_device_tensor_is_relayed_from_node_to_node() {
    if has_double() {
        let producer = sharing().await;
        let object = producer.filled(5 * MIB, 2.0);
        let mut consumers = Vec::new();
        for name in ["a", "b", "c"] {
            let spawn = Gpu::spawn().gpus(0.1).on_node(LocalNode::new(name).start().unwrap());
            consumers.push(spawn.transport("stream").await.unwrap());
        }
        for found in consumers.iter().map(|it| it.inspect(&object)).collect::<Vec<_>>() {
            assert_eq!(promptly(found).await, Ok(("cuda:0".to_owned(), Some(2.0))));
        }
        let sent_bytes: u64 = stats(&producer).await.moved.values().map(|it| it.sent_bytes).sum();
        assert!(sent_bytes <= 2 * 20 * MIB as u64, "the producer sent {sent_bytes} bytes");
    }
}
