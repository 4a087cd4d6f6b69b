//! A group's communicators in a device's own library, and collectives in that library's terms.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use stayput_gpu_objects::{
    BoxError, CollectiveBackend, Communicator, DType, Device, Operation, Region, RegionMut, Tensor,
    TensorError,
};
use tokio_util::sync::CancellationToken;

use super::error::Result;
use super::inbox::Heard;
use super::intent::Action;
use super::membership::{Membership, Wait};
use super::note::{Body, Key, Word};
use super::order::{BatchId, Company};
use super::reduce::share;
use super::sequencer::is_small;
use super::{GroupError, Roster};
use crate::TransportError;
use crate::network::is_on_this_host;

pub(crate) struct Library {
    pub name: &'static str,
    pub user: Arc<Channel>,
    /// Objects have a communicator of their own, so that a failed transfer leaves the group whole.
    pub transfers: Arc<Channel>,
}

/// A communicator, until it is aborted.
pub(crate) struct Channel {
    communicator: Mutex<Option<Box<dyn Communicator>>>,
    /// Whether its library takes operations that were queued together as one launch.
    pub(super) can_merge: bool,
    /// Names its collectives in the order.
    series: BatchId,
    aborted: CancellationToken,
    cause: OnceLock<String>,
    /// The ranks that it has sent to (true) and received from (false).
    connected: Mutex<FxHashSet<(usize, bool)>>,
}

impl Roster {
    /// Whether a member is on another host than the one with `rank`, which is this process.
    pub fn spans_hosts(&self, rank: usize) -> bool {
        let own = self.members[rank].address.ip();
        let others: FxHashSet<_> = self.members.iter().map(|member| member.address.ip()).collect();
        !others.into_iter().all(|address| address == own || is_on_this_host(address))
    }
}

impl Library {
    /// It blocks until all ranks have joined, or the group has ended.
    pub(super) fn join(
        backend: &'static dyn CollectiveBackend,
        group: &Membership,
        [user, transfers]: &[Vec<u8>; 2],
    ) -> Result<Self, BoxError> {
        if group.roster.spans_hosts(group.rank) {
            backend.allow_network()?;
        }
        let join = |rendezvous: &[u8]| {
            let (device, give_up) = (Device::current(), || group.ended.is_cancelled());
            let joined = backend.join(device, rendezvous, group.rank, group.size(), &give_up)?;
            Ok::<_, BoxError>(Arc::new(Channel {
                can_merge: joined.can_merge(),
                series: group.engine.sequencer.next_batch(),
                communicator: Mutex::new(Some(joined)),
                aborted: CancellationToken::new(),
                cause: OnceLock::new(),
                connected: Mutex::default(),
            }))
        };
        Ok(Self { name: backend.name(), user: join(user)?, transfers: join(transfers)? })
    }

    pub(super) fn abort(&self, cause: &GroupError) {
        self.user.abort(cause.to_string());
        self.transfers.abort(cause.to_string());
    }
}

impl Channel {
    pub fn cause(&self) -> Option<&String> {
        self.cause.get()
    }

    /// Ends with the cause of the abort.
    pub async fn aborted(&self) -> &String {
        self.aborted.cancelled().await;
        self.cause().expect("it is set first")
    }

    pub(super) fn abort(&self, cause: String) {
        self.cause.get_or_init(|| cause);
        self.aborted.cancel();
        // If it is running, it is freed when that ends.
        free(self.communicator.try_lock().and_then(|mut idle| idle.take()));
    }

    /// Notes an operation that is about to run.
    pub(super) fn is_first_message(&self, operation: &Operation) -> bool {
        operation.route().is_some_and(|route| self.connected.lock().insert(route))
    }

    pub(super) fn run(&self, launches: &mut [Vec<Operation>]) -> Result<(), TransportError> {
        let mut slot = self.communicator.lock();
        let Some(mut communicator) = slot.take().filter(|_| self.cause().is_none()) else {
            return Err(self.cause().map_or("an earlier operation failed", String::as_str).into());
        };
        let ran = communicator.run_each(launches, &|| self.aborted.is_cancelled());
        match ran {
            Ok(()) => *slot = Some(communicator),
            Err(_) => free(Some(communicator)),
        }
        drop(slot);
        if self.cause().is_some() {
            free(self.communicator.lock().take());
        }
        Ok(ran.map_err(|cause| cause.to_string())?)
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        free(self.communicator.get_mut().take());
    }
}

/// Freeing a communicator may block, perhaps for good.
fn free(communicator: Option<Box<dyn Communicator>>) {
    if let Some(communicator) = communicator {
        let _ =
            std::thread::Builder::new().name("stayput-abort".into()).spawn(|| drop(communicator));
    }
}

/// One rank's part in a run of the library, ready to take its turn.
pub(crate) struct Launch<'a> {
    pub channel: &'a Arc<Channel>,
    /// The other ranks that take part.
    pub ranks: &'a [usize],
    /// The key that this rank says its timestamp under, and the one that it hears theirs under.
    pub keys: (Key, Key),
    pub batch: Option<BatchId>,
    pub operations: Vec<Operation>,
}

