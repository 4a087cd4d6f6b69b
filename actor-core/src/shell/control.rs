//! The control thread's loop: it takes every turn that no helper does, and ends the lane.

use std::pin::pin;
use std::time::Duration;

use stayput_scheduler::FromHead;
use stayput_transports::link::Mesh;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep_until};

use super::runtime::Runtime;
use super::system::Cue;
use super::turns::{Spinner, Standing, Turn};
use crate::proto::message::Message;

/// After any work the lane looks at its queue again this soon, so a dropped ref need not wake it.
const LOOK_DELAY: Duration = Duration::from_millis(1);

/// Runs until the process is to end. The lane's clock began at `start`.
pub(super) async fn run(
    runtime: Runtime,
    mesh: Mesh<Message>,
    mut head: UnboundedReceiver<FromHead>,
    start: Instant,
) {
    let spinner = Spinner::start(runtime.clone(), mesh.clone());
    let (mut next_look, mut will_look) = (pin!(sleep_until(start)), true);
    let (mut ringing, mut cue, mut worked) = (pin!(sleep_until(start)), None, 0);
    loop {
        let has_news = matches!(cue, Some(Cue::News(_)));
        let Some(Standing { turn, alarm, may_end }) = runtime.take_turn(cue.take()) else { break };
        if has_news || turn != Turn::Idle {
            spinner.note_work();
        }
        if !will_look && std::mem::replace(&mut worked, runtime.turns.worked()) != worked {
            will_look = true;
            next_look.as_mut().reset(Instant::now() + LOOK_DELAY);
        }
        let alarm = alarm.and_then(|alarm| start.checked_add(alarm));
        if let Some(alarm) = alarm.filter(|&alarm| alarm != ringing.deadline()) {
            ringing.as_mut().reset(alarm);
        }
        let has_commands = runtime.promise_look(will_look);
        tokio::select! {
            biased;
            next = head.recv() => match next {
                Some(next) => cue = Some(Cue::News(next)),
                None => break,
            },
            () = &mut ringing, if alarm.is_some() => cue = Some(Cue::Alarm),
            () = &mut next_look, if will_look && !runtime.turns.is_napping() => will_look = false,
            // A flood must not starve the link, whose tasks share this thread.
            () = tokio::task::yield_now(), if turn == Turn::Unfinished || has_commands => {}
            () = mesh.stirred() => spinner.note_wake(),
            () = runtime.control_woken() => spinner.note_wake(),
            () = mesh.flushed(), if may_end && turn != Turn::Unfinished => break,
        }
        tokio::task::consume_budget().await;
    }
    let mut system = runtime.turns.take_system().expect("only this thread takes it");
    if let Some(closing) = system.close() {
        closing.await;
    }
}
