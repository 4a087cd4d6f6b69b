//! Letters between the members of a group: a few bytes that no receive has to wait for.
//!
//! Channels use them to announce [tagged](super::Member::tagged) sends.

use std::sync::Arc;

use bytes::Bytes;

use super::error::Result;
use super::note::{Key, Word};
use super::{GroupError, Member};

/// Takes one member's letters. It is called on the link's thread, and must not wait.
pub trait Listener: Send + Sync {
    /// Each sender's letters come in order.
    fn handle_letter(&self, from: usize, letter: Bytes);

    /// The group has ended. Nothing more comes.
    fn handle_end(&self, cause: GroupError);
}

impl Member {
    /// Sets this member's listener. Letters that come while it has none are dropped.
    pub fn listen(&self, listener: Arc<dyn Listener>) -> Result<()> {
        let (engine, id) = (&self.group.engine, self.group.roster.id);
        let mut table = engine.table.lock();
        if table.live.contains_key(&id) {
            table.listeners.insert(id, listener);
            return Ok(());
        }
        drop(table);
        engine.find(id).map(drop)
    }

    /// Ends the group everywhere, as if this member had died.
    pub fn die(&self, cause: String) {
        let (group, rank) = (&self.group, self.group.rank);
        group.fail(GroupError::Died {
            rank,
            actor: group.roster.members[rank].name.clone(),
            cause,
        });
    }

    /// Sends a letter to a rank that the group has.
    pub fn mail(&self, to: usize, letter: Bytes) {
        self.group.say(&[to], Key::Letter, Word::Letter(letter));
    }
}
