//! The actor that keeps one name's latest version. It holds refs, and no tensor passes through it.

use serde::{Deserialize, Serialize};
use stayput_actor_core::ObjectRef;
use stayput_actor_core::internal::keeper_death;
use stayput_gpu_objects::{Skeleton, Tensor};
use tokio::sync::watch;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Edition {
    pub number: u64,
    pub skeleton: Skeleton,
    pub tensors: Vec<ObjectRef<Tensor>>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum News {
    Edition(Edition),
    /// There is no publisher, and so many have gone.
    Departures(u64),
}

#[derive(Default)]
struct State {
    latest: Option<Edition>,
    publishers: usize,
    departures: u64,
}

#[derive(Default)]
pub(super) struct Registry(watch::Sender<State>);

struct Presence<'a>(&'a Registry);

impl Drop for Presence<'_> {
    fn drop(&mut self) {
        self.0.0.send_modify(|state| {
            state.publishers -= 1;
            state.departures += 1;
        });
    }
}

#[stayput_macros::actor(lane(all, limit = 1_000_000, threads = 1))]
impl Registry {
    /// Counts a publisher until the keeper of `token` dies, or the call is cancelled.
    #[stayput(lane = all)]
    pub(super) async fn attend(&self, token: ObjectRef<()>) {
        self.0.send_modify(|state| state.publishers += 1);
        let _presence = Presence(self);
        keeper_death(&token).await;
    }

    #[stayput(lane = all)]
    pub(super) fn publish(&self, edition: Edition) -> u64 {
        let number = self.0.borrow().latest.as_ref().map_or(0, |latest| latest.number) + 1;
        self.0.send_modify(|state| state.latest = Some(Edition { number, ..edition }));
        number
    }

    #[stayput(lane = all)]
    pub(super) fn latest(&self) -> Option<Edition> {
        self.0.borrow().latest.clone()
    }

    #[stayput(lane = all)]
    pub(super) async fn news(&self, after: u64, departures: u64) -> News {
        let mut changes = self.0.subscribe();
        loop {
            match &*changes.borrow_and_update() {
                State { latest: Some(latest), .. } if latest.number > after => {
                    return News::Edition(latest.clone());
                }
                &State { publishers: 0, departures: now, .. } if now > departures => {
                    return News::Departures(now);
                }
                _ => {}
            }
            changes.changed().await.expect("the registry outlives its calls");
        }
    }
}
