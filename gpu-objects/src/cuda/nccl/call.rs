//! Turns operations into NCCL's calls. NCCL trusts its arguments, so they are checked here.

#![allow(unsafe_code)]

use std::ffi::c_int;

use super::library::{DataType, Library, RawComm, Reduction};
use crate::cuda::driver::{Address, Handle};
use crate::cuda::place;
use crate::{BoxError, DType, Device, Operation, ReduceOp, Region, RegionMut};

/// One rank of a communicator. `rank` is below `size`, which fits a `c_int`.
#[derive(Clone, Copy)]
pub(super) struct Position {
    pub device: Device,
    pub rank: usize,
    pub size: usize,
}

enum Function {
    Send { to: c_int },
    Receive { from: c_int },
    Broadcast { root: c_int },
    AllGather,
    AllReduce(Reduction),
    Reduce(Reduction, c_int),
    ReduceScatter(Reduction),
}

/// A call that stays within its operation's regions.
pub(super) struct Call {
    function: Function,
    source: Address,
    target: Address,
    count: usize,
    dtype: DataType,
}

impl Position {
    pub fn calls(self, operations: &[Operation]) -> Result<Vec<Call>, BoxError> {
        let calls: Vec<_> = operations.iter().map(|op| self.call(op)).collect::<Result<_, _>>()?;
        // NCCL copies to itself with no regard for the target's size.
        let own = self.rank as c_int;
        let sent =
            calls.iter().filter(|c| matches!(c.function, Function::Send { to } if to == own));
        let received = calls
            .iter()
            .filter(|c| matches!(c.function, Function::Receive { from } if from == own));
        if !sent.map(|call| call.count).eq(received.map(|call| call.count)) {
            return Err("a rank's sends to itself do not match its receives from itself".into());
        }
        Ok(calls)
    }

    fn call(self, operation: &Operation) -> Result<Call, BoxError> {
        use Function as F;
        let bytes = DType::U8;
        // Each buffer, with the number of times that it holds the call's count of elements.
        let (function, dtype, source, target) = match operation {
            Operation::Send { to, source } => {
                (F::Send { to: self.peer(*to)? }, bytes, Some((source, 1)), None)
            }
            Operation::Receive { from, target } => {
                (F::Receive { from: self.peer(*from)? }, bytes, None, Some((target, 1)))
            }
            Operation::Broadcast { source } => {
                (F::Broadcast { root: self.peer(self.rank)? }, bytes, Some((source, 1)), None)
            }
            Operation::BroadcastFrom { root, target } => {
                (F::Broadcast { root: self.peer(*root)? }, bytes, None, Some((target, 1)))
            }
            Operation::AllGather { source, target } => {
                (F::AllGather, bytes, Some((source, 1)), Some((target, self.size)))
            }
            Operation::AllReduce { dtype, op, source, target } => {
                (F::AllReduce(reduction(*op)), *dtype, Some((source, 1)), Some((target, 1)))
            }
            Operation::ReduceScatter { dtype, op, source, target } => {
                let function = F::ReduceScatter(reduction(*op));
                (function, *dtype, Some((source, self.size)), Some((target, 1)))
            }
            Operation::Reduce { root, dtype, op, source, target } => {
                if target.is_some() != (*root == self.rank) {
                    return Err("the root of a reduction, and no other rank, needs a target".into());
                }
                let function = F::Reduce(reduction(*op), self.peer(*root)?);
                (function, *dtype, Some((source, 1)), target.as_ref().map(|target| (target, 1)))
            }
        };
        let nccl_dtype = element_type(dtype)?;
        let locate = |(region, shares)| self.locate(region, dtype, shares);
        let target = target.map(|(target, shares)| (RegionMut::as_region(target), shares));
        let (source, target) = (source.map(locate).transpose()?, target.map(locate).transpose()?);
        // With one buffer the call is in place, and then NCCL writes only to a rank that receives.
        match (source.or(target), target.or(source)) {
            (Some((source, count)), Some((target, room))) if count == room => {
                Ok(Call { function, source, target, count, dtype: nccl_dtype })
            }
            _ => Err("an operation's target has the wrong size for its source".into()),
        }
    }

    fn peer(self, rank: usize) -> Result<c_int, BoxError> {
        if rank >= self.size {
            return Err(format!("there is no rank {rank} among {}", self.size).into());
        }
        Ok(rank as c_int)
    }

    /// The region's address, and the elements in each of its equal shares.
    fn locate(
        self,
        region: &Region,
        dtype: DType,
        shares: usize,
    ) -> Result<(Address, usize), BoxError> {
        let (arena, offset_bytes) = place(region)
            .filter(|_| region.device() == self.device)
            .ok_or_else(|| format!("{region:?} is not memory of {}", self.device))?;
        let (address, element_bytes) = (arena.address() + offset_bytes as u64, dtype.bits() / 8);
        if !address.is_multiple_of(element_bytes as u64)
            || !region.len_bytes().is_multiple_of(element_bytes * shares)
        {
            return Err(format!("{region:?} is not {shares} aligned run(s) of {dtype}").into());
        }
        Ok((address, region.len_bytes() / element_bytes / shares))
    }
}

impl Call {
    /// # Safety
    ///
    /// The communicator must be that of the position that made the call, and live, as must the stream.
    /// The operation's regions must be left alone until the device has done with them.
    pub unsafe fn issue(
        &self,
        nccl: &Library,
        comm: RawComm,
        stream: Handle,
    ) -> Result<(), BoxError> {
        let Self { source, target, count, dtype, .. } = *self;
        macro_rules! call {
            ($name:ident($($argument:expr),*)) => {
                // SAFETY: the caller's promise, and the checks that made `self`.
                nccl.check(stringify!($name), unsafe { (nccl.$name)($($argument,)* comm, stream) })
            };
        }
        match self.function {
            Function::Send { to } => call!(ncclSend(source, count, dtype, to)),
            Function::Receive { from } => call!(ncclRecv(target, count, dtype, from)),
            Function::Broadcast { root } => {
                call!(ncclBroadcast(source, target, count, dtype, root))
            }
            Function::AllGather => call!(ncclAllGather(source, target, count, dtype)),
            Function::AllReduce(op) => call!(ncclAllReduce(source, target, count, dtype, op)),
            Function::Reduce(op, root) => call!(ncclReduce(source, target, count, dtype, op, root)),
            Function::ReduceScatter(op) => {
                call!(ncclReduceScatter(source, target, count, dtype, op))
            }
        }
        .map(drop)
    }
}

/// Its number in `nccl.h`.
fn reduction(op: ReduceOp) -> Reduction {
    match op {
        ReduceOp::Sum => 0,
        ReduceOp::Product => 1,
        ReduceOp::Min => 3,
        ReduceOp::Max => 2,
        ReduceOp::Mean => 4,
    }
}

/// Its number in `nccl.h`.
fn element_type(dtype: DType) -> Result<DataType, BoxError> {
    Ok(match dtype {
        DType::U8 => 1,
        DType::I8 => 0,
        DType::U32 => 3,
        DType::I32 => 2,
        DType::U64 => 5,
        DType::I64 => 4,
        DType::F16 => 6,
        DType::BF16 => 9,
        DType::F32 => 7,
        DType::F64 => 8,
        other => return Err(format!("NCCL cannot reduce {other}").into()),
    })
}
