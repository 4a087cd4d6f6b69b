//! The roll's records: each member, and the letters that it has not acknowledged.
//!
//! One save is under way at a time, and the next has all that has changed meanwhile.

use std::collections::BTreeMap;
use std::time::Duration;

use stayput_gpu_objects::ProcessId;
use stayput_transports::link::{Liveness, TICKS_PER_DETECTION, Window};

use super::line::Line;
use super::roll::{Mark, Member, Role};
use super::{Action, Changes, Dismissal, Down, Frame, Position, Records, Roll};
use crate::head::Head;
use crate::records::{Sorted, Table, read};
use crate::{DeathCause, StoreError};

/// Members get this many detection times to find a head that has started again.
const DETECTIONS_TO_RETURN: u32 = 6;

impl Roll {
    /// The next save. The shell calls [`handle_saved`](Self::handle_saved) once it is on disk, which
    /// an empty one is at once.
    pub fn poll_save(&mut self) -> Option<Changes> {
        if self.saving.is_some() {
            return None;
        }
        let (mut changes, is_stored) = (Changes::default(), self.head.is_stored);
        for (id, handed) in self.left.drain(..).filter(|_| is_stored) {
            changes.set(Table::Members, &id, None::<()>);
            for number in handed.at.acked..handed.len {
                changes.set(Table::Letters, &(id, number), None::<()>);
            }
        }
        for id in &self.touched {
            let Some(Member { role, line, handed, .. }) = self.members.get_mut(id) else {
                continue;
            };
            let old = std::mem::replace(
                handed,
                Mark { at: line.letters.position(), len: line.letters.given() },
            );
            // An observer does not return.
            if !is_stored || *role == Role::Observer {
                continue;
            }
            changes.set(Table::Members, id, Some((*role, line.letters.position())));
            for number in
                (old.at.acked..line.letters.position().acked).chain(old.len..line.letters.given())
            {
                let letter = number
                    .checked_sub(line.letters.position().acked)
                    .map(|at| &line.letters.unacked()[at as usize]);
                changes.set(Table::Letters, &(id, number), letter);
            }
        }
        self.dismissed.save(&mut changes);
        self.beacons.save(&mut changes);
        self.head.save(&mut changes);
        if changes.0.is_empty() && self.touched.is_empty() {
            return None;
        }
        self.saving = Some(std::mem::take(&mut self.touched));
        Some(changes)
    }

    /// Whether no save is under way.
    pub fn is_saved(&self) -> bool {
        self.saving.is_none()
    }

    /// Why the store cannot be written, if it cannot.
    pub fn store_error(&self) -> Option<&str> {
        self.head.store_error.as_deref()
    }

    /// The save that is under way keeps failing, for this reason. The shell goes on trying.
    pub fn handle_store_error(&mut self, reason: String) {
        self.head.store_error = Some(reason);
        self.member_ids().into_iter().for_each(|id| self.tell_of_store(id));
    }

    pub(super) fn tell_of_store(&mut self, id: ProcessId) {
        self.transmit(id);
        let member = &self.members[&id];
        if member.is_connected && member.role != Role::Observer {
            let beat = member.line.beat(member.saved.at.received);
            let frames = [beat, Frame::Store(self.head.store_error.clone())];
            self.actions.extend(frames.map(|frame| Action::Send(id, frame)));
        }
    }

    pub fn handle_saved(&mut self) {
        if self.head.store_error.take().is_some() {
            self.member_ids().into_iter().for_each(|id| self.tell_of_store(id));
        }
        for id in self.saving.take().into_iter().flatten() {
            self.members.get_mut(&id).into_iter().for_each(|member| member.saved = member.handed);
            self.transmit(id);
        }
    }

    /// The head that has loaded this speaks this version of the protocol.
    pub fn handle_version(&mut self, version: u32) {
        if self.head.handle_version(version) {
            self.settle();
            self.member_ids().into_iter().for_each(|id| self.dismiss(id, Dismissal::Silent));
        }
    }

    /// The roll that saved these records. With none it is empty, and makes records from now on.
    pub fn load(records: &Records, detection: Duration) -> Result<Self, StoreError> {
        let (head, dismissed) = (Head::load(records)?, Sorted::load(records, Table::Dismissed)?);
        let beacons = Sorted::load(records, Table::Beacons)?;
        let mut roll = Self { head, dismissed, beacons, ..Self::default() };
        roll.head.detection = detection;
        let members: Vec<(ProcessId, (Role, Position))> = read(records, Table::Members)?;
        let mut letters: BTreeMap<(ProcessId, u64), Down> = read(records, Table::Letters)?;
        let mut gone = Vec::new();
        for (id, (role, at)) in members {
            let unacked = (at.acked..).map_while(|number| letters.remove(&(id, number)));
            let line = Line::new(Window::resume(at, unacked.collect()));
            let saved = Mark { at, len: line.letters.given() };
            let liveness = Liveness::with_grace((DETECTIONS_TO_RETURN - 1) * TICKS_PER_DETECTION);
            let (is_connected, heard, handed) = (false, 0, saved);
            let member = Member { role, line, liveness, is_connected, heard, handed, saved };
            roll.members.insert(id, member);
            if let Role::Node { id: node, is_beside_head } = role {
                roll.nodes.insert(node, id);
                gone.extend(is_beside_head.then_some(id));
            }
        }
        roll.settle();
        gone.into_iter().for_each(|id| roll.handle_exit(id, DeathCause::Stopped));
        Ok(roll)
    }
}
