//! Which message a receive takes.

use std::time::Duration;

use stayput::pipeline::{Pipeline, PipelineError};

use super::stage::{Ask, LARGE, LENS, Line, Mail, ok, outcome};
use crate::support::eventually;

pub async fn two_queues_between_one_pair_neither_block_nor_take_from_each_other(line: Line) {
    let ([a, b], pipeline) = line.form(1).await;
    for len in LENS {
        let (forward, backward) =
            (Mail::new("activations", 0, len), Mail::new("gradients", 0, len));
        let waiting = b.recv(&pipeline, Ask::any("gradients"));
        // This fills its queue, and stays there.
        ok(a.send(&pipeline, 1, &forward)).await;
        ok(a.send(&pipeline, 1, &backward)).await;
        assert_eq!(ok(waiting).await, (0, backward));
        assert_eq!(ok(b.recv(&pipeline, Ask::any("activations"))).await, (0, forward));
    }
}

pub async fn micro_batches_that_arrive_as_2_0_1_are_received_as_0_1_2(line: Line) {
    let ([a, b], pipeline) = line.form(3).await;
    for len in LENS {
        for tag in [2, 0, 1] {
            ok(a.send(&pipeline, 1, Mail::new("q", tag, len))).await;
        }
        for tag in [0, 1, 2] {
            let received = ok(b.recv(&pipeline, Ask::tag("q", tag))).await;
            assert_eq!(received, (0, Mail::new("q", tag, len)));
        }
    }
}

pub async fn a_receive_that_finds_nothing_says_so_at_once_or_after_its_timeout(line: Line) {
    let ([a, b], pipeline) = line.form(1).await;
    assert_eq!(ok(b.recv_now(&pipeline, Ask::any("q"))).await, None);
    let mail = Mail::new("q", 1, LARGE);
    ok(a.send(&pipeline, 1, &mail)).await;
    assert_eq!(ok(b.recv_now(&pipeline, Ask::tag("q", 2))).await, None);

    let ask = Ask { timeout: Some(Duration::from_millis(20)), ..Ask::tag("q", 2) };
    let error = outcome(b.recv(&pipeline, ask)).await.unwrap_err();
    assert_eq!(error.to_string(), r#"gave up on message 2 in queue "q" after 20ms"#);

    let mut found = None;
    eventually("the message is there", async || {
        found = ok(b.recv_now(&pipeline, Ask::any("q"))).await;
        found.is_some()
    })
    .await;
    assert_eq!(found, Some((0, mail)));
}

pub async fn a_receive_that_names_no_source_takes_from_any(line: Line) {
    let (stages, pipeline) = line.form::<3>(2).await;
    let mail = |rank: usize| Mail::new("q", rank as u64, LARGE);
    // The last is the receiver's own.
    for rank in [1, 0, 2] {
        let waiting = stages[2].recv(&pipeline, Ask::any("q"));
        ok(stages[rank].send(&pipeline, 2, mail(rank))).await;
        assert_eq!(ok(waiting).await, (rank, mail(rank)));
    }
    for rank in [0, 1] {
        ok(stages[rank].send(&pipeline, 2, mail(rank))).await;
    }
    for rank in [1, 0] {
        assert_eq!(ok(stages[2].recv(&pipeline, Ask::from("q", rank))).await, (rank, mail(rank)));
    }
}

pub async fn an_unknown_rank_or_a_caller_that_is_no_stage_is_an_error(line: Line) {
    let ([a, b], pipeline) = line.form(1).await;
    let error = outcome(a.send(&pipeline, 2, Mail::new("q", 0, 1))).await.unwrap_err();
    assert!(matches!(error, PipelineError::UnknownRank { rank: 2, size: 2, .. }), "{error}");
    assert_eq!(outcome(a.recv(&pipeline, Ask::from("q", 2))).await, Err(error));

    let error = pipeline.send(0, Mail::new("q", 0, 1).message()).await.unwrap_err();
    assert!(error.to_string().contains("is no stage of the pipeline"), "{error}");
    for (refused, text) in [
        (Pipeline::of([&a, &b]).capacity(0), "1 to 65536 messages, not 0"),
        (Pipeline::of([&a, &a]), "listed twice"),
    ] {
        let error = refused.backend(line.backend).await.unwrap_err();
        assert!(error.to_string().contains(text), "{error}");
    }
}
