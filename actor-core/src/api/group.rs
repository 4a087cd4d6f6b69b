//! Groups of actors, as users form them, pass them on and call them.
//!
//! A group's token is an object that its rank 0 keeps and every clone holds, so the ledger says
//! when the group can go.

use std::fmt;
use std::future::IntoFuture;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, join_all};
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{Hold, ReduceOp, Tensor};
use stayput_transports::group::{Backend, GroupError, Member, P2pOp, Roster, Task};
use stayput_transports::link::Peer;

use crate::proto::request::{DefaultGroup, Form, Formation, Leave};
use crate::shell::groups::DEFAULT_TIMEOUT;
use crate::shell::runtime::Runtime;
use crate::shell::slot::Slot;
use crate::{ActorHandle, Error, ObjectRef, Result};

/// Every operation sends each other member a few bytes, so its cost grows with the square of this.
pub(crate) const MEMBERS_LIMIT: usize = 1024;

/// Actors that do collective operations together. Each has a rank, from 0.
///
/// Form one anywhere with [`Group::of`], and pass it to its members like any value. It lasts until
/// the last clone is dropped, it is [destroyed](Self::destroy), or an operation fails. It does not
/// keep its members alive. Rank 0 counts the clones, so after that rank has stopped, destroy it.
///
/// Every rank must issue the same collectives in the same order, on tensors of one type and shape.
/// An operation is issued when its method is called, after the work queued on its tensors. It leaves
/// its input as it is, and its result is complete when its [`Task`] ends.
#[derive(Clone, Serialize, Deserialize)]
#[must_use = "a group is destroyed when its last clone is dropped"]
pub struct Group {
    roster: Arc<Roster>,
    backend: Arc<Backend>,
    /// A default group has none.
    token: Option<ObjectRef<()>>,
}

/// A group about to be formed. Set its options, then await it.
///
/// If the wait is dropped the group may still form, and is then as one whose last clone has been
/// dropped.
#[must_use = "the group forms when this is awaited"]
pub struct FormGroup {
    formation: Result<Formation>,
    /// The members after the formation's own.
    actors: Vec<Arc<Slot>>,
}

impl FormGroup {
    fn change(mut self, change: impl FnOnce(&mut Formation)) -> Self {
        if let Ok(formation) = &mut self.formation {
            change(formation);
        }
        self
    }

    /// Adds actors, perhaps of another type, as the next ranks.
    pub fn and<'a, H: ActorHandle>(mut self, actors: impl IntoIterator<Item = &'a H>) -> Self {
        self.actors.extend(actors.into_iter().map(|actor| actor.__raw().slot.clone()));
        self
    }

    /// How long an operation may take, the wait for the other ranks included. The default is ten
    /// minutes. Past it the group ends with an error that names the ranks that did not arrive.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.change(|group| group.timeout = timeout)
    }

    /// Insists on a backend for device tensors: `host`, `nccl`, or a device backend's own. If the
    /// members cannot use it, forming fails and says why.
    pub fn backend(self, name: impl AsRef<str>) -> Self {
        self.change(|group| group.backend = Some(name.as_ref().trim().to_ascii_lowercase()))
    }

    /// Makes it what [`Group::current`] gives in each member, and destroys any earlier default
    /// group of theirs. It then lasts with no clone left.
    pub fn make_default(self) -> Self {
        self.change(|group| group.is_default = true)
    }

    async fn form(self, runtime: Runtime) -> Result<Group> {
        let mut formation = self.formation?;
        for actor in &self.actors {
            actor.check_runtime(&runtime)?;
            formation.members.push(actor.process().await?);
        }
        check(&formation).map_err(GroupError::usage)?;
        let leader = formation.members[0].clone();
        let mut asked = runtime.ask(&leader, Form { formation: Box::new(formation) });
        let ((roster, backend), mut token) = asked.reply_and_refs().await?;
        Ok(Group { roster, backend: backend.into(), token: token.pop().map(ObjectRef::new) })
    }
}

