//! The actor that keeps one name's versions and members. It holds refs, and no tensor passes through it.
//!
//! A method whose result is an `Option` gives `None` to a member that it does not know, which then
//! joins again.

mod board;
mod history;

use std::time::{Duration, Instant};

use board::{Answer, Board, Wait};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use stayput_actor_core::internal::{expiry, keeper_death, keeper_loss};
use stayput_gpu_objects::random_bytes;
use tokio::sync::Notify;

use super::protocol::{Joining, News, Offer, Published, Report, Source, Want};
use crate::agreement::{MemberId, Round, VersionId};
use crate::timeout::within;

/// A reader waits this long for any other to get a batch. That one may be frozen, or only busy.
const RELAY_PATIENCE: Duration = Duration::from_secs(2);
/// A rank waits this long for another to call `fetch`, if that one has called it before.
const RANK_PATIENCE: Duration = Duration::from_secs(10);
const BATCH_SIGNALS: usize = 64;

pub(super) struct Registry {
    board: Mutex<Board>,
    changed: Notify,
    /// By a batch's position, so that the end of one fetch wakes few.
    batch_ended: [Notify; BATCH_SIGNALS],
}

impl Default for Registry {
    fn default() -> Self {
        let board = Mutex::new(Board::new(u64::from_le_bytes(random_bytes())));
        Self { board, changed: Notify::new(), batch_ended: std::array::from_fn(|_| Notify::new()) }
    }
}

struct Presence<'a>(&'a Registry, MemberId);

impl Drop for Presence<'_> {
    fn drop(&mut self) {
        self.0.change(|board| board.leave(self.1));
        self.0.batch_ended.iter().for_each(Notify::notify_waiters);
    }
}

impl Registry {
    fn change<R>(&self, change: impl FnOnce(&mut Board) -> R) -> R {
        let result = change(&mut self.board.lock());
        self.changed.notify_waiters();
        result
    }

    /// `ask` is told whether the reader is still patient.
    async fn answer(&self, ask: impl Fn(&mut Board, bool) -> Option<Answer>) -> Option<News> {
        let mut deadline = None::<Instant>;
        loop {
            let changed = self.changed.notified();
            let answer =
                ask(&mut self.board.lock(), deadline.is_none_or(|it| Instant::now() < it))?;
            let Wait { ranks, is_for_idle } = match answer {
                Ok(news) => {
                    // It may have begun a round that others wait for.
                    self.changed.notify_waiters();
                    return Some(news);
                }
                Err(wait) => wait,
            };
            deadline = is_for_idle.then(|| deadline.unwrap_or(Instant::now() + RANK_PATIENCE));
            let silence = async |(token, error)| match keeper_loss(&token).await {
                stayput_actor_core::Error::Unreachable { .. } => error,
                // Its leaving comes next.
                _ => std::future::pending().await,
            };
            let mut silences = FuturesUnordered::from_iter(ranks.into_iter().map(silence));
            tokio::select! {
                () = changed => {}
                () = expiry(deadline.map(|it| it.saturating_duration_since(Instant::now()))) => {}
                Some(error) = silences.next() => return Some(News::Failed(error)),
            }
        }
    }
}

#[stayput_macros::actor(lane(all, limit = 1_000_000, threads = 1))]
impl Registry {
    /// Counts a member until the keeper of its token dies, or the call is cancelled.
    #[stayput(lane = all)]
    pub(super) async fn attend(&self, member: MemberId, joining: Joining) {
        let token = joining.token.clone();
        self.change(|board| board.join(member, joining));
        let _presence = Presence(self, member);
        keeper_death(&token).await;
    }

    /// Ends once its caller's earlier calls have begun.
    #[stayput(lane = all)]
    pub(super) fn catch_up(&self) {}

    #[stayput(lane = all)]
    pub(super) fn publish(&self, member: MemberId, offer: Offer) -> Option<Published> {
        self.change(|board| board.publish(member, offer))
    }

    #[stayput(lane = all)]
    pub(super) fn report(&self, member: MemberId, report: Report) {
        self.change(|board| board.report(member, report, false));
    }

    #[stayput(lane = all)]
    pub(super) fn fail(&self, member: MemberId, round: Round, cause: String) {
        self.change(|board| board.fail(member, round, cause));
    }

    #[stayput(lane = all)]
    pub(super) async fn news(
        &self,
        member: MemberId,
        report: Report,
        after: Option<Option<VersionId>>,
    ) -> Option<News> {
        self.change(|board| board.report(member, report, false));
        self.answer(|board, _| board.news(member, after)).await
    }

    #[stayput(lane = all)]
    pub(super) async fn turn(
        &self,
        member: MemberId,
        report: Report,
        begins: bool,
    ) -> Option<News> {
        self.change(|board| board.report(member, report, begins));
        self.answer(|board, is_patient| board.turn(member, is_patient)).await
    }

    #[stayput(lane = all)]
    pub(super) async fn source(
        &self,
        member: MemberId,
        want: Want,
        avoided: Vec<MemberId>,
    ) -> Source {
        let mut is_patient = true;
        loop {
            let ended = self.batch_ended[want.batch % BATCH_SIGNALS].notified();
            if let Some(source) = self.board.lock().source(member, want, &avoided, is_patient) {
                return source;
            }
            is_patient = within(Some(RELAY_PATIENCE), ended).await.is_some();
        }
    }

    #[stayput(lane = all)]
    pub(super) fn end_batch(&self, member: MemberId, want: Want, has_it: bool) {
        self.board.lock().end_batch(member, want, has_it);
        self.batch_ended[want.batch % BATCH_SIGNALS].notify_waiters();
    }
}
