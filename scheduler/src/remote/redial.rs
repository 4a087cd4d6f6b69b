//! A member's attempts at a new connection to the head.
//!
//! One that an outage has caught backs off as any TCP connection does. So a fresh one starts every
//! moment, the earlier ones go on, and the first to be welcomed wins.

use std::cell::Cell;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;
use stayput_transports::link::Secret;
use tokio::time::{Instant, sleep_until};

use super::wire::{self, Failure, Hello, Reached, Terms, Welcome};
use crate::StartError;
use crate::agent::after;
use crate::config::Config;

/// The longest time between two attempts, unless one is getting somewhere.
const PERIOD: Duration = Duration::from_millis(250);
/// For how many ticks one that the head's machine has taken is left alone. The head may be busy.
const HANDSHAKE_TICKS: u32 = 3;
/// The others go where the head last was, so that they need no name server.
const LOOKUP_EVERY: u32 = 4;

type Attempt = Result<Option<Reached>, Failure>;

pub(super) struct Redial<'a> {
    config: &'a Config,
    secret: &'a Secret,
    head: SocketAddr,
    terms: Terms,
    attempts: FuturesUnordered<LocalBoxFuture<'a, Attempt>>,
    started: u32,
    next: Instant,
    progress: Rc<Progress>,
    /// Why the last one failed.
    pub failure: Option<String>,
}

#[derive(Default)]
struct Progress {
    connected: Cell<Option<Instant>>,
    /// The head takes the last connection that greets it, so two must not do that together.
    greeted: Cell<Option<Instant>>,
}

impl<'a> Redial<'a> {
    pub fn new(config: &'a Config, secret: &'a Secret, head: SocketAddr, terms: Terms) -> Self {
        let (attempts, started, progress, failure) = Default::default();
        let next = Instant::now();
        Self { config, secret, head, terms, attempts, started, next, progress, failure }
    }

    /// The old connection works after all.
    pub fn call_off(&mut self) {
        if !self.attempts.is_empty() {
            (self.attempts, self.progress) = Default::default();
        }
    }

    /// Cancel safe. While the head is away nothing hangs on a moment, and fewer attempts are made.
    pub async fn run(&mut self, hello: impl Fn() -> Hello, is_away: bool) -> Reached {
        let period = PERIOD.min(self.terms.tick());
        loop {
            let handshake = self.terms.tick() * HANDSHAKE_TICKS;
            let spared = self.progress.connected.get().map(|at| at + handshake);
            let mut due = spared.map_or(self.next, |spared| spared.max(self.next));
            if is_away && !self.attempts.is_empty() {
                due += self.terms.detection / 2;
            }
            if due <= Instant::now() {
                self.start(hello(), is_away);
                self.next = after(period);
                continue;
            }
            tokio::select! {
                () = sleep_until(due) => {}
                Some(ended) = self.attempts.next() => match ended {
                    Ok(Some(returned)) => return returned,
                    Ok(None) => {}
                    Err(cause) => self.failure = Some(StartError::from(cause).into()),
                },
            }
            if self.attempts.is_empty() {
                self.progress = Rc::default();
            }
        }
    }

    fn start(&mut self, hello: Hello, is_away: bool) {
        self.started += 1;
        let known =
            Some(self.head).filter(|_| !is_away && !self.started.is_multiple_of(LOOKUP_EVERY));
        let (config, secret, progress) = (self.config, self.secret, self.progress.clone());
        let tick = self.terms.tick();
        self.attempts.push(Box::pin(async move {
            let (socket, address) = wire::connect(config, known).await?;
            // At the end of an outage many get through together, and would hold each other up.
            if progress.connected.get().is_some_and(|at| at.elapsed() < tick * HANDSHAKE_TICKS) {
                return Ok(None);
            }
            progress.connected.set(Some(Instant::now()));
            let mut stream = wire::greet(socket, address, secret).await?;
            if progress.greeted.get().is_some_and(|at| at.elapsed() < tick) {
                return Ok(None);
            }
            progress.greeted.set(Some(Instant::now()));
            match wire::introduce(&mut stream, &hello).await? {
                Welcome::Joined(_, terms) => Ok(Some(Reached { stream, head: address, terms })),
                _ => Err(Failure::Refused("the head did not welcome this member".into())),
            }
        }));
    }
}
