//! Building a table, and gathering from it in one process.

use stayput::UnifiedTensor;
use stayput::prelude::*;
use stayput::unified::TableError;

use super::table::{Holder, rows_of};

const CPU: Device = Device::CPU;

fn floats(shape: &[usize], first: usize) -> Tensor {
    Tensor::from_fn(shape, |i| (first + i) as f32).unwrap()
}

#[stayput::test]
async fn a_table_describes_itself_as_one_tensor_would() {
    let mut table = UnifiedTensor::default();
    assert_eq!((table.dtype(), table.shape(), table.numel()), (DType::F32, &[0][..], 0));
    assert!(matches!(table.gather(&[0]).await, Err(TableError::Id { id: 0, rows: 0, .. })));
    table.append(&floats(&[2, 3, 4], 0), CPU).unwrap();
    let before = table.clone();
    table.append(&floats(&[3, 3, 4], 24), CPU).unwrap();

    assert_eq!((table.shape(), table.numel(), table.device()), (&[5, 3, 4][..], 60, CPU));
    assert_eq!([0, 2, 3].map(|dim| table.size(dim)), [Some(5), Some(4), None]);
    assert_eq!([0, 1, 2, 3].map(|dim| table.stride(dim)), [Some(12), Some(4), Some(1), None]);
    assert_eq!(table.gather(&[0, 1, 2, 3, 4]).await, Ok(floats(&[5, 3, 4], 0)));
    assert_eq!(before.shape(), [2, 3, 4]);
}

#[stayput::test]
async fn any_ids_give_their_rows_in_order_and_a_bad_one_is_named_even_with_empty_shards() {
    let holder = Holder::spawn().await.unwrap();
    let shards = [0, 300, 1, 0, 0, 77, 0].map(|rows| (rows, "cpu"));
    for row_bytes in [1, 3, 400, 5000] {
        holder.check(&holder.build(&shards, row_bytes).await).await;
    }
}

#[stayput::test]
async fn a_gather_that_is_shared_among_threads_keeps_the_order() {
    let whole = rows_of(0..100, 1000);
    let table = UnifiedTensor::split(&whole, &[(CPU, 30_000)]).unwrap();
    let ids = Vec::from_iter((0..9001).map(|i| i * i % 100));
    let row = |&id: &i64| &whole.as_bytes().unwrap()[id as usize * 1000..][..1000];
    let rows = table.gather(&ids).await.unwrap();
    assert!(rows.as_bytes().unwrap().chunks(1000).eq(ids.iter().map(row)));
}

#[stayput::test]
async fn ids_may_be_a_tensor_of_any_shape_layout_and_wide_integer_type() {
    let table =
        UnifiedTensor::from_tensors(&[floats(&[4], 0), floats(&[6], 4)], &[CPU; 2]).unwrap();
    let ids = Tensor::from_slice(&[2, 2], &[9u32, 0, 4, 3]).unwrap().transpose(0, 1).unwrap();
    let expected = Tensor::from_slice(&[2, 2], &[9f32, 4.0, 0.0, 3.0]);
    assert_eq!(table.gather(&ids).await, Ok(expected.unwrap()));
    assert_eq!(table.gather(&Tensor::full(&[], 7i32).unwrap()).await, Ok(floats(&[], 7)));

    let error = table.gather(&Tensor::full(&[1], u64::MAX).unwrap()).await.unwrap_err();
    assert!(matches!(error, TableError::Id { id, .. } if id == u64::MAX.into()), "{error}");
    let error = table.gather(&floats(&[1], 0)).await.unwrap_err();
    assert!(error.to_string().starts_with("ids are i64, i32, u64 or u32"), "{error}");
}

#[stayput::test]
async fn parts_that_do_not_agree_are_an_error() {
    let (rows, bytes) = (floats(&[2, 3], 0), rows_of(0..2, 3));
    for (tensors, devices, text) in [
        (vec![rows.clone(), bytes.clone()], 2, "shard 1 has rows of u8 [3]"),
        (vec![rows.clone(), floats(&[2, 4], 0)], 2, "the table's are f32 [3]"),
        (vec![rows.clone(), rows.clone()], 1, "2 tensors and 1 devices"),
        (vec![floats(&[], 0)], 1, "has no rows"),
    ] {
        let error = UnifiedTensor::from_tensors(&tensors, &vec![CPU; devices]).unwrap_err();
        assert!(matches!(error, TableError::Mismatch { .. }), "{error}");
        assert!(error.to_string().contains(text), "{error}");
    }
    let mut table = UnifiedTensor::default();
    assert!(matches!(table.append(&bytes, CPU), Err(TableError::Mismatch { .. })));
    assert!(table.shards().is_empty());
    for (heat, text) in [(&[1.0][..], "2 rows and 1 heats"), (&[1.0, f32::NAN], "row 1 is not")] {
        let error = UnifiedTensor::split_by_heat(&rows, &[], heat).unwrap_err();
        assert!(error.to_string().contains(text), "{error}");
    }
}

#[stayput::test]
async fn a_split_keeps_to_its_budget_and_every_row_keeps_its_id() {
    let holder = Holder::spawn().await.unwrap();
    let heat = Vec::from_iter((0..100).map(|row| (row * 37 % 100) as f32));
    for (budget_bytes, expected) in [(0, [0, 100]), (109, [10, 90]), (u64::MAX, [100, 0])] {
        for heat in [None, Some(heat.clone())] {
            let table = holder.split(rows_of(0..100, 10), budget_bytes, heat).await.unwrap();
            assert!(table.shards().iter().map(|shard| shard.rows()).eq(expected));
            holder.check(&table).await;
        }
    }
}
