//! A call to an actor of this process, from its arrival until it has a result.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use stayput_gpu_objects::{Envelope, ObjectId};

use super::inputs::Inputs;
use crate::proto::message::Lineage;
use crate::proto::spec::Method;
use crate::shell::calls::Source;
use crate::shell::hosting::{Admitted, Caller};
use crate::shell::slot::Slot;
use crate::{Error, Result};

pub(super) struct Job {
    pub object: ObjectId,
    pub caller: Caller,
    pub method: Method,
    pub lineage: Option<Lineage>,
    pub deadline: Option<Deadline>,
    arguments: Vec<Source>,
    /// What sizes or fetches its arguments, and so holds them. It ends with the job.
    pub preparing: Cell<Option<async_task::Task<()>>>,
    /// The values of its objects, whose slots may let go of them.
    pub fetched: Cell<Vec<Arc<Envelope>>>,
}

#[derive(Clone, Copy)]
pub(super) struct Deadline {
    pub at: Instant,
    /// The time that was left when the call was sent.
    given: Duration,
}

impl Job {
    pub fn new(call: Admitted) -> Self {
        let Admitted { object, caller, method, lineage, time_left, arguments, .. } = call;
        let deadline = |given| Some(Deadline { at: Instant::now().checked_add(given)?, given });
        let (deadline, (preparing, fetched)) = (time_left.and_then(deadline), Default::default());
        Self { object, caller, method, lineage, deadline, arguments, preparing, fetched }
    }

    pub fn objects(&self) -> impl Iterator<Item = &Arc<Slot>> {
        self.arguments.iter().filter_map(Source::slot)
    }

    pub fn inputs(&mut self) -> Inputs {
        Inputs::new(std::mem::take(&mut self.arguments), self.fetched.take())
    }

    /// Fails if it is not to start. Word of its deadline's end may still be on the way.
    pub fn check_wanted(&self, is_cancelled: bool) -> Result<()> {
        match is_cancelled {
            true => Err(Error::cancelled(self.object)),
            false => self.overdue().map_or(Ok(()), Err),
        }
    }

    pub fn overdue(&self) -> Option<Error> {
        let deadline = self.deadline.filter(|deadline| deadline.at <= Instant::now())?.given;
        Some(Error::Deadline { object: self.object, deadline })
    }
}
