//! The shell around a member's uplink: its ticks, and one connection to the head after another.
//!
//! The head takes the closing of a member's beacon for its exit. So the member is dropped only when
//! its processes are gone.

use std::cell::Cell;
use std::pin::pin;

use futures::future::OptionFuture;
use stayput_gpu_objects::{ProcessId, log};
use stayput_transports::link::Secret;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};

use super::beacon::Beacon;
use super::redial::Redial;
use super::wire::{self, Hello, Reached};
use crate::agent::after;
use crate::config::Config;
use crate::membership::{Dismissal, Down, Frame, FromNode, Up, Uplink};

/// Why a membership has ended, other than by the member's own wish.
pub(super) enum Lost {
    Dismissed(Dismissal),
    /// The head has been away for too long, or has sent garbage.
    GivenUp(String),
}

impl std::fmt::Display for Lost {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Dismissed(why) => why.fmt(f),
            Self::GivenUp(why) => f.write_str(why),
        }
    }
}

pub(super) struct Member<'a> {
    pub config: &'a Config,
    pub secret: &'a Secret,
    pub id: ProcessId,
    pub reached: Reached,
    /// An observer has none, and does not outlast its connection.
    pub beacon: Option<Beacon>,
    /// Whether the head answers nothing now, since it is away or cannot write its store.
    pub is_head_away: watch::Sender<bool>,
}

impl Member<'_> {
    /// Runs until `said` ends. `passed` is called once for each line of output, when it has been
    /// written or there is no connection to wait for.
    pub async fn run<T>(
        &mut self,
        said: &mut mpsc::UnboundedReceiver<T>,
        wrap: impl Fn(T) -> Up,
        mut deliver: impl FnMut(Down),
        passed: impl Fn(),
    ) -> Result<(), Lost> {
        let Self { config, secret, id, .. } = *self;
        let beacon = self.beacon.as_ref();
        let (mut uplink, may_return) = (Uplink::default(), beacon.is_some());
        let unpassed_lines = Cell::new(0_usize);
        let pass = |lines: usize| {
            let lines = lines.min(unpassed_lines.get());
            unpassed_lines.set(unpassed_lines.get() - lines);
            (0..lines).for_each(|_| passed());
        };
        // A fault that a test has asked for keeps it from speaking, hearing and dialling until then.
        let muted_until = Cell::new(Instant::now());
        let mut is_leaving = false;
        loop {
            let (Reached { head, terms, .. }, has_heard) = (&self.reached, Cell::new(false));
            let (mut redial, terms) = (Redial::new(config, secret, *head, *terms), *terms);
            let ((frames, mut outgoing), (arrive, mut arrived)) =
                (mpsc::unbounded_channel(), mpsc::unbounded_channel());
            let written = |frame: &Frame<Up>| {
                pass(matches!(frame, Frame::OutputLine(..)).into());
                let is_silence =
                    matches!(frame, Frame::Letter { message: Up::Node(FromNode::Silent(_)), .. });
                is_silence.then(|| muted_until.get())
            };
            let (heard, received) = (|| has_heard.set(true), |frame| drop(arrive.send(frame)));
            let reached = {
                let stream = &mut self.reached.stream;
                let mut carried =
                    pin!(wire::carry(stream, &mut outgoing, written, heard, received));
                let mut tick = pin!(sleep(terms.tick()));
                let (mut frames, mut is_broken) = (Some(frames), false);
                let mut doubted_until = Instant::now();
                loop {
                    // What is said to a head that is away waits in the uplink, which bounds the output.
                    while let Some(frames) = frames.as_ref().filter(|_| !uplink.is_head_away())
                        && let Some(frame) = uplink.poll_transmit()
                    {
                        let _ = frames.send(frame);
                    }
                    frames.take_if(|_| is_leaving);
                    std::iter::from_fn(|| uplink.poll_delivery()).for_each(&mut deliver);
                    let (is_away, is_muted) =
                        (uplink.is_head_away(), muted_until.get() > Instant::now());
                    if *self.is_head_away.borrow() != uplink.hindrance().is_some() {
                        self.is_head_away.send_replace(uplink.hindrance().is_some());
                        match uplink.hindrance().filter(|_| may_return) {
                            Some(_) if is_away => {
                                log!(WARN, "the head is away; what needs it waits for its return");
                            }
                            Some(why) => log!(WARN, "{why}"),
                            None => {}
                        }
                    }
                    let is_cut = (is_broken && arrived.is_empty()) || is_away;
                    pass(if is_cut { usize::MAX } else { 0 });
                    if is_cut && is_leaving {
                        return Ok(());
                    } else if is_cut && !may_return {
                        return Err(Lost::GivenUp("it is gone".into()));
                    } else if uplink.has_waited(terms.patience_ticks()) {
                        let why = redial.failure.unwrap_or_else(|| "it is silent".to_owned());
                        let waited = terms.head_timeout;
                        return Err(Lost::GivenUp(format!("it was away for {waited:?}: {why}")));
                    }
                    let is_quiet = uplink.is_head_quiet() && arrived.is_empty();
                    // Each direction backs off alone, so to hear the head again is not to be heard.
                    if is_cut || is_quiet {
                        doubted_until = after(terms.detection);
                    } else if is_leaving {
                        doubted_until = Instant::now();
                    }
                    let must_redial = may_return && !is_muted && doubted_until > Instant::now();
                    if !must_redial {
                        redial.call_off();
                    }
                    let at = uplink.position();
                    let hello = || Hello::Return(id, at, beacon.map(|it| it.address));
                    tokio::select! {
                        message = said.recv(), if !is_leaving => match message.map(&wrap) {
                            None => is_leaving = true,
                            Some(Up::Node(FromNode::Silent(time))) => {
                                muted_until.set(after(time));
                                uplink.handle_message(Up::Node(FromNode::Silent(time)));
                                uplink.handle_message(Up::Node(FromNode::Woken));
                            }
                            Some(message) => {
                                let is_line = matches!(message, Up::Node(FromNode::Output(..)));
                                unpassed_lines.set(unpassed_lines.get() + usize::from(is_line));
                                uplink.handle_message(message);
                            }
                        },
                        Some(frame) = arrived.recv(), if !is_muted => {
                            uplink.handle_frame(frame).map_err(Lost::Dismissed)?;
                        }
                        () = sleep_until(muted_until.get()), if is_muted => {}
                        () = &mut tick => {
                            if has_heard.take() && !is_muted {
                                uplink.handle_heard();
                            }
                            let beat = uplink.handle_tick();
                            let _ = frames.as_ref().map(|frames| frames.send(beat));
                            tick.as_mut().reset(after(terms.tick()));
                        }
                        ended = &mut carried, if !is_broken => match ended {
                            Err(cause) if wire::is_garbage(&cause) => {
                                return Err(Lost::GivenUp(cause.to_string()));
                            }
                            _ => (is_broken, frames) = (true, None),
                        },
                        _ = OptionFuture::from(beacon.map(Beacon::answer)), if may_return => {}
                        reached = redial.run(hello, is_away), if must_redial => break reached,
                    }
                }
            };
            pass(usize::MAX);
            uplink.handle_new_connection(reached.terms.run == terms.run);
            self.reached = reached;
            log!(INFO, "reached the head again");
        }
    }
}
