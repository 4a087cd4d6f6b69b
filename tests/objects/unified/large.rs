//! Tables of gigabytes.

use futures::future::try_join_all;
use stayput::UnifiedTensor;
use stayput::prelude::*;

use super::table::rows_of;
use crate::support::{skip_on_this_machine, stats, status_bytes};

const GIB: usize = 1 << 30;

fn has_memory(needed_bytes: usize) -> bool {
    let available_bytes = status_bytes("/proc/meminfo", "MemAvailable:");
    if available_bytes < needed_bytes as u64 {
        skip_on_this_machine(&format!(
            "it needs {needed_bytes} bytes, and {available_bytes} are free"
        ));
    }
    available_bytes >= needed_bytes as u64
}

#[stayput::test]
async fn a_table_over_4_gib_with_more_than_2_to_the_32_rows_gives_the_right_rows() {
    if !has_memory(6 * GIB) {
        return;
    }
    let len = 4 * GIB + 100;
    let mut large = Tensor::allocate(Device::CPU, DType::U8, &[len, 1]).unwrap();
    let marked = [len - 1, 3, 4 * GIB + 3, 2 * GIB + 3, 4 * GIB - 1];
    for (mark, id) in (10..).zip(marked) {
        large.write_bytes(id, &[mark]).unwrap();
    }
    let table = UnifiedTensor::from_tensors(&[large, rows_of(20..23, 1)], &[Device::CPU; 2]);
    let ids = Vec::from_iter(marked.into_iter().chain([len, len + 2]).map(|id| id as i64));
    let rows = table.unwrap().gather(&ids).await.unwrap();
    assert_eq!(rows.as_bytes().unwrap(), [10, 11, 12, 13, 14, 20, 22]);
}

#[derive(Default)]
struct Reader(UnifiedTensor);

#[stayput::actor]
impl Reader {
    fn build(&self) -> anyhow::Result<UnifiedTensor> {
        let mut rows = Tensor::allocate(Device::CPU, DType::U8, &[GIB / 16, 16])?;
        rows.make_mut_bytes()?.fill(7);
        Ok(UnifiedTensor::split(&rows, &[(Device::CPU, GIB as u64 / 4)])?)
    }

    /// Keeps the table, and reads a row in every page of it.
    async fn read(&mut self, table: UnifiedTensor) -> anyhow::Result<bool> {
        let ids = Vec::from_iter((0..table.shape()[0] as i64).step_by(4096 / 16));
        self.0 = table;
        Ok(self.0.gather(&ids).await?.as_bytes()? == vec![7; ids.len() * 16])
    }
}

#[stayput::test]
async fn eight_actors_that_share_a_table_of_1_gib_take_about_that_much_in_all() {
    if !has_memory(2 * GIB) {
        return;
    }
    let readers = try_join_all((0..8).map(|_| Reader::spawn().into_future())).await.unwrap();
    let table = readers[0].build();
    for read in Vec::from_iter(readers.iter().map(|reader| reader.read(&table))) {
        assert_eq!(read.await, Ok(true));
    }
    // A page that several processes map counts for a part in each.
    let (mut mapped_bytes, mut shares_bytes) = (0, 0);
    for reader in &readers {
        let file = format!("/proc/{}/smaps_rollup", stats(reader).await.pid);
        mapped_bytes += status_bytes(&file, "Rss:") as usize;
        shares_bytes += status_bytes(&file, "Pss:") as usize;
    }
    assert!(mapped_bytes > 8 * GIB, "{mapped_bytes}");
    assert!((GIB..GIB + GIB / 4).contains(&shares_bytes), "{shares_bytes}");
}
