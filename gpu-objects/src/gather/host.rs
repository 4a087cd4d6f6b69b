//! The gather on the host.
//!
//! Random rows miss every cache, so its speed is how many misses are in flight. Each thread first
//! finds a block's rows, then copies them while it prefetches those further on.

use stayput_cpu_kernels::{in_parallel, prefetch};

use super::{GatherError, Table};
use crate::Tensor;

/// How much a thread takes at a time.
const BLOCK_BYTES: usize = 256 << 10;
const BLOCK_ROWS_LIMIT: usize = 4096;
/// How many rows lie between the one being copied and the one being prefetched.
const AHEAD_ROWS: usize = 8;
/// Within a longer row, the processor's own prefetcher takes over.
const AHEAD_ROW_BYTES: usize = 512;

struct Rows<'a> {
    /// The number after each shard's last row.
    ends: Vec<u64>,
    /// Each shard's first row, and its bytes.
    shards: Vec<(u64, &'a [u8])>,
    places: Option<&'a [i64]>,
    row_bytes: usize,
}

pub(super) fn gather(table: &Table<'_>, ids: &[i64], out: &mut Tensor) -> Result<(), GatherError> {
    let count = table.rows();
    if let Some(&id) = ids.iter().find(|&&id| id as u64 >= count) {
        return Err(GatherError::Id(id));
    }
    let (out, row_bytes) = (out.make_mut_bytes()?, table.row_bytes());
    if row_bytes == 0 {
        return Ok(());
    }
    let places = table.places.map(Tensor::as_slice).transpose()?;
    let mut rows = Rows { ends: Vec::new(), shards: Vec::new(), places, row_bytes };
    for shard in table.shards {
        let first = rows.ends.last().copied().unwrap_or(0);
        rows.shards.push((first, shard.tensor().as_bytes()?));
        rows.ends.push(first + shard.rows());
    }

    let (block_rows, len_bytes) = ((BLOCK_BYTES / row_bytes).clamp(1, BLOCK_ROWS_LIMIT), out.len());
    let blocks = ids.chunks(block_rows).zip(out.chunks_mut(block_rows * row_bytes));
    in_parallel(blocks, len_bytes, |(ids, out)| {
        copy(&Vec::from_iter(ids.iter().map(|&id| rows.find(id))), out, row_bytes);
    });
    Ok(())
}

impl<'a> Rows<'a> {
    fn find(&self, id: i64) -> &'a [u8] {
        let row = self.places.map_or(id, |places| places[id as usize]) as u64;
        let (first, bytes) = self.shards[self.ends.partition_point(|&end| end <= row)];
        &bytes[(row - first) as usize * self.row_bytes..][..self.row_bytes]
    }
}

fn copy(sources: &[&[u8]], out: &mut [u8], row_bytes: usize) {
    let start = |row: &&[u8]| prefetch(&row[..row_bytes.min(AHEAD_ROW_BYTES)]);
    sources.iter().take(AHEAD_ROWS).for_each(start);
    for (i, (source, target)) in sources.iter().zip(out.chunks_exact_mut(row_bytes)).enumerate() {
        sources.get(i + AHEAD_ROWS).inspect(|row| start(row));
        target.copy_from_slice(source);
    }
}
