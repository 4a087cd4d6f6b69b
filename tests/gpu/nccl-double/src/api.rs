//! The exported functions, and each thread's open group.
//!
//! Handles and device pointers are integers. A caller must pass null or a valid pointer for the
//! rest, as NCCL asks.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::{CStr, c_char};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crate::communicator::{Communicator, LIVE};
use crate::error::{self, Code, INVALID_ARGUMENT, INVALID_USAGE, Result, SUCCESS};
use crate::error::{ensure, fatal, warn};
use crate::kernel::{Kind, Operation};
use crate::reduce::{Reduction, Type};
use crate::{hooks, network};

const VERSION: i32 = 29_900;
const MAGIC: u32 = 0xcafe_beef;

#[repr(C)]
struct UniqueId {
    magic: [u8; 4],
    /// Where its root listens, as text and then spaces.
    root: [u8; 124],
}

/// The start of `ncclConfig_t`.
#[repr(C)]
struct Config {
    size_bytes: usize,
    magic: u32,
    version: u32,
    blocking: i32,
    thread_blocks: [i32; 3],
    net_name: Text,
}

#[derive(Default)]
struct Group {
    depth: usize,
    error: Option<Code>,
    /// The communicator and the stream.
    place: Option<(Arc<Communicator>, usize)>,
    operations: Vec<Operation>,
}

thread_local!(static GROUP: RefCell<Group> = RefCell::default());

/// Exports each function under its own name.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        // SAFETY: the double is loaded in place of the only other library with these names.
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) $(-> $result)? $body
    )*};
}

/// Likewise for those that return an `ncclResult_t`, and can be counted and made to fail.
macro_rules! entry_points {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {
        pub const FUNCTIONS: &[&str] = &[$(stringify!($name),)* "ncclGroupEnd"];
        export! {$(
            fn $name($($argument: $type),*) -> Code {
                finish(hooks::enter(stringify!($name)).and_then(|()| $body))
            }
        )*}
    };
}

entry_points! {
    fn ncclGetVersion(version: Option<&mut i32>) {
        let given = std::env::var("STAYPUT_DOUBLE_NCCL_VERSION").map(|text| text.parse());
        *non_null(version)? = given.unwrap_or(Ok(VERSION)).unwrap_or_else(|_| fatal("bad version"));
        Ok(())
    }

    fn ncclGetUniqueId(id: Option<&mut UniqueId>) {
        let root = format!("{:124}", network::start_root()?).into_bytes();
        let root = root.try_into().expect("an address is shorter");
        *non_null(id)? = UniqueId { magic: MAGIC.to_ne_bytes(), root };
        Ok(())
    }

    fn ncclCommInitRankConfig(
        comm: Option<&mut usize>, size: i32, id: UniqueId, rank: i32, config: Option<&Config>
    ) {
        let comm = non_null(comm)?;
        *comm = 0;
        ensure(GROUP.with_borrow(|group| group.depth == 0), INVALID_USAGE, "init in a group")?;
        ensure((0..size).contains(&rank), INVALID_ARGUMENT, "the rank is out of range")?;
        let root = String::from_utf8_lossy(&id.root).trim_end().parse().ok();
        let root = root.filter(|_| id.magic == MAGIC.to_ne_bytes());
        let root = root.ok_or_else(|| warn(INVALID_ARGUMENT, "the id is not from NCCL"))?;
        let valid = |config: &Config| config.magic == MAGIC && config.size_bytes >= size_of::<Config>();
        ensure(config.is_none_or(valid), INVALID_ARGUMENT, "the config was not initialised")?;
        let blocking = config.is_none_or(|config| config.version < 21_400 || config.blocking != 0);
        let named = config.filter(|config| config.version >= 21_700 && !config.net_name.0.is_null());
        network::open_for_communicator(named.map(|config| config.net_name.get()))?;
        *comm = Communicator::create(rank as usize, size as usize, blocking)?;
        Communicator::get(*comm)?.init(root)
    }

    fn ncclCommGetAsyncError(comm: usize, state: Option<&mut Code>) {
        *non_null(state)? = Communicator::get(comm)?.state();
        Ok(())
    }

    fn ncclCommAbort(comm: usize) {
        if comm == 0 { Ok(()) } else { Communicator::abort(comm) }
    }

    fn ncclGroupStart() {
        GROUP.with_borrow_mut(|group| group.depth += 1);
        Ok(())
    }

    fn ncclSend(source: u64, count: usize, dtype: i32, to: i32, comm: usize, stream: usize) {
        add(Kind::Send { to: rank(comm, to)? }, (source, 0), count, dtype, comm, stream)
    }

    fn ncclRecv(target: u64, count: usize, dtype: i32, from: i32, comm: usize, stream: usize) {
        add(Kind::Receive { from: rank(comm, from)? }, (0, target), count, dtype, comm, stream)
    }

    fn ncclBroadcast(
        source: u64, target: u64, count: usize, dtype: i32, root: i32, comm: usize, stream: usize
    ) {
        let kind = Kind::Broadcast { root: rank(comm, root)? };
        add(kind, (source, target), count, dtype, comm, stream)
    }

    fn ncclAllGather(
        source: u64, target: u64, count: usize, dtype: i32, comm: usize, stream: usize
    ) {
        add(Kind::AllGather, (source, target), count, dtype, comm, stream)
    }

    fn ncclAllReduce(
        source: u64, target: u64, count: usize, dtype: i32, op: i32, comm: usize, stream: usize
    ) {
        let kind = Kind::AllReduce(Reduction::new(dtype, op)?);
        add(kind, (source, target), count, dtype, comm, stream)
    }

    fn ncclReduceScatter(
        source: u64, target: u64, count: usize, dtype: i32, op: i32, comm: usize, stream: usize
    ) {
        let kind = Kind::ReduceScatter(Reduction::new(dtype, op)?);
        add(kind, (source, target), count, dtype, comm, stream)
    }

    fn ncclReduce(
        source: u64, target: u64, count: usize, dtype: i32, op: i32, root: i32, comm: usize,
        stream: usize
    ) {
        let kind = Kind::Reduce(Reduction::new(dtype, op)?, rank(comm, root)?);
        add(kind, (source, target), count, dtype, comm, stream)
    }
}

