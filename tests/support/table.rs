//! An actor that builds and reads unified tensors, on any device.

#![allow(dead_code, reason = "each test binary uses a part")]

use stayput::UnifiedTensor;
use stayput::prelude::*;
use stayput::unified::TableError;

/// Rows of bytes, each of which depends on its id.
pub fn rows_of(ids: impl IntoIterator<Item = i64>, row_bytes: usize) -> Tensor {
    let ids = Vec::from_iter(ids);
    let byte = |i: usize| {
        let (id, column) = (ids[i / row_bytes], i % row_bytes);
        id.to_le_bytes()[column % 3].wrapping_add(column as u8)
    };
    Tensor::from_fn(&[ids.len(), row_bytes], byte).unwrap()
}

/// Unsorted and repeated ids, among them those on each side of every shard's edge.
pub fn awkward_ids(table: &UnifiedTensor) -> Vec<i64> {
    let (rows, mut edge, mut ids) = (table.shape()[0] as i64, 0, vec![0, 0]);
    for shard in table.shards() {
        edge += shard.rows() as i64;
        ids.extend([edge, edge - 1, edge * 7 / 11].into_iter().filter(|id| (0..rows).contains(id)));
    }
    ids.extend(ids.clone().into_iter().rev());
    ids
}

#[derive(Default)]
pub struct Holder {
    table: UnifiedTensor,
}

#[stayput::actor]
impl Holder {
    /// Appends a shard for each number of rows, on the device with that name.
    pub fn extend(
        &self,
        mut table: UnifiedTensor,
        shards: Vec<(usize, String)>,
        row_bytes: usize,
    ) -> anyhow::Result<UnifiedTensor> {
        for (rows, device) in shards {
            let first = table.shape()[0] as i64;
            table.append(&rows_of(first..first + rows as i64, row_bytes), device.parse()?)?;
        }
        Ok(table)
    }

    /// Gives its device a budget, and the rows a heat if there is one.
    pub fn split(
        &self,
        rows: Tensor,
        budget_bytes: u64,
        heat: Option<Vec<f32>>,
    ) -> Result<UnifiedTensor, TableError> {
        let budgets = [(Device::current(), budget_bytes)];
        match heat {
            Some(heat) => UnifiedTensor::split_by_heat(&rows, &budgets, &heat),
            None => UnifiedTensor::split(&rows, &budgets),
        }
    }

    pub fn keep(&mut self, table: UnifiedTensor) {
        self.table = table;
    }

    pub async fn open(&mut self, handle: String) -> (Result<(), TableError>,) {
        (UnifiedTensor::open(&handle).await.map(|table| self.table = table),)
    }

    /// Gathers by a slice of ids, and by a tensor of them on its device, which must agree.
    pub async fn gather(&self, ids: Vec<i64>) -> (Result<Tensor, TableError>,) {
        let on_host = |rows: Tensor| {
            assert_eq!(rows.device(), Device::current());
            rows.to_device(Device::CPU).unwrap()
        };
        let here = Tensor::from_slice(&[ids.len()], &ids).unwrap().to_device(Device::current());
        let rows = self.table.gather(&ids).await.map(on_host);
        assert!(self.table.gather(&here.unwrap()).await.map(on_host) == rows);
        (rows,)
    }
}

impl HolderHandle {
    pub async fn build(&self, shards: &[(usize, &str)], row_bytes: usize) -> UnifiedTensor {
        self.append(UnifiedTensor::new(DType::U8), shards, row_bytes).await
    }

    pub async fn append(
        &self,
        table: UnifiedTensor,
        shards: &[(usize, &str)],
        row_bytes: usize,
    ) -> UnifiedTensor {
        let shards = Vec::from_iter(shards.iter().map(|&(rows, on)| (rows, on.to_owned())));
        self.extend(table, shards, row_bytes).await.unwrap()
    }

    pub async fn rows(&self, ids: &[i64]) -> Result<Tensor, TableError> {
        self.gather(ids.to_vec()).await.unwrap().0
    }

    /// Keeps a table of [`rows_of`], and checks what it gives for good ids and for bad ones.
    pub async fn check(&self, table: &UnifiedTensor) {
        self.keep(table).await.unwrap();
        let &[rows, row_bytes] = table.shape() else { panic!("{table:?}") };
        for bad in [-1, rows as i64, i64::MIN, i64::MAX] {
            let error = self.rows(&[0, bad, 1, -7]).await.unwrap_err();
            assert!(matches!(error, TableError::Id { id, .. } if id == bad.into()), "{error}");
            assert!(error.to_string().starts_with(&format!("id {bad} is out of range")));
        }
        for ids in [awkward_ids(table), Vec::new()] {
            assert_eq!(self.rows(&ids).await, Ok(rows_of(ids, row_bytes)));
        }
    }
}
