//! Copying rows, by number, out of several tensors that make up one table.

mod host;

use crate::cuda::{self, Reach};
use crate::{DType, Device, Tensor, TensorError};

/// A contiguous tensor whose rows one device can read where they lie.
pub struct Shard {
    tensor: Tensor,
    reader: Device,
    /// If the reader is a GPU, and there are any bytes.
    pub(crate) reach: Option<Reach>,
}

impl Shard {
    /// Makes the rows readable by `reader`, with no copy. For a GPU that pins host memory, or
    /// opens a peer's. The error says why the reader cannot have them.
    pub fn new(tensor: Tensor, reader: Device) -> Result<Self, TensorError> {
        tensor.check_valid()?;
        if tensor.shape().is_empty() || !tensor.is_contiguous() {
            return Err(TensorError::shape(tensor.shape(), "a shard is contiguous rows"));
        }
        let reach = match reader.is_cpu() {
            true => tensor.as_bytes().map(|_| None)?,
            false if tensor.numel() == 0 => None,
            false => Some(Reach::new(&tensor, reader)?),
        };
        Ok(Self { tensor, reader, reach })
    }

    /// Its tensor.
    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    pub(crate) fn rows(&self) -> u64 {
        self.tensor.shape()[0] as u64
    }
}

/// Shards that are read as one table, their rows numbered on from one to the next.
pub struct Table<'a> {
    /// What reads them, and gets the rows: the host or a GPU.
    pub reader: Device,
    /// The type of every shard.
    pub dtype: DType,
    /// The shape of every shard's rows, which fill whole bytes.
    pub row_shape: &'a [usize],
    /// Each made for the reader.
    pub shards: &'a [&'a Shard],
    /// For each id, the number of its row, as `i64` on the reader. With none, they are the same.
    pub places: Option<&'a Tensor>,
}

/// The numbers of some rows.
#[derive(Clone, Copy)]
pub enum Ids<'a> {
    /// On the host.
    Host(&'a [i64]),
    /// A contiguous `i64` tensor on the reader.
    Reader(&'a Tensor),
}

/// Why rows were not gathered.
#[derive(Debug)]
pub enum GatherError {
    /// The first id that is no row's.
    Id(i64),
    /// Memory or a device failed.
    Tensor(TensorError),
}

impl From<TensorError> for GatherError {
    fn from(error: TensorError) -> Self {
        Self::Tensor(error)
    }
}

impl Table<'_> {
    /// The rows, in the order of `ids`, as a new tensor on the reader. It blocks until they are.
    pub fn gather(&self, ids: Ids<'_>) -> Result<Tensor, GatherError> {
        let count = match ids {
            Ids::Host(ids) => ids.len(),
            Ids::Reader(ids) => ids.numel(),
        };
        self.check(ids)?;
        let shape = [&[count], self.row_shape].concat();
        let mut rows = Tensor::allocate(self.reader, self.dtype, &shape)?;
        match ids {
            _ if count == 0 => {}
            Ids::Host(ids) if self.reader.is_cpu() => host::gather(self, ids, &mut rows)?,
            Ids::Reader(ids) if self.reader.is_cpu() => {
                host::gather(self, ids.as_slice()?, &mut rows)?
            }
            Ids::Host(ids) => {
                let ids = Tensor::from_slice(&[count], ids)?.to_device(self.reader)?;
                cuda::gather(self, &ids, &mut rows)?
            }
            Ids::Reader(ids) => cuda::gather(self, ids, &mut rows)?,
        }
        Ok(rows)
    }

    pub(crate) fn rows(&self) -> u64 {
        self.shards.iter().map(|shard| shard.rows()).sum()
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.row_shape.iter().product::<usize>() * self.dtype.bits() / 8
    }

    /// The kernel trusts all of this.
    fn check(&self, ids: Ids<'_>) -> Result<(), TensorError> {
        crate::layout::Layout::contiguous(self.row_shape)?.len_bytes(self.dtype)?;
        let is_shard = |Shard { tensor, reader, .. }: &Shard| {
            (*reader, tensor.dtype(), &tensor.shape()[1..])
                == (self.reader, self.dtype, self.row_shape)
        };
        let is_list = |list: &Tensor| {
            list.device() == self.reader && list.dtype() == DType::I64 && list.is_contiguous()
        };
        let fits = self.shards.iter().all(|shard| is_shard(shard))
            && self.places.is_none_or(|all| is_list(all) && all.numel() as u64 == self.rows())
            && !matches!(ids, Ids::Reader(ids) if !is_list(ids));
        let misfit = || TensorError::shape(self.row_shape, "the table's parts do not agree");
        fits.then_some(()).ok_or_else(misfit)
    }
}
