//! Tables between actors and between nodes.

use stayput::cluster::{LocalNode, this_node};
use stayput::unified::TableError;
use stayput::{Error, UnifiedTensor};

use super::table::{Holder, HolderHandle, awkward_ids, rows_of};
use crate::support::{is_running, stats, until_empty, until_gone};

const SHARDS: [(usize, &str); 2] = [(1000, "cpu"), (500, "cpu")];

async fn holder() -> HolderHandle {
    Holder::spawn().on_node(this_node().unwrap()).await.unwrap()
}

async fn on_another_node() -> HolderHandle {
    Holder::spawn().on_node(LocalNode::new("far").start().unwrap()).await.unwrap()
}

#[stayput::test]
async fn a_table_is_shared_with_no_copy_and_outlives_its_builder_until_the_last_holder_goes() {
    let (builder, reader) = (holder().await, holder().await);
    let (table, pid) = (builder.build(&SHARDS, 100).await, stats(&builder).await.pid);
    builder.keep(&table).await.unwrap();
    reader.keep(&table).await.unwrap();
    let ids = awkward_ids(&table);
    let gathers: Vec<_> = (0..50).map(|_| reader.gather(&ids)).collect();
    builder.keep(UnifiedTensor::default()).await.unwrap();
    // This would overwrite the shards if they had been freed.
    drop((table, builder.build(&[(1, "cpu"), (1500, "cpu")], 99).await, builder));
    for rows in gathers {
        assert_eq!(rows.await.unwrap().0, Ok(rows_of(ids.clone(), 100)));
    }
    assert_eq!(reader.rows(&ids).await, Ok(rows_of(ids.clone(), 100)));
    until_empty(&reader).await;
    assert!(stats(&reader).await.host_used_bytes < 500 * 100);

    assert!(is_running(pid));
    reader.keep(UnifiedTensor::default()).await.unwrap();
    until_gone(pid).await;
}

#[stayput::test]
async fn a_handle_opens_while_anyone_holds_the_table_and_is_an_error_afterwards() {
    let (builder, first, second) = (holder().await, holder().await, on_another_node().await);
    let table = builder.build(&SHARDS, 3).await;
    let handle = table.export().unwrap();
    assert_eq!(first.open(&handle).await.unwrap().0, Ok(()));
    drop(table);
    assert_eq!(second.open(&handle).await.unwrap().0, Ok(()));
    for reader in [first, second] {
        assert_eq!(reader.rows(&[1499, 0]).await, Ok(rows_of([1499, 0], 3)));
        reader.keep(UnifiedTensor::default()).await.unwrap();
    }
    until_empty(&builder).await;
    assert!(matches!(UnifiedTensor::open(&handle).await, Err(TableError::Gone { .. })));
    stayput::kill(&builder).await;
    assert!(matches!(UnifiedTensor::open(&handle).await, Err(TableError::Gone { .. })));

    for text in ["", &handle[..handle.len() - 2], &handle.replace("-1:", "-2:")] {
        assert!(matches!(UnifiedTensor::open(text).await, Err(TableError::Usage { .. })));
    }
    assert!(matches!(UnifiedTensor::default().export(), Err(TableError::Usage { .. })));
}

#[stayput::test]
async fn of_shards_on_another_node_only_the_rows_asked_for_move() {
    let (near, far) = (holder().await, on_another_node().await);
    let table = far.append(near.build(&SHARDS, 100).await, &SHARDS, 100).await;
    let table = near.append(table, &[(0, "cpu"), (10, "cpu")], 100).await;
    let reader = holder().await;
    reader.keep(&table).await.unwrap();

    let ids = [2999, 7, 1500, 3005, 2999, 2500, 1499, 1501];
    assert_eq!(reader.rows(&ids).await, Ok(rows_of(ids, 100)));
    // Four distinct rows, in each of the holder's two gathers.
    let sent_bytes: u64 = stats(&far).await.moved.values().map(|moved| moved.sent_bytes).sum();
    assert_eq!(sent_bytes, 2 * 4 * 100);

    for reader in [&reader, &near, &far] {
        reader.check(&table).await;
    }
    let heat = Vec::from_iter((0..100).map(|row| (row % 7) as f32));
    reader.check(&far.split(rows_of(0..100, 10), 300, Some(heat)).await.unwrap()).await;
}

#[stayput::test]
async fn when_a_keeper_dies_mapped_shards_stay_readable_and_far_ones_are_an_error() {
    let (near, far, reader) = (holder().await, on_another_node().await, holder().await);
    let table = far.append(near.build(&SHARDS, 8).await, &SHARDS, 8).await;
    reader.check(&table).await;
    stayput::kill(&near).await;
    stayput::kill(&far).await;
    assert_eq!(reader.rows(&[3, 1499]).await, Ok(rows_of([3, 1499], 8)));
    let error = reader.rows(&[3, 1500]).await.unwrap_err();
    assert!(matches!(error, TableError::Runtime(Error::Died { .. })), "{error}");
}