export! {
    // Even one that is made to fail closes its group.
    fn ncclGroupEnd() -> Code {
        finish(hooks::enter("ncclGroupEnd"));
        finish(end_group())
    }

    fn ncclGetErrorString(code: Code) -> *const c_char {
        error::describe(code).as_ptr()
    }

    fn ncclGetLastError(_comm: usize) -> *const c_char {
        error::LAST_WARNING.lock().as_ptr()
    }

    fn stayput_nccl_double_calls(function: Text) -> u64 {
        hooks::with_probe(function.get(), |probe| probe.calls)
    }

    fn stayput_nccl_double_communicators() -> u64 {
        LIVE.lock().len() as u64
    }

    fn stayput_nccl_double_largest_group() -> u64 {
        hooks::LARGEST_GROUP.load(SeqCst)
    }

    fn stayput_nccl_double_ras_ports() -> u64 {
        hooks::RAS_PORTS.load(SeqCst)
    }

    fn stayput_nccl_double_rdma_users() -> u64 {
        hooks::RDMA_USERS.load(SeqCst)
    }

    fn stayput_nccl_double_fail(function: Text, code: Code, after: u32, times: u32) {
        hooks::with_probe(function.get(), |probe| {
            (probe.code, probe.after, probe.times) = (code, after, times);
        });
    }

    fn stayput_nccl_double_stall(point: Text) {
        hooks::stall(point.get());
    }

    fn stayput_nccl_double_stalled() -> u64 {
        hooks::STALLED.load(SeqCst)
    }

    fn stayput_nccl_double_release() {
        hooks::release();
    }
}

/// A string that ends with a zero byte. Only a foreign caller can make one.
#[repr(transparent)]
struct Text(*const c_char);

impl Text {
    fn get(&self) -> &str {
        // SAFETY: the caller passed a terminated string.
        unsafe { CStr::from_ptr(self.0) }.to_str().unwrap_or_default()
    }
}

/// A failure inside a group fails the whole group.
fn finish(outcome: Result) -> Code {
    let Err(code) = outcome else { return SUCCESS };
    GROUP.with_borrow_mut(|group| group.error = (group.depth > 0).then_some(code));
    code
}

fn non_null<T>(pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| warn(INVALID_ARGUMENT, "a pointer argument is null"))
}

fn rank(comm: usize, rank: i32) -> Result<usize> {
    let size = Communicator::get(comm)?.mesh.size;
    ensure((rank as usize) < size, INVALID_ARGUMENT, "the peer or root is out of range")?;
    Ok(rank as usize)
}

/// An operation outside a group is a group of its own.
fn add(
    kind: Kind,
    (source, target): (u64, u64),
    count: usize,
    dtype: i32,
    comm: usize,
    stream: usize,
) -> Result {
    let (comm, element_bytes) = (Communicator::get(comm)?, Type::new(dtype)?.bytes);
    comm.ensure_ready()?;
    let aligned = (source | target).is_multiple_of(element_bytes as u64);
    ensure(aligned, INVALID_ARGUMENT, "a buffer is not aligned for its type")?;
    GROUP.with_borrow_mut(|group| {
        let place = group.place.get_or_insert((comm.clone(), stream));
        let same = Arc::ptr_eq(&place.0, &comm) && place.1 == stream;
        ensure(same, INVALID_USAGE, "a group over several communicators or streams")?;
        group.operations.push(Operation { kind, source, target, len_bytes: count * element_bytes });
        group.depth += 1;
        Result::Ok(())
    })?;
    end_group()
}

fn end_group() -> Result {
    let ended = GROUP.with_borrow_mut(|group| {
        ensure(group.depth > 0, INVALID_USAGE, "no group is open")?;
        group.depth -= 1;
        Result::Ok((group.depth == 0).then(|| std::mem::take(group)))
    })?;
    match ended {
        Some(Group { error: Some(code), .. }) => Err(code),
        Some(Group { place: Some((comm, stream)), operations, .. }) => {
            comm.launch(stream, operations)
        }
        _ => Ok(()),
    }
}
