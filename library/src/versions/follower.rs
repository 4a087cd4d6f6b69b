//! What readers and replicas share: asking the registry for a version, and fetching it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;
use stayput_actor_core::internal::can_map_from;
use stayput_actor_core::{Error, ObjectRef};

use super::error::{Result, VersionError};
use super::link::{Joined, Link};
use super::protocol::{Edition, News, Packed, Report, Role};
use super::store::{Held, Shelf, Store};
use super::taking::{Landing, Taking};
use crate::agreement::Standing;
use crate::reshard::{Buffers, Layout, Schedule, Transfer, Writes};

pub(super) struct Follower {
    pub link: Link,
    pub store: Arc<Store>,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    /// With its fingerprint.
    layout: Option<(u64, Arc<Layout>)>,
    is_near: bool,
}

/// A version that has been fetched.
pub(super) struct Update {
    /// What the buffers hold once the writes are made.
    pub held: Held,
    pub writes: Writes,
}

impl Follower {
    pub async fn open(name: &str, role: Role, buffers: Buffers) -> Result<Self, Error> {
        let store = Store::new(buffers);
        Ok(Self { link: Link::open(name, role, store.id).await?, store, known: Mutex::default() })
    }

    pub fn report(&self, joined: &Joined, standing: Standing) -> Report {
        let (known, content) = (self.known.lock(), self.store.content.lock());
        Report {
            standing,
            holds: content.held.as_ref().map(|held| held.version),
            lends: content.held.as_ref().filter(|it| !it.is_edited).map(|it| it.schedule.key),
            is_near: known.is_near,
            layout: known.layout.as_ref().map(|layout| layout.0),
            departures: joined.departures.load(Ordering::Relaxed),
        }
    }

    /// Tells the registry what has changed here, and does not wait.
    pub fn tell(&self, standing: Standing) {
        if let Some(joined) = self.link.joined() {
            drop(joined.registry.report(joined.member, self.report(&joined, standing)));
        }
    }

    /// The registry's answer, unless that is an error.
    pub async fn ask(
        &self,
        call: impl Fn(&Joined) -> ObjectRef<Option<News>>,
    ) -> Result<(News, Arc<Joined>)> {
        let (mut news, joined) = self.link.ask(false, call).await?;
        match &mut news {
            News::Failed(error) => return Err(error.clone()),
            News::Departures(departures) => {
                joined.departures.store(*departures, Ordering::Relaxed);
                return Err(VersionError::PublisherGone { name: self.link.name.clone() });
            }
            News::Edition(edition, _) => {
                self.link.note(edition.id);
                if let Some((fingerprint, Packed(layout))) = edition.layout.take() {
                    self.known.lock().layout = Some((fingerprint, layout));
                }
            }
            News::Agreed(_) | News::Nothing => {}
        }
        Ok((news, joined))
    }

    /// That of the last edition, with its fingerprint.
    pub fn layout(&self) -> (u64, Arc<Layout>) {
        self.known.lock().layout.clone().expect("it came with the first edition")
    }

    /// Fetches what an edition has that the buffers lack. Nothing else may write to them meanwhile.
    pub async fn take(
        &self,
        joined: &Joined,
        edition: &Edition,
        schedule: Arc<Schedule>,
        landing: Landing,
    ) -> Result<Update> {
        let (version, layout) = (edition.id, self.layout().1);
        let buffers = self.store.buffers.read().await;
        let (held, base) = {
            let mut content = self.store.content.lock();
            let held = if landing == Landing::InPlace {
                content.held.take()
            } else {
                content.held.clone()
            };
            let base =
                edition.base.filter(|base| held.as_ref().is_some_and(|it| it.version == *base));
            let (schedule, (changes, landed)) = (schedule.clone(), Default::default());
            content.shelf = Some(Shelf { version, base, schedule, changes, landed });
            (held, base)
        };
        let current =
            held.as_ref().filter(|it| !it.is_edited && it.version.origin == version.origin);
        let names = Vec::from_iter(layout.tensors.keys());
        let is_due = Vec::from_iter(schedule.steps.iter().map(|step| {
            let written =
                names.binary_search(&&step.source).ok().and_then(|at| edition.written.get(at));
            let has_it = current.zip(written).is_some_and(|(held, &written)| {
                written <= held.version.number && held.version.number <= version.number
            });
            !(has_it && buffers.contains_key(&step.spot.buffer))
        }));
        let devices =
            buffers.iter().map(|(name, buffer)| (name.clone(), buffer.device())).collect();
        drop(buffers);

        let (store, (staged, avoided)) = (&*self.store, Default::default());
        let ends = Taking {
            joined,
            store,
            edition,
            schedule: &schedule,
            base,
            landing,
            devices,
            staged,
            avoided,
        };
        let old_scales = held.as_ref().map_or(&[][..], |held| &held.scales);
        let taken =
            Transfer { schedule: &schedule, is_due: &is_due, old_scales, ends: &ends }.run().await;
        let writes = ends.staged.into_inner();
        // What a failed fetch has brought is of no use, and may be what has filled the memory.
        let scales = Arc::new(taken.inspect_err(|_| store.content.lock().shelf = None)?);
        let read = schedule.batches.iter().map(|batch| &edition.holders[batch.holder].pieces);
        let is_near = read.into_iter().all(can_map_from);
        self.known.lock().is_near = is_near;
        Ok(Update { held: Held { version, schedule, scales, is_edited: false }, writes })
    }
}