impl Launch<'_> {
    /// Returns each operation's target, if it has one.
    pub async fn run(self, group: &Membership, wait: &Wait<'_>) -> Result<Vec<RegionMut>> {
        let Self { channel, ranks, keys: (said, heard), batch, operations } = self;
        // Every rank of a collective without messages has operations, or none has.
        let may_merge = channel.can_merge
            && !operations.is_empty()
            && operations.iter().all(|operation| operation.route().is_none())
            && is_small(&operations);
        let company = match said {
            Key::Collective(number, _) if may_merge => Company::Series(channel.series, number),
            _ => batch.map_or(Company::Alone, Company::Batch),
        };
        let (place, timestamp) = group.engine.sequencer.propose(company);
        // A library's send may end with its bytes still in this process. Each peer keeps this empty
        // attachment until its own part has ended, and so keeps this process from stopping.
        let anchor = Tensor::zeros(DType::U8, &[0]).map_err(|cause| group.failed(cause))?;
        for &rank in ranks {
            group.post(rank, Body::Word(said, Word::Timestamp(timestamp)), Some(anchor.clone()))?;
        }
        let proposal = |heard: &Heard| match heard.word {
            Word::Timestamp(timestamp) => timestamp,
            _ => unreachable!("ranks that agree go on with timestamps"),
        };
        let heard = group.hear(ranks, heard, wait).await?;
        let timestamps = heard.iter().map(proposal).chain([timestamp]).collect();
        let run = async {
            match operations.is_empty() {
                true => Ok(operations),
                false => place
                    .run(timestamps, channel.clone(), operations)
                    .await
                    .map_err(|e| group.failed(e)),
            }
        };
        let ended = group.attend(ranks, wait, run).await?;
        Ok(ended.into_iter().filter_map(Operation::into_target).collect())
    }
}

/// Fresh memory for a tensor on this process's device.
fn target(dtype: DType, shape: &[usize]) -> Result<RegionMut, TensorError> {
    let tensor = Tensor::allocate(Device::current(), dtype, shape)?;
    Ok(RegionMut::claim(tensor.into_region()).expect("it was just allocated"))
}

fn source(tensor: &Tensor) -> Region {
    tensor.clone().into_region()
}

/// A collective as operations, and the shapes of its results.
pub(super) struct Translation {
    pub operations: Vec<Operation>,
    /// Each result that is not the rank's own input. Those with elements are the targets.
    shapes: Vec<Vec<usize>>,
}

impl Translation {
    /// `incoming` has the shape that each other rank sends. It allocates, and so may block.
    pub fn new(
        group: &Membership,
        action: Action,
        inputs: &[Tensor],
        incoming: Vec<Vec<usize>>,
    ) -> Result<Self, TensorError> {
        let (me, size, input) = (group.rank, group.size(), &inputs[0]);
        let (dtype, shape) = (input.dtype(), input.shape());
        let (mut operations, mut shapes) = (Vec::new(), Vec::new());
        let mut result = |shape: &[usize]| {
            shapes.push(shape.to_vec());
            target(dtype, shape)
        };
        match action {
            Action::Broadcast { root } if root == me => {
                operations.push(Operation::Broadcast { source: source(input) });
            }
            Action::Broadcast { root } => {
                operations.push(Operation::BroadcastFrom { root, target: result(shape)? });
            }
            Action::AllReduce(op) => {
                let (source, target) = (source(input), result(shape)?);
                operations.push(Operation::AllReduce { dtype, op, source, target });
            }
            Action::Reduce { root, op } => {
                let target = (root == me).then(|| result(shape)).transpose()?;
                operations.push(Operation::Reduce {
                    root,
                    dtype,
                    op,
                    source: source(input),
                    target,
                });
            }
            Action::AllGather => {
                let target = result(&[size * input.numel()])?;
                operations.push(Operation::AllGather { source: source(input), target });
            }
            Action::ReduceScatter(op) if shape[0].is_multiple_of(size) => {
                let target = result(share(input, me, size)?.shape())?;
                operations.push(Operation::ReduceScatter {
                    dtype,
                    op,
                    source: source(input),
                    target,
                });
            }
            Action::ReduceScatter(op) => {
                for root in 0..size {
                    let part = share(input, root, size)?;
                    let target = (root == me).then(|| result(part.shape())).transpose()?;
                    operations.push(Operation::Reduce {
                        root,
                        dtype,
                        op,
                        source: source(&part),
                        target,
                    });
                }
            }
            Action::AllToAll => {
                for (rank, shape) in group.others().into_iter().zip(incoming) {
                    operations.push(Operation::Send { to: rank, source: source(&inputs[rank]) });
                    operations.push(Operation::Receive { from: rank, target: result(&shape)? });
                }
            }
            Action::Send { .. } | Action::Receive { .. } | Action::Barrier => {
                unreachable!("no library runs this as a collective")
            }
        }
        operations.retain(|operation| !operation.is_empty());
        Ok(Self { operations, shapes })
    }

    /// The collective's results, as the host backend would give them.
    pub fn results(
        self,
        group: &Membership,
        action: Action,
        inputs: &[Tensor],
        targets: Vec<RegionMut>,
    ) -> Result<Vec<Tensor>, TensorError> {
        let (input, mut targets) = (&inputs[0], targets.into_iter());
        let tensor = |shape: &Vec<usize>| match shape.contains(&0) {
            true => Tensor::allocate(input.device(), input.dtype(), shape),
            false => {
                let target = targets.next().expect("a result with elements has a target");
                Tensor::from_contiguous(target.freeze(), input.dtype(), shape)
            }
        };
        let mut results = self.shapes.iter().map(tensor).collect::<Result<Vec<_>, _>>()?;
        match action {
            Action::Broadcast { root } if root == group.rank => results.push(input.clone()),
            Action::AllToAll => results.insert(group.rank, inputs[group.rank].clone()),
            Action::AllGather => {
                let part = |rank| share(&results[0], rank, group.size())?.reshape(input.shape());
                return (0..group.size()).map(part).collect();
            }
            _ => {}
        }
        Ok(results)
    }
}
