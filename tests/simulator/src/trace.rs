//! What a traced run says besides its events: each message, and what is left when a promise breaks.

use futures::FutureExt;
use stayput_actor_core::proto::inspection::{Inspection, Wanted};
use stayput_actor_core::proto::message::{Message, WireOutcome, WireRefs};
use stayput_actor_core::proto::request::{AnyRequest, Inspect};

use crate::world::World;

pub fn describe(message: &Message) -> String {
    let with = |refs: &WireRefs| match refs {
        Some(table) => {
            format!(
                " with {}",
                Vec::from_iter(table.refs.iter().map(|it| it.0.to_string())).join(" ")
            )
        }
        None => String::new(),
    };
    match message {
        Message::Construct { sequence, refs, .. } => format!("construct {sequence}{}", with(refs)),
        Message::Call { sequence, refs, .. } => format!("call {sequence}{}", with(refs)),
        Message::Split { tuple, sequence, .. } => format!("split {tuple} into {sequence}"),
        Message::Subscribe(object) => format!("subscribe to {object}"),
        Message::Finished { object, outcome, refs } => match outcome {
            WireOutcome::Inline(..) => format!("{object} is small{}", with(refs)),
            WireOutcome::Stored { .. } => format!("{object} is stored"),
            WireOutcome::Failed(error) => format!("{object} has failed: {error}"),
            WireOutcome::Declined(error) => format!("{object} is declined: {error}"),
        },
        Message::Ledger(note) => format!("{note:?}"),
        Message::Introduce(peer) => format!("introduce {}", peer.name),
        Message::Spare(object, refs) => format!("spare for {object}{}", with(refs)),
        Message::End(object, ending) => format!("end {object}: {ending:?}"),
        Message::Revoked(object) => format!("{object} is revoked"),
        Message::Request(id, request, _) if let AnyRequest::Fetch(it) = &**request => {
            format!("{id:?} fetch {}", it.object)
        }
        Message::Request(id, request, refs) => format!("{id:?} {}{}", request.name(), with(refs)),
        Message::Reply(id, reply, refs) => match &**reply {
            Ok(_) => format!("reply to {id:?}{}", with(refs)),
            Err(error) => format!("reply to {id:?}: {error}"),
        },
        Message::Close { fetch, .. } => format!("close {fetch:?}"),
        Message::Unwatch(id) => format!("unwatch {id:?}"),
        Message::Probe => "probe".into(),
        Message::Closing => "closing".into(),
        Message::Note { .. } => "a group's note".into(),
    }
}

impl World {
    /// `None` if the process is dead.
    pub fn inspect(&mut self, process: usize, wanted: Wanted) -> Option<Box<Inspection>> {
        let runtime = &self.processes[process].worker.runtime;
        let mut asked = runtime.ask(&runtime.me, Inspect { wanted });
        self.act(process, |_| {});
        asked.reply().now_or_never()?.ok()
    }

    pub fn note_objects(&mut self) {
        for at in 0..self.processes.len() {
            let all = Wanted { objects: usize::MAX, ..Wanted::default() };
            for id in self.inspect(at, all).into_iter().flat_map(|it| it.objects).map(|it| it.id) {
                let one = self.inspect(at, Wanted { object: Some(id), ..Wanted::default() });
                self.note(|| format!("p{at} keeps {:?}", one.map(|it| it.objects)));
            }
        }
    }
}
