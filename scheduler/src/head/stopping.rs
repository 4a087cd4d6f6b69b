//! The end of a cluster, and what is kept of it.
//!
//! A store that is kept has each detached, restartable actor waiting for a node, as one that moves
//! does. So the stop uses up none of its restarts.

use super::{Action, Head};
use crate::{Checkpoints, DeathCause, Refusal};

const ACTORS_NAMED: usize = 10;

impl Head {
    /// The detached actors that have a checkpoint, in words.
    pub fn detached_with_checkpoints(&self) -> Vec<String> {
        let supervisors = self.checkpoints.keys().filter_map(|id| self.live.get(id));
        let detached = supervisors.filter(|supervisor| supervisor.is_detached);
        let mut names: Vec<_> =
            detached.filter_map(|it| Some(format!("{} of job {}", it.name, it.job?))).collect();
        names.sort();
        names
    }

    pub(super) fn check_stop(&self, checkpoints: Checkpoints) -> Result<(), Refusal> {
        let names = self.detached_with_checkpoints();
        match checkpoints {
            Checkpoints::Keep if !self.is_stored => {
                Err("this head runs with store = false, so it can keep nothing".into())
            }
            Checkpoints::Guard if !names.is_empty() => {
                let mut listed = names[..names.len().min(ACTORS_NAMED)].join(", ");
                if let more @ 1.. = names.len().saturating_sub(ACTORS_NAMED) {
                    listed += &format!(" and {more} more");
                }
                let keep = match self.is_stored {
                    true => "--keep to have the next head restart them, or ",
                    false => "",
                };
                Err(format!(
                    "a stop would discard the checkpoints of detached actors ({listed}); add \
                     {keep}--forget to discard them"
                )
                .into())
            }
            _ => Ok(()),
        }
    }

    pub fn stop_cluster(&mut self, checkpoints: Checkpoints) {
        let keeps_store = checkpoints == Checkpoints::Keep;
        self.close_orderly_stop(None, keeps_store);
        // Some may be of nodes that have been lost.
        for node in Vec::from_iter(self.orderly_stops.keys().copied()) {
            self.close_orderly_stop(node, false);
        }
        let supervisors = self.live.keys().copied().filter(|&id| self.supervisor(id).is_some());
        for id in supervisors.collect::<Vec<_>>() {
            if !keeps_store || self.live.get(&id).is_none_or(|it| !it.is_detached) {
                self.end_supervisor(id, DeathCause::Crashed("its cluster was stopped".into()));
            }
        }
        Vec::from_iter(self.nodes.keys().copied()).into_iter().for_each(|id| self.tell_to_stop(id));
        self.actions.push_back(Action::Stop { keeps_store });
    }
}
