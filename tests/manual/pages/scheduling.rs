use stayput::prelude::*;
use stayput::{Gang, Needs, Packing, PlacementGroup, Pool};

#[derive(Default)]
struct Cell;

#[stayput::actor]
impl Cell {
    fn next(&self) -> stayput::Result<Tensor> {
        Ok(Tensor::full(&[2, 3], 1u8)?)
    }

    fn embed(&self, text: String) -> Vec<f32> {
        Vec::new()
    }
}

type Trainer = Cell;
type Embedder = Cell;
type Store = Cell;
type StoreHandle = CellHandle;

struct Shard;

#[stayput::actor]
impl Shard {
    fn new(rank: usize) -> Self {
        Self
    }

    fn step(&self) {}
}

/// It needs eight GPUs.
async fn placement_groups() -> stayput::Result<()> {
    example!(1);
    Ok(())
}

#[stayput::test]
async fn a_name_is_found() -> stayput::Result<()> {
    example!(2);
    assert!(store.is_some());
    Ok(())
}

example!(3);

#[stayput::test]
async fn a_task_takes_a_ref() -> stayput::Result<()> {
    let loader = Cell::spawn().await?;
    example!(4);
    assert_eq!((flipped.await?.shape(), back.await?.shape()), (&[3, 2][..], &[2, 3][..]));
    Ok(())
}

/// It needs ten GPUs.
async fn pools_and_gangs(text: &str) -> stayput::Result<()> {
    example!(5);
    Ok(())
}

#[stayput::test]
async fn packed_actors_share_a_process() -> stayput::Result<()> {
    example!(6);
    assert_eq!(stayput::store_stats(&first).await?.pid, stayput::store_stats(&second).await?.pid);
    Ok(())
}