fn check(Formation { members, timeout, .. }: &Formation) -> Result<(), String> {
    if !(1..=MEMBERS_LIMIT).contains(&members.len()) {
        return Err(format!("a group has 1 to {MEMBERS_LIMIT} members, not {}", members.len()));
    }
    if timeout.is_zero() {
        return Err("the group's timeout is zero, so no operation could end".into());
    }
    let mut seen = FxHashSet::default();
    match members.iter().find(|member| !seen.insert(member.id)) {
        Some(twice) => Err(format!("{} is listed twice; a process has one rank", twice.name)),
        None => Ok(()),
    }
}

impl IntoFuture for FormGroup {
    type Output = Result<Group>;
    type IntoFuture = BoxFuture<'static, Result<Group>>;

    fn into_future(self) -> Self::IntoFuture {
        let runtime = self.actors.first().map_or_else(Runtime::current, |a| Ok(a.runtime.clone()));
        Box::pin(async { self.form(runtime?).await })
    }
}

impl Group {
    /// Forms a group whose ranks are the actors' positions. Their methods may be busy meanwhile.
    pub fn of<'a, H: ActorHandle>(actors: impl IntoIterator<Item = &'a H>) -> FormGroup {
        let (members, timeout) = (Vec::new(), DEFAULT_TIMEOUT);
        let formation = Ok(Formation { members, timeout, backend: None, is_default: false });
        FormGroup { formation, actors: Vec::new() }.and(actors)
    }

    /// Forms a group of some of this one's ranks, numbered anew in the order given, with the same
    /// options. One process calls this, and passes the result to the members.
    pub fn subgroup(&self, ranks: impl IntoIterator<Item = usize>) -> FormGroup {
        let Roster { timeout, forced_backend, .. } = &*self.roster;
        let member = |rank| Ok(self.roster.member(rank).map_err(GroupError::usage)?.clone());
        let members: Result<Vec<Arc<Peer>>> = ranks.into_iter().map(member).collect();
        let (timeout, backend) = (*timeout, forced_backend.clone());
        let formation =
            members.map(|members| Formation { members, timeout, backend, is_default: false });
        FormGroup { formation, actors: Vec::new() }
    }

    /// Inside an actor, its [default](FormGroup::make_default) group.
    pub fn current() -> Result<Self> {
        let runtime = Runtime::current()?;
        let (roster, backend) = runtime.transports.groups().default_group().ok_or_else(|| {
            let name = &runtime.me.name;
            GroupError::usage(format!("{name} has no default group; form one with make_default()"))
        })?;
        Ok(Self { roster, backend: backend.into(), token: None })
    }

    /// An actor's default group.
    pub(crate) async fn default_of(actor: &Slot) -> Result<Self> {
        let group = actor.runtime.ask(&actor.process().await?, DefaultGroup {}).reply().await?;
        let none = || GroupError::usage(format!("{} has no default group", actor.keeper.name));
        let (roster, backend) = group.ok_or_else(none)?;
        Ok(Self { roster, backend: backend.into(), token: None })
    }

    /// How many ranks it has.
    pub fn size(&self) -> usize {
        self.roster.members.len()
    }

    /// The calling actor's rank.
    pub fn rank(&self) -> Result<usize, GroupError> {
        self.runtime()?.transports.groups().rank(&self.roster)
    }

    /// What runs its operations on device tensors: a library's name, or `host`.
    pub fn backend(&self) -> &str {
        &self.backend.name
    }

    /// Why that is the backend.
    pub fn backend_reason(&self) -> &str {
        &self.backend.reason
    }

    /// Ends the group, and returns when every member has left it. Pending operations fail. If the
    /// wait is dropped, the group may still end.
    pub async fn destroy(&self) {
        let Ok(runtime) = self.runtime() else { return };
        let leave = |member| runtime.ask(member, Leave { group: self.roster.id });
        let mut asked: Vec<_> = self.roster.members.iter().map(leave).collect();
        // A member that is dead has left.
        join_all(asked.iter_mut().map(|asked| asked.reply())).await;
    }

    /// Every rank gets `root`'s tensor. The others' only give its type, shape and device.
    pub fn broadcast(&self, tensor: &Tensor, root: usize) -> Task<Tensor> {
        self.issue(|member| member.broadcast(tensor, root))
    }

    /// Every rank gets the reduction of all ranks' tensors, with the same bits.
    pub fn all_reduce(&self, tensor: &Tensor, op: ReduceOp) -> Task<Tensor> {
        self.issue(|member| member.all_reduce(tensor, op))
    }

    /// `root` gets the reduction of all ranks' tensors, and the others `None`.
    pub fn reduce(&self, tensor: &Tensor, op: ReduceOp, root: usize) -> Task<Option<Tensor>> {
        self.issue(|member| member.reduce(tensor, op, root))
    }

    /// Every rank gets all ranks' tensors, by rank.
    pub fn all_gather(&self, tensor: &Tensor) -> Task<Vec<Tensor>> {
        self.issue(|member| member.all_gather(tensor))
    }

    /// Each rank gets its share of the reduction, split along the first dimension. If that does
    /// not divide, the first ranks get one row more.
    pub fn reduce_scatter(&self, tensor: &Tensor, op: ReduceOp) -> Task<Tensor> {
        self.issue(|member| member.reduce_scatter(tensor, op))
    }

    /// Sends `parts[k]` to rank `k`, and gets every rank's part for this one, by rank. The parts
    /// have one type, and may differ in shape.
    pub fn all_to_all(&self, parts: &[Tensor]) -> Task<Vec<Tensor>> {
        self.issue(|member| member.all_to_all(parts))
    }

    /// Ends when every rank has issued it.
    pub fn barrier(&self) -> Task<()> {
        self.issue(Member::barrier)
    }

    /// Sends a tensor to rank `to`, and ends once that rank has issued the matching receive.
    ///
    /// While it is awaited, the caller must issue nothing else that its peer waits for. Ranks that
    /// wait for each other in `send`, [`recv`](Self::recv) or a collective get
    /// [`GroupError::Order`].
    pub fn send(&self, tensor: &Tensor, to: usize) -> Task<()> {
        self.issue(|member| member.p2p(P2pOp::send(tensor, to), true, drop))
    }

    /// Receives the next tensor that rank `from` sends, which has the type and shape of `buffer`.
    /// It lands in the buffer's memory if that [is unique](Tensor::is_unique).
    pub fn recv(&self, buffer: Tensor, from: usize) -> Task<Tensor> {
        self.issue(|member| member.p2p(P2pOp::recv(buffer, from), true, |tensor| tensor))
    }

    /// Like [`send`](Self::send), but other operations may be issued while it is awaited.
    pub fn isend(&self, tensor: &Tensor, to: usize) -> Task<()> {
        self.issue(|member| member.p2p(P2pOp::send(tensor, to), false, drop))
    }

    /// Like [`recv`](Self::recv), but other operations may be issued while it is awaited.
    pub fn irecv(&self, buffer: Tensor, from: usize) -> Task<Tensor> {
        self.issue(|member| member.p2p(P2pOp::recv(buffer, from), false, |tensor| tensor))
    }

    /// Issues sends and receives as one coalesced group, and returns a task for each, in order.
    ///
    /// Only the ranks that it names need take part. If it is empty, has tensors on different
    /// devices or names an unknown rank, nothing is sent.
    pub fn batch_isend_irecv(
        &self,
        ops: impl IntoIterator<Item = P2pOp>,
    ) -> Result<Vec<Task<Tensor>>, GroupError> {
        member_of(self)?.batch(ops.into_iter().collect())
    }

    fn runtime(&self) -> Result<Runtime, GroupError> {
        match &self.token {
            Some(token) => Ok(token.slot.runtime.clone()),
            None => Runtime::current().map_err(|error: Error| GroupError::usage(error.to_string())),
        }
    }

    fn issue<T>(&self, operation: impl FnOnce(&Member) -> Task<T>) -> Task<T> {
        member_of(self).map_or_else(Task::refused, |member| operation(&member))
    }
}

/// The calling process's part in a group.
pub fn member_of(group: &Group) -> Result<Member, GroupError> {
    let token = group.token.as_ref().map(|token| Hold::new(token.slot.clone()));
    group.runtime()?.transports.groups().member(&group.roster, token)
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Group")?;
        f.debug_list().entries(self.roster.members.iter().map(|member| &member.name)).finish()
    }
}

impl fmt::Debug for FormGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FormGroup").finish_non_exhaustive()
    }
}
