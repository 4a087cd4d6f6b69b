//! The shell around a member's tether: its ticks, and one connection to the head after another.
//!
//! The head takes a closed connection for its member's exit. So one is let go only when another has
//! taken its place, and the last is handed back, to be closed when the member's processes are gone.

use std::cell::Cell;
use std::pin::pin;
use std::time::Duration;

use futures::future::{BoxFuture, OptionFuture};
use stayput_gpu_objects::ProcessId;
use stayput_transports::link::Secret;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};

use super::wire::{self, Failure, Hello, Stream, Terms, Welcome};
use crate::agent::after;
use crate::config::Config;
use crate::membership::{Dismissal, Down, Frame, FromNode, Position, Tether, Up};

const REDIAL_DELAY: Duration = Duration::from_millis(250);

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
    pub stream: Stream,
    pub terms: Terms,
    /// Whether it outlasts its connection. An observer does not.
    pub may_return: bool,
    pub is_head_away: watch::Sender<bool>,
}

type Return = Result<(Stream, Terms), Failure>;

impl Member<'_> {
    /// Runs until `said` ends. `passed` is called once for each line of output, written or dropped.
    pub async fn run<T>(
        &mut self,
        said: &mut mpsc::UnboundedReceiver<T>,
        wrap: impl Fn(T) -> Up,
        mut deliver: impl FnMut(Down),
        passed: impl Fn(),
    ) -> Result<(), Lost> {
        let Self { config, secret, id, may_return, .. } = *self;
        let mut tether = Tether::default();
        // A fault that a test has asked for keeps it from speaking, hearing and dialling until then.
        let muted_until = Cell::new(Instant::now());
        loop {
            let (terms, has_heard) = (self.terms, Cell::new(false));
            let ((frames, mut outgoing), (arrive, mut arrived)) =
                (mpsc::unbounded_channel(), mpsc::unbounded_channel());
            let written = |frame: &Frame<Up>| {
                if let Frame::Aside(_) = frame {
                    passed();
                }
                let is_silence =
                    matches!(frame, Frame::Letter { message: Up::Node(FromNode::Silent(_)), .. });
                is_silence.then(|| muted_until.get())
            };
            let (heard, received) = (|| has_heard.set(true), |frame| drop(arrive.send(frame)));
            let returned = {
                let mut carried =
                    pin!(wire::carry(&mut self.stream, &mut outgoing, written, heard, received));
                let mut tick = pin!(sleep(terms.tick()));
                let (mut frames, mut dial) = (Some(frames), None::<BoxFuture<'_, Return>>);
                let (mut failure, mut is_broken, mut is_leaving) = (None, false, false);
                loop {
                    while let Some((frames, frame)) = frames.as_ref().zip(tether.poll_transmit()) {
                        let _ = frames.send(frame);
                    }
                    std::iter::from_fn(|| tether.poll_delivery()).for_each(&mut deliver);
                    let (is_away, is_muted) =
                        (tether.is_head_away(), muted_until.get() > Instant::now());
                    if *self.is_head_away.borrow() != is_away {
                        self.is_head_away.send_replace(is_away);
                        if is_away && may_return {
                            log!("the head is away; what needs it waits for its return");
                        }
                    }
                    let is_cut = (is_broken && arrived.is_empty()) || is_away;
                    if is_cut && is_leaving {
                        return Ok(());
                    } else if is_cut && !may_return {
                        return Err(Lost::GivenUp("it is gone".into()));
                    } else if tether.has_waited(terms.patience_ticks()) {
                        let why = failure.unwrap_or_else(|| "it is silent".to_owned());
                        let waited = terms.head_timeout;
                        return Err(Lost::GivenUp(format!("it was away for {waited:?}: {why}")));
                    } else if is_cut && dial.is_none() && !is_muted {
                        let delay = failure.as_ref().map(|_| REDIAL_DELAY.min(terms.tick()));
                        dial = Some(Box::pin(redial(config, secret, id, tether.position(), delay)));
                    }
                    tokio::select! {
                        message = said.recv(), if !is_leaving => match message.map(&wrap) {
                            None => (is_leaving, frames) = (true, None),
                            Some(line @ Up::Node(FromNode::Output(..))) => match &frames {
                                Some(frames) if !is_cut => drop(frames.send(Frame::Aside(line))),
                                _ => passed(),
                            },
                            Some(Up::Node(FromNode::Silent(time))) => {
                                muted_until.set(after(time));
                                tether.handle_message(Up::Node(FromNode::Silent(time)));
                                tether.handle_message(Up::Node(FromNode::Woken));
                            }
                            Some(message) => tether.handle_message(message),
                        },
                        Some(frame) = arrived.recv(), if !is_muted => {
                            tether.handle_frame(frame).map_err(Lost::Dismissed)?;
                        }
                        () = sleep_until(muted_until.get()), if is_muted => {}
                        () = &mut tick => {
                            if has_heard.take() && !is_muted {
                                tether.handle_heard();
                            }
                            let beat = tether.handle_tick();
                            let _ = frames.as_ref().map(|frames| frames.send(beat));
                            tick.as_mut().reset(after(terms.tick()));
                        }
                        ended = &mut carried, if !is_broken => match ended {
                            Err(cause) if wire::is_garbage(&cause) => {
                                return Err(Lost::GivenUp(cause.to_string()));
                            }
                            _ => (is_broken, frames) = (true, None),
                        },
                        Some(dialled) = OptionFuture::from(dial.as_mut()) => match dialled {
                            Ok(returned) => break returned,
                            Err(cause) => (dial, failure) = (None, Some(cause.into())),
                        },
                    }
                }
            };
            while let Ok(unwritten) = outgoing.try_recv() {
                written(&unwritten);
            }
            (self.stream, self.terms) = returned;
            tether.handle_new_connection();
            log!("reached the head again");
        }
    }
}

async fn redial(
    config: &Config,
    secret: &Secret,
    id: ProcessId,
    at: Position,
    delay: Option<Duration>,
) -> Return {
    OptionFuture::from(delay.map(sleep)).await;
    let (mut stream, _) = wire::dial(config, secret).await?;
    let Welcome::Joined(_, terms) = wire::introduce(&mut stream, &Hello::Return(id, at)).await?
    else {
        return Err(Failure::Refused("the head did not welcome this member".into()));
    };
    // From this frame on, the head takes the connection's end for an exit.
    wire::write(&mut stream, &Frame::<Up>::Beat { ack: 0 }).await?;
    Ok((stream, terms))
}
