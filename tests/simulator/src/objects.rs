//! Refs that are passed on, fetched and dropped, around each process's real ledger.
//!
//! A fetch gives a view of the keeper's memory, which is read again when its ref is dropped. So
//! memory that is reused too early shows as wrong bytes.

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::ObjectId;
use stayput_gpu_objects::ledger::{Action, Loan};

use crate::links::{Message, Wait};
use crate::processes::Process;
use crate::promises::Promise;
use crate::world::{DRIVER, World};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Found {
    View,
    Unfinished,
    Lost,
}

struct Object {
    keeper: usize,
    /// Whether its memory has the published bytes.
    is_intact: bool,
    /// Until its call has arrived, it is lost with its origin.
    is_born: bool,
}

/// Every object, by its sequence number. The driver is the origin of them all.
#[derive(Default)]
pub struct Objects(Vec<Object>);

impl Objects {
    fn of(&mut self, object: ObjectId) -> &mut Object {
        &mut self.0[object.sequence() as usize]
    }
}

/// What one process has.
#[derive(Default)]
pub struct Holds {
    /// Each with whether it has been fetched.
    refs: Vec<(ObjectId, bool)>,
    /// Its objects, and those that are freed but for a process that was given up and may map them.
    stored: Vec<ObjectId>,
    departed: Vec<(usize, ObjectId)>,
}

impl Holds {
    pub fn is_empty(&self) -> bool {
        self.refs.is_empty() && self.stored.is_empty() && self.departed.is_empty()
    }
}

impl World {
    /// The driver's ref to the result of a call that it is about to send.
    pub fn first_hold(&mut self, keeper: usize) -> ObjectId {
        let object = ObjectId::new(self.processes[DRIVER].id, self.objects.0.len() as u64);
        self.objects.0.push(Object { keeper, is_intact: false, is_born: false });
        let keeper = self.processes[keeper].id;
        self.processes[DRIVER].ledger.handle_first_hold(object, keeper);
        self.processes[DRIVER].holds.refs.push((object, false));
        object
    }

    pub fn publish(&mut self, keeper: usize, object: ObjectId) {
        *self.objects.of(object) = Object { keeper, is_intact: true, is_born: true };
        self.processes[keeper].holds.stored.push(object);
        self.processes[keeper].ledger.handle_birth(object, object.origin());
    }

    fn pick_ref(&mut self, process: usize) -> Option<ObjectId> {
        self.rng.choice(&self.processes[process].holds.refs).map(|&(object, _)| object)
    }

    pub fn pass_ref(&mut self, from: usize) {
        let (Some(object), Some(to)) = (self.pick_ref(from), self.pick_process()) else { return };
        if to != from && self.meet(from, to) && self.introduce(from, to, object) {
            let id = self.processes[to].id;
            let loan = self.processes[from].ledger.handle_send(id, vec![object]);
            self.send(from, to, &Message::Ref(loan, object));
            if self.rng.bool() {
                self.drop_hold(from, object);
            }
        }
    }

    /// False while the ref must wait.
    fn introduce(&mut self, from: usize, to: usize, object: ObjectId) -> bool {
        let keeper = self.objects.of(object).keeper;
        let (keeper_id, borrower) = (self.processes[keeper].id, self.processes[to].id);
        let ledger = &mut self.processes[from].ledger;
        let is_introduced = ledger.is_introduced(keeper_id, borrower);
        if !is_introduced && let Some(note) = ledger.introduce(keeper_id, borrower) {
            self.send(from, keeper, &Message::Note(note));
        }
        is_introduced
    }

    pub fn take_ref(&mut self, to: usize, from: usize, loan: Loan, object: ObjectId) {
        let keeper = self.objects.of(object).keeper;
        let (from, refs) = (self.processes[from].id, [(object, self.processes[keeper].id)]);
        self.processes[to].ledger.handle_receive(from, loan, refs);
        self.processes[to].holds.refs.push((object, false));
        self.obey_ledger(to);
        match self.rng.u8(..4) {
            0 => self.pass_ref(to),
            1 => {}
            _ => self.fetch(to),
        }
    }

    pub fn fetch(&mut self, process: usize) {
        let Some(object) = self.pick_ref(process) else { return };
        match self.objects.of(object).keeper {
            keeper if keeper == process => drop(self.look_up(keeper, keeper, object)),
            keeper => self.request(process, keeper, &Message::Fetch(object), Wait::Fetch(object)),
        }
    }

