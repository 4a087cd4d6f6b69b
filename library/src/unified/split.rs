//! Splitting one tensor over devices by their budgets.

use stayput_actor_core::put;
use stayput_gpu_objects::{Device, Tensor};

use super::error::Result;
use super::{ShardMap, TableError, UnifiedTensor, far, rows_of};

impl UnifiedTensor {
    /// Splits a tensor whose hottest rows come first. Each device in turn takes as many rows as
    /// fit its budget of bytes, and the rest are a host part, which is a view if they were there.
    pub fn split(rows: &Tensor, budgets_bytes: &[(Device, u64)]) -> Result<Self> {
        let mut plan = ShardMap::empty(rows.dtype());
        for (device, range) in shares(rows, budgets_bytes)? {
            plan.append(&rows.slice(0, range)?, device)?;
        }
        Self::publish(plan)
    }

    /// Like [`split`](Self::split), with a heat for each row, such as a node's degree. The hottest
    /// rows go to the first device. All are copied, and keep their ids.
    ///
    /// Each reader also gets an index of 8 bytes a row, which no budget counts.
    pub fn split_by_heat(
        rows: &Tensor,
        budgets_bytes: &[(Device, u64)],
        heat: &[f32],
    ) -> Result<Self> {
        let count = rows_of(rows)?.0;
        if heat.len() != count {
            let reason = format!("there are {count} rows and {} heats; give one each", heat.len());
            return Err(TableError::mismatch(reason));
        }
        if let Some(row) = heat.iter().position(|heat| heat.is_nan()) {
            return Err(TableError::usage(format!("the heat of row {row} is not a number")));
        }
        let mut ids: Vec<i64> = (0..count as i64).collect();
        ids.sort_by(|&a, &b| heat[b as usize].total_cmp(&heat[a as usize]));

        let (mut plan, rows) = (ShardMap::empty(rows.dtype()), rows.contiguous()?);
        for (device, range) in shares(&rows, budgets_bytes)? {
            let shard = far::select(&rows, &ids[range]).map_err(|error| plan.error(error))?;
            plan.append(&shard, device)?;
        }
        let mut places = Tensor::full(&[count], 0i64)?;
        let slots = places.make_mut()?;
        (0i64..).zip(ids).for_each(|(place, id)| slots[id as usize] = place);
        plan.places = Some(put(places)?);
        Self::publish(plan)
    }
}

/// Each device's rows, with the host's last.
fn shares(
    rows: &Tensor,
    budgets_bytes: &[(Device, u64)],
) -> Result<Vec<(Device, std::ops::Range<usize>)>> {
    let (count, mut start) = (rows_of(rows)?.0, 0);
    let row_bytes = (rows.len_bytes() / count.max(1)).max(1) as u64;
    let share = |&(device, budget_bytes): &(Device, u64)| {
        let end = start + (budget_bytes / row_bytes).min((count - start) as u64) as usize;
        (device, std::mem::replace(&mut start, end)..end)
    };
    Ok(budgets_bytes.iter().chain(&[(Device::CPU, u64::MAX)]).map(share).collect())
}
