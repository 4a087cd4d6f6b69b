//! One table whose rows are split over GPUs, host memory and other nodes.
//!
//! Each shard is an object, kept by the process that appended it. A table is refs to those, so
//! passing one on moves no row. A process maps the shards that it can at its first gather, and asks
//! the keepers of the others for just the rows that it wants.

mod error;
mod far;
mod gather;
mod handle;
mod ids;
mod split;

use std::fmt;
use std::sync::Arc;

use error::Result;
pub use error::TableError;
use gather::Opened;
pub use ids::RowIds;
use serde::{Deserialize, Serialize};
use stayput_actor_core::{ObjectRef, put};
use stayput_gpu_objects::{DType, Device, Tensor};
use tokio::sync::OnceCell;

const SHARDS_LIMIT: usize = 4096;

/// A read-only table of rows, in shards that each lie on a GPU or in host memory.
///
/// Pass it to other actors like any value. They share its shards, which live until the last holder
/// has gone, or else die with the actor that appended them. An actor that gathers often should keep
/// its table, since the first gather from each one that it is passed maps and pins the shards.
#[derive(Clone, Serialize, Deserialize)]
pub struct UnifiedTensor {
    plan: Arc<ShardMap>,
    /// The plan as an object that every holder holds, for a handle to name. None with no shards.
    #[serde(serialize_with = "stayput_gpu_objects::serialize_as_member")]
    root: Option<ObjectRef<Arc<ShardMap>>>,
    #[serde(skip)]
    opened: Arc<OnceCell<Opened>>,
}

#[derive(Clone, Serialize, Deserialize)]
struct ShardMap {
    dtype: DType,
    shape: Vec<usize>,
    shards: Vec<ShardInfo>,
    /// For each id, the number of its row, if the rows are not in the order of their ids.
    #[serde(serialize_with = "stayput_gpu_objects::serialize_as_member")]
    places: Option<ObjectRef<Tensor>>,
}

/// One shard of a [`UnifiedTensor`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShardInfo {
    rows: usize,
    device: String,
    #[serde(serialize_with = "stayput_gpu_objects::serialize_as_member")]
    tensor: ObjectRef<Tensor>,
}

impl ShardInfo {
    /// How many rows it has.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Its device's name in the process that appended it.
    pub fn device(&self) -> &str {
        &self.device
    }
}

/// An empty table of `f32`.
impl Default for UnifiedTensor {
    fn default() -> Self {
        Self::new(DType::F32)
    }
}

impl UnifiedTensor {
    /// An empty table. Its first shard gives its rows their shape.
    pub fn new(dtype: DType) -> Self {
        let plan = Arc::new(ShardMap::empty(dtype));
        Self { plan, root: None, opened: Arc::default() }
    }

    /// A table with a shard for each tensor, on the device in the same position.
    pub fn from_tensors(tensors: &[Tensor], devices: &[Device]) -> Result<Self> {
        if tensors.len() != devices.len() {
            return Err(TableError::mismatch(format!(
                "there are {} tensors and {} devices; give one device for each",
                tensors.len(),
                devices.len()
            )));
        }
        let Some(first) = tensors.first() else { return Ok(Self::default()) };
        let mut plan = ShardMap::empty(first.dtype());
        for (tensor, &device) in tensors.iter().zip(devices) {
            plan.append(tensor, device)?;
        }
        Self::publish(plan)
    }

    /// Adds rows at the end, as a shard on `device`: a GPU, or [`Device::CPU`] for a host part.
    ///
    /// A contiguous tensor that is there already is not copied, though the kernel may take as
    /// long to give a host part huge pages. Other holders, and handles, keep the table as it was.
    pub fn append(&mut self, rows: &Tensor, device: Device) -> Result<()> {
        let mut plan = ShardMap::clone(&self.plan);
        plan.append(rows, device)?;
        *self = Self::publish(plan)?;
        Ok(())
    }

    /// The number of rows, then the shape of one.
    pub fn shape(&self) -> &[usize] {
        &self.plan.shape
    }

    /// The length of one dimension, if it has it.
    pub fn size(&self, dim: usize) -> Option<usize> {
        self.shape().get(dim).copied()
    }

    /// How many elements lie between neighbours along one dimension, were the table in one piece.
    pub fn stride(&self, dim: usize) -> Option<usize> {
        self.size(dim).map(|_| self.shape()[dim + 1..].iter().map(|&len| len.max(1)).product())
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.shape().iter().product()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.plan.dtype
    }

    /// The device that gathered rows arrive on: this process's current one.
    pub fn device(&self) -> Device {
        Device::current()
    }

    /// Its shards, in order.
    pub fn shards(&self) -> &[ShardInfo] {
        &self.plan.shards
    }

    fn publish(plan: ShardMap) -> Result<Self> {
        let plan = Arc::new(plan);
        Ok(Self { root: Some(put(plan.clone())?), plan, opened: Arc::default() })
    }
}

impl ShardMap {
    fn empty(dtype: DType) -> Self {
        Self { dtype, shape: vec![0], shards: Vec::new(), places: None }
    }

    fn row_shape(&self) -> &[usize] {
        &self.shape[1..]
    }

    fn append(&mut self, tensor: &Tensor, device: Device) -> Result<()> {
        let (rows, row_shape) = rows_of(tensor)?;
        let is_first = self.shards.is_empty();
        if tensor.dtype() != self.dtype || !(is_first || row_shape == self.row_shape()) {
            let shape = if is_first { row_shape } else { self.row_shape() };
            return Err(TableError::mismatch(format!(
                "shard {} has rows of {} {row_shape:?}, and the table's are {} {shape:?}",
                self.shards.len(),
                tensor.dtype(),
                self.dtype,
            )));
        }
        if self.places.is_some() {
            return Err(TableError::usage("a table that is split by heat takes no more shards"));
        }
        let total = self.shape[0].checked_add(rows).filter(|_| self.shards.len() < SHARDS_LIMIT);
        let too_many = || TableError::usage(format!("a table has at most {SHARDS_LIMIT} shards"));
        let shape = [&[total.ok_or_else(too_many)?], row_shape].concat();

        let shard = tensor.to_device(device)?.contiguous()?;
        let region = shard.clone().into_region();
        region.make_resident();
        region.use_huge_pages();
        self.shards.push(ShardInfo { rows, device: device.to_string(), tensor: put(shard)? });
        self.shape = shape;
        Ok(())
    }
}

/// How many rows a tensor has, and their shape.
fn rows_of(tensor: &Tensor) -> Result<(usize, &[usize])> {
    match tensor.shape().split_first() {
        Some((&rows, shape))
            if (shape.iter().product::<usize>() * tensor.dtype().bits()).is_multiple_of(8) =>
        {
            Ok((rows, shape))
        }
        _ => Err(TableError::mismatch(format!("{tensor:?} has no rows of whole bytes"))),
    }
}

impl fmt::Debug for UnifiedTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (dtype, shape, shards) = (self.dtype(), self.shape(), self.shards().len());
        write!(f, "UnifiedTensor({dtype} {shape:?} in {shards} shards)")
    }
}