    pub fn serve_fetch(&mut self, keeper: usize, consumer: usize, object: ObjectId) {
        let found = self.look_up(keeper, consumer, object);
        self.send(keeper, consumer, &Message::Fetched(object, found));
    }

    fn look_up(&mut self, keeper: usize, consumer: usize, object: ObjectId) -> Found {
        let is_wanted = self.processes[consumer].is_alive;
        self.tally.late_fetches += u64::from(!is_wanted || self.is_cut_off(keeper));
        let process = &self.processes[keeper];
        if process.holds.stored.contains(&object) {
            return Found::View;
        } else if process.ledger.keeps(object) {
            return Found::Unfinished;
        }
        let origin = (!self.objects.of(object).is_born).then_some(DRIVER);
        let is_at_risk = [keeper, consumer].into_iter().chain(origin).any(|it| self.is_cut_off(it));
        self.check(is_at_risk || !is_wanted, Promise::RightBytes, || {
            format!("{object} is freed while it is held")
        });
        Found::Lost
    }

    pub fn take_fetched(&mut self, to: usize, keeper: usize, object: ObjectId, found: Found) {
        if self.end_wait(to, keeper, Wait::Fetch(object)) && found == Found::View {
            self.tally.fetches += 1;
            let refs = &mut self.processes[to].holds.refs;
            refs.iter_mut().filter(|it| it.0 == object).for_each(|it| it.1 = true);
        }
    }

    pub fn drop_ref(&mut self, process: usize) {
        self.pick_ref(process).into_iter().for_each(|object| self.drop_hold(process, object));
    }

    pub fn drop_refs(&mut self, process: usize) {
        for at in (0..self.processes[process].holds.refs.len()).rev() {
            self.drop_hold(process, self.processes[process].holds.refs[at].0);
        }
    }

    /// A fetch keeps its ref.
    fn drop_hold(&mut self, at: usize, object: ObjectId) {
        let process = &mut self.processes[at];
        if process.waits.iter().any(|(_, wait)| *wait == Wait::Fetch(object)) {
            return;
        }
        let place = process.holds.refs.iter().rposition(|it| it.0 == object).expect("it is held");
        let (_, is_fetched) = process.holds.refs.remove(place);
        process.ledger.handle_drop(object);
        let is_right = !is_fetched || self.objects.of(object).is_intact;
        self.check(is_right, Promise::RightBytes, || format!("a view of {object} has other bytes"));
    }

    pub fn obey_ledger(&mut self, process: usize) {
        while let Some(action) = self.processes[process].ledger.poll_action() {
            match action {
                Action::Send(to, note) => self.send(process, self.index(to), &Message::Note(note)),
                Action::Watch(other) => drop(self.meet(process, self.index(other))),
                Action::Free(object) => {
                    self.processes[process].holds.stored.retain(|other| *other != object);
                    self.reuse(process, object);
                }
                Action::Orphan(_) => {}
            }
        }
    }

    /// It must come before the ledger hears of the death.
    pub fn keep_for_reader(&mut self, keeper: usize, reader: usize) {
        let Process { id, is_alive: true, .. } = self.processes[reader] else { return };
        let process = &mut self.processes[keeper];
        let Holds { stored, departed, .. } = &mut process.holds;
        let held = stored.iter().filter(|&&object| process.ledger.holders(object).contains(&id));
        departed.extend(held.map(|&object| (reader, object)));
    }

    /// The kernel tells each keeper.
    pub fn end_process(&mut self, reader: usize) {
        self.processes[reader].is_alive = false;
        for keeper in 0..self.processes.len() {
            let departed = &mut self.processes[keeper].holds.departed;
            let ended: Vec<_> = departed.extract_if(.., |it| it.0 == reader).collect();
            ended.into_iter().for_each(|(_, object)| self.reuse(keeper, object));
        }
    }

    fn reuse(&mut self, keeper: usize, object: ObjectId) {
        let Holds { stored, departed, .. } = &self.processes[keeper].holds;
        self.objects.of(object).is_intact =
            stored.contains(&object) || departed.iter().any(|it| it.1 == object);
    }
}
