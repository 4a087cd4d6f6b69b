//! Bounded queues.

use std::time::Duration;

use stayput::pipeline::PipelineError;

use super::stage::{Ask, LARGE, LENS, Line, Mail, ok, outcome};
use crate::support::Gate;

pub async fn two_stages_both_send_up_to_the_bound_before_they_receive(line: Line) {
    let ([a, b], pipeline) = line.form(8).await;
    for len in LENS {
        let mails = |first| Vec::from_iter((first..first + 8).map(|tag| Mail::new("q", tag, len)));
        let (at_a, at_b) = (a.exchange(&pipeline, 1, mails(0)), b.exchange(&pipeline, 0, mails(8)));
        assert_eq!((ok(at_a).await, ok(at_b).await), (mails(8), mails(0)));
    }
}

pub async fn a_full_queue_holds_its_sender_up_until_a_message_is_received(line: Line) {
    let ([a, b], pipeline) = line.form(2).await;
    let mail = |tag| Mail::new("q", tag, LARGE);
    for tag in [0, 1] {
        ok(a.send_now(&pipeline, 1, mail(tag))).await;
    }
    let error = outcome(a.send_now(&pipeline, 1, mail(8))).await.unwrap_err();
    assert!(matches!(error, PipelineError::Full { to: 1, capacity: 2, .. }), "{error}");
    let held_up = a.send(&pipeline, 1, mail(2));
    let late = a.send_within(&pipeline, 1, mail(9), Duration::from_millis(20));
    assert!(matches!(outcome(late).await, Err(PipelineError::Timeout { .. })));
    assert!(stayput::wait([held_up.clone()], 1, Some(Duration::ZERO)).await.0.is_empty());

    assert_eq!(ok(b.recv(&pipeline, Ask::any("q"))).await.1, mail(0));
    ok(held_up).await;
    for tag in [1, 2] {
        assert_eq!(ok(b.recv(&pipeline, Ask::any("q"))).await.1, mail(tag));
    }
    assert_eq!(ok(b.recv_now(&pipeline, Ask::any("q"))).await, None);
}

pub async fn a_stage_that_blocks_its_thread_still_has_its_queue_filled(line: Line) {
    let (([a, b], pipeline), gate) = (line.form(1).await, Gate::new());
    let _blocked = b.block(gate.path());
    gate.until_reached().await;
    for tag in 0..3 {
        let sent = a.hand_over(&pipeline, 1, Mail::new("q", tag, LARGE));
        assert_eq!(ok(b.recv(&pipeline, Ask::any("q"))).await.1, Mail::new("q", tag, LARGE));
        ok(sent).await;
    }
}
