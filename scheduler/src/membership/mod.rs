//! Who belongs to a cluster across machines, with no I/O and no clock.
//!
//! A *member* is a node, a driver or an observer. The head's [`Roll`] and each member's [`Uplink`]
//! exchange numbered *letters*, so a connection, or the head, can go and return with none lost or
//! taken twice.

mod line;
mod output_lines;
mod presence;
mod refusals;
mod roll;
mod saving;
mod uplink;

pub use line::{Dismissal, Frame};
pub use presence::Presence;
pub use roll::{Action, Entrant, Roll};
use serde::{Deserialize, Serialize};
pub use stayput_transports::link::Position;
pub use uplink::Uplink;

pub use crate::head::Timer;
pub use crate::protocol::{FromNode, Launch, ToNode};
pub use crate::records::{Changes, Records};
use crate::{FromHead, ToHead};

/// What a member says to the head.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Up {
    Node(FromNode),
    Client(ToHead),
}

/// What the head says to a member.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Down {
    Node(ToNode),
    Client(FromHead),
}
