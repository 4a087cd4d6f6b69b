use stayput::{Gang, Needs, Packing, PlacementGroup, Pool};

mod program {
    example!(1);
}

#[derive(Default)]
struct Cell;

#[stayput::actor]
impl Cell {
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
    example!(2);
    Ok(())
}

#[stayput::test]
async fn a_name_is_found() -> stayput::Result<()> {
    example!(3);
    assert!(store.is_some());
    Ok(())
}

/// It needs ten GPUs.
async fn pools_and_gangs(text: &str) -> stayput::Result<()> {
    example!(4);
    Ok(())
}

#[stayput::test]
async fn packed_actors_share_a_process() -> stayput::Result<()> {
    example!(5);
    assert_eq!(stayput::store_stats(&first).await?.pid, stayput::store_stats(&second).await?.pid);
    Ok(())
}
