//! A member's connection to the registry of its name. If that is lost, it joins the next.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use stayput_actor_core::cluster::this_node;
use stayput_actor_core::{Error, ObjectRef, put, without_deadline};
use stayput_gpu_objects::random_bytes;

use super::protocol::{Joining, Role, Token};
use super::registry::{Registry, RegistryHandle};
use crate::agreement::{MemberId, VersionId};

/// A call that ends with whoever waits for it.
pub(super) struct Attended<T>(pub ObjectRef<T>);

impl<T> Drop for Attended<T> {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

pub(super) struct Joined {
    pub registry: RegistryHandle,
    pub member: MemberId,
    /// How many publishers this registry is known to have lost.
    pub departures: AtomicU64,
    _presence: Attended<()>,
}

pub(super) struct Link {
    pub name: String,
    role: Role,
    token: Token,
    last_number: AtomicU64,
    joined: Mutex<Option<Arc<Joined>>>,
}

impl Link {
    /// `store` is what other readers find through the token. Cancel safe.
    pub async fn open(name: &str, role: Role, store: u64) -> Result<Self, Error> {
        let (name, token, (last_number, joined)) =
            (name.to_owned(), put(store)?, Default::default());
        let link = Self { name, role, token, last_number, joined };
        // Whoever hears that it is open may act on that at once, so the registry must know by then.
        // If that is lost, the next question says so.
        let _ = link.join().await?.registry.catch_up().await;
        Ok(link)
    }

    /// `None` from the loss of the registry until the next question.
    pub fn joined(&self) -> Option<Arc<Joined>> {
        self.joined.lock().clone()
    }

    async fn join(&self) -> Result<Arc<Joined>, Error> {
        if let Some(joined) = self.joined() {
            return Ok(joined);
        }
        let registry =
            Registry::spawn().get_or_create(format!("versions of {}", self.name)).await?;
        let member = MemberId(u64::from_le_bytes(random_bytes()));
        let joining = Joining {
            role: self.role.clone(),
            node: this_node(),
            token: self.token.clone(),
            last_number: self.last_number.load(Ordering::Relaxed),
        };
        let _presence = Attended(without_deadline(|| registry.attend(member, joining)));
        let joined = Arc::new(Joined { registry, member, departures: 0.into(), _presence });
        Ok(self.joined.lock().insert(joined).clone())
    }

    /// So that the numbers of a later registry go on from this one's.
    pub fn note(&self, version: VersionId) {
        self.last_number.fetch_max(version.number, Ordering::Relaxed);
    }

    /// Makes a call that is cancelled if the wait is dropped, unless it `must_run`. Calls must not overlap.
    pub async fn ask<T: DeserializeOwned + 'static>(
        &self,
        must_run: bool,
        call: impl Fn(&Joined) -> ObjectRef<Option<T>>,
    ) -> Result<(T, Arc<Joined>), Error> {
        loop {
            let joined = self.join().await?;
            let answer = call(&joined);
            let _attended = (!must_run).then(|| Attended(answer.clone()));
            match answer.await {
                Ok(Some(answer)) => return Ok((answer, joined)),
                Ok(None) => *self.joined.lock() = None,
                Err(error) => {
                    self.joined.lock().take_if(|_| matches!(error, Error::Died { .. }));
                    return Err(error);
                }
            }
        }
    }
}
