//! The control thread's loop: it takes every turn that no helper does, and ends the lane.

use std::pin::pin;
use std::time::Duration;

use stayput_scheduler::{DeathCause, FromHead, ToHead};
use tokio::time::{Instant, sleep_until};

use super::System;
use super::spin::Spinner;
use super::turn::Turn;
use crate::runtime::Runtime;

/// How long a crashed actor's process stays to deliver its last replies.
const CRASH_GRACE: Duration = Duration::from_secs(1);

/// After any work the lane looks at its queue again this soon, so a dropped ref need not wake it.
const LOOK_DELAY: Duration = Duration::from_millis(1);

/// Whether the process is to end once its peers have all that it has sent, and by when in any case.
type Ending = (bool, Option<Instant>);

/// Runs until the process is to end.
pub(super) async fn run(mut system: Box<System>) {
    let (runtime, mesh) = (system.runtime.clone(), system.mesh.clone());
    let mut head = system.head.take_incoming();
    *runtime.turns.system.lock() = Some(system);

    let spinner = Spinner::start(runtime.clone(), mesh.clone());
    let (mut next_look, mut will_look) = (pin!(sleep_until(Instant::now())), true);
    let (mut news, mut worked) = (None, 0);
    loop {
        let has_news = news.is_some();
        let Some((turn, (may_end, deadline))) = take_turn(&runtime, news.take()) else { break };
        if has_news || turn != Turn::Idle {
            spinner.note_work();
        }
        if !will_look && std::mem::replace(&mut worked, runtime.turns.worked()) != worked {
            will_look = true;
            next_look.as_mut().reset(Instant::now() + LOOK_DELAY);
        }
        let has_commands = runtime.promise_look(will_look);
        tokio::select! {
            biased;
            next = head.recv() => match next {
                Some(next) => news = Some(next),
                None => break,
            },
            () = async { sleep_until(deadline.expect("it has crashed")).await },
                if deadline.is_some() => break,
            () = &mut next_look, if will_look && !runtime.turns.is_napping() => will_look = false,
            // A flood must not starve the link, whose tasks share this thread.
            () = tokio::task::yield_now(), if turn == Turn::Unfinished || has_commands => {}
            () = mesh.stirred() => spinner.note_wake(),
            () = runtime.control_woken() => spinner.note_wake(),
            () = mesh.flushed(), if may_end && turn != Turn::Unfinished => break,
        }
        tokio::task::consume_budget().await;
    }
    let system = runtime.turns.system.lock().take();
    system.expect("only this thread takes it").end().await;
}

/// `None` once the lane is to end at once.
fn take_turn(runtime: &Runtime, news: Option<FromHead>) -> Option<(Turn, Ending)> {
    let mut system = runtime.turns.system.lock();
    let system = system.as_mut().filter(|system| !system.shut_down)?;
    let turn = system.take_turn(|system| {
        if let Some(news) = news {
            // A message that has arrived counts for more than the news of its sender's death.
            if let FromHead::Died(process, _) = news {
                system.mesh.read_rings_of(process);
            }
            system.mesh.receive(&mut system.inbox);
            system.handle_messages(usize::MAX);
            system.handle_news(news);
            system.settle();
        }
    });
    (!system.shut_down).then(|| (turn, system.ending()))
}

impl System {
    fn ending(&self) -> Ending {
        match &self.retiring {
            None => (false, None),
            Some((DeathCause::Stopped, _)) => (self.is_unneeded(), None),
            Some((_, since)) => (self.outbox.holds_nothing_back(), Some(*since + CRASH_GRACE)),
        }
    }

    async fn end(mut self) {
        let runtime = self.runtime.clone();
        self.leave_to_readers();
        runtime.close();
        if self.is_broken {
            return;
        }
        runtime.courier.shut_down();
        self.end.cause = self.retiring.map_or(DeathCause::Killed, |(cause, _)| cause);
        runtime.last_words().into_iter().for_each(|words| self.head.send(words));
        self.head.send(ToHead::Exiting(self.end.cause.clone()));
        self.head.close().await;
    }
}
