//! Answers that a member gives in the head's place, while the head can give none.

use stayput_gpu_objects::ProcessId;

use super::{Down, FromNode, ToNode, Up};
use crate::{DeathCause, FromHead, Query, ToHead};

/// What a process says in a letter: one of a node's workers, or else the member itself.
pub(super) fn speech(letter: &Up) -> Option<(Option<ProcessId>, &ToHead)> {
    match letter {
        Up::Client(said) => Some((None, said)),
        Up::Node(FromNode::Message(worker, said)) => Some((Some(*worker), said)),
        Up::Node(_) => None,
    }
}

pub(super) fn addressed(worker: Option<ProcessId>, message: FromHead) -> Down {
    match worker {
        Some(worker) => Down::Node(ToNode::Tell(worker, message)),
        None => Down::Client(message),
    }
}

/// The answer to a request that the head cannot store. What only tells it something has none, and
/// neither has what keeps an actor or an object alive.
pub(super) fn of_unstored(letter: &Up, reason: &str) -> Option<Down> {
    let (worker, said) = speech(letter)?;
    let answer = match said {
        ToHead::Spawn(id, _) => FromHead::Died(*id, DeathCause::Crashed(reason.into()).into()),
        ToHead::Ask(id, query) if !matches!(**query, Query::Follow(_) | Query::CopySearch(_)) => {
            FromHead::Reply(*id, Err(reason.into()))
        }
        _ => return None,
    };
    Some(addressed(worker, answer))
}
