//! Groups of processes: collectives, sends and receives, and batches of those.
//!
//! Every operation first tells its peers what it is about to do, over the link. Only when all agree
//! do bytes move: by a device's own library, or else by this crate's transports. So a rank that
//! disagrees, is late or is dead gives an error where a library alone would hang or corrupt.
//!
//! Operations are tasks on the link's thread, and run whether or not they are awaited.

mod collective;
mod error;
mod form;
mod host;
mod inbox;
mod intent;
mod library;
mod mail;
mod membership;
mod note;
#[doc(hidden)]
pub mod order;
mod p2p;
mod reduce;
mod sequencer;
mod task;
pub(crate) mod transfer;

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

pub use error::GroupError;
use error::Result;
pub use form::Backend;
pub use mail::Listener;
use membership::Membership;
pub use note::{Attachment, Note, Post, Roster};
use note::{Body, Word};
pub use p2p::P2pOp;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use sequencer::Sequencer;
use stayput_gpu_objects::{Hold, ObjectId, ProcessId};
pub use task::Task;
use tokio::runtime::Handle;

use crate::Consent;
use crate::link::Peer;

/// How many ended groups keep their cause on record.
const ENDS_KEPT: usize = 256;

/// The groups that one process is in. Any thread may use it.
#[derive(Default)]
pub struct Groups(OnceLock<Arc<Engine>>);

struct Engine {
    me: Arc<Peer>,
    post: Box<dyn Post>,
    consent: Consent,
    /// The link's thread.
    control: Handle,
    sequencer: Arc<Sequencer>,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    live: FxHashMap<ObjectId, Arc<Membership>>,
    ended: VecDeque<(ObjectId, GroupError)>,
    default: Option<(Arc<Roster>, Backend)>,
    listeners: FxHashMap<ObjectId, Arc<dyn Listener>>,
}

/// A way to issue operations in one group.
#[derive(Clone)]
pub struct Member {
    group: Arc<Membership>,
    /// Keeps the group from being released while an operation is pending.
    _token: Option<Hold>,
}

impl Engine {
    fn find(&self, id: ObjectId) -> Result<Arc<Membership>> {
        let table = self.table.lock();
        table.live.get(&id).cloned().ok_or_else(|| {
            let recorded = table.ended.iter().find(|(ended, _)| *ended == id);
            recorded.map_or(GroupError::Destroyed, |(_, cause)| cause.clone())
        })
    }

    fn live(&self) -> Vec<Arc<Membership>> {
        self.table.lock().live.values().cloned().collect()
    }

    fn enter(self: &Arc<Self>, roster: Arc<Roster>) -> Option<Arc<Membership>> {
        let rank = roster.rank_of(self.me.id)?;
        let group = Arc::new(Membership::new(self.clone(), roster, rank));
        self.table.lock().live.insert(group.roster.id, group.clone());
        self.post.watch(&group.roster.members);
        Some(group)
    }

    fn bury(&self, id: ObjectId, cause: GroupError) {
        let mut table = self.table.lock();
        table.live.remove(&id);
        if cause != GroupError::Destroyed {
            if table.ended.len() == ENDS_KEPT {
                table.ended.pop_front();
            }
            table.ended.push_back((id, cause.clone()));
        }
        let listener = table.listeners.remove(&id);
        drop(table);
        listener.inspect(|listener| listener.handle_end(cause));
    }
}

impl Groups {
    /// Connects it to the link, whose thread is `control`. It must be called before all else.
    pub fn attach(&self, me: Arc<Peer>, post: Box<dyn Post>, consent: Consent, control: Handle) {
        let sequencer = Sequencer::new(me.id, control.clone());
        self.0.get_or_init(|| {
            Arc::new(Engine { me, post, consent, control, sequencer, table: Mutex::default() })
        });
    }

    fn engine(&self) -> &Arc<Engine> {
        self.0.get().expect("it has been attached")
    }

    /// Forms a group whose rank 0 is this process. It must not be dropped halfway.
    pub async fn form(&self, roster: Arc<Roster>) -> Result<Backend> {
        let group = self.engine().enter(roster.clone()).expect("this process is rank 0");
        group.notify(&group.others(), Body::Invite(roster));
        group.guard(form::join(&group)).await
    }

    /// This process's part in a group. `token` is kept until its operations have ended.
    pub fn member(&self, roster: &Roster, token: Option<Hold>) -> Result<Member> {
        let engine = self.engine();
        let found = engine.find(roster.id).map_err(|cause| match roster.rank_of(engine.me.id) {
            Some(_) => cause,
            None => self.not_member(),
        });
        Ok(Member { group: found?, _token: token })
    }

    /// This process's rank in a group, whether or not that has ended.
    pub fn rank(&self, roster: &Roster) -> Result<usize> {
        roster.rank_of(self.engine().me.id).ok_or_else(|| self.not_member())
    }

    fn not_member(&self) -> GroupError {
        GroupError::NotMember { process: self.engine().me.name.clone() }
    }

    /// The group that was last formed as this process's default.
    pub fn default_group(&self) -> Option<(Arc<Roster>, Backend)> {
        self.engine().table.lock().default.clone()
    }

    /// How many groups this process is in.
    pub fn count(&self) -> usize {
        self.engine().table.lock().live.len()
    }

    /// Ends a group at every member.
    pub fn destroy(&self, id: ObjectId) {
        if let Ok(group) = self.engine().find(id) {
            group.fail(GroupError::Destroyed);
        }
    }

    /// Takes a member's note.
    pub fn handle_note(&self, note: Note, attachment: Option<Box<dyn Attachment>>) {
        let engine = self.engine();
        if let Body::Invite(roster) = note.body {
            if let Some(group) = engine.enter(roster) {
                engine.control.spawn(async move { group.guard(form::join(&group)).await });
            }
        } else if let Body::Word(_, Word::Letter(letter)) = note.body {
            let listener = engine.table.lock().listeners.get(&note.group).cloned();
            listener.inspect(|listener| listener.handle_letter(note.from, letter));
        } else if let Ok(group) = engine.find(note.group) {
            group.handle_note(note, attachment);
        }
    }

    /// A process is gone. If it stopped in good order, only what needs it fails.
    pub fn handle_death(&self, process: ProcessId, cause: &str, in_good_order: bool) {
        for group in self.engine().live() {
            if let Some(rank) = group.roster.rank_of(process) {
                group.handle_death(rank, cause, in_good_order);
            }
        }
    }

    /// A member that an operation waits for cannot be reached.
    pub fn handle_silence(&self, group: ObjectId, process: ProcessId, cause: String) {
        if let Ok(group) = self.engine().find(group)
            && let Some(rank) = group.roster.rank_of(process)
        {
            group.fail(GroupError::Failed { rank, cause });
        }
    }

    /// This process's actors have stopped. Operations that still need it fail.
    pub fn leave_all(&self) {
        self.engine().live().iter().for_each(Membership::leave);
    }

    /// Ends this process's part in every group.
    pub(crate) fn shut_down(&self) {
        for group in self.0.get().into_iter().flat_map(|engine| engine.live()) {
            group.end(GroupError::Destroyed);
        }
    }
}
