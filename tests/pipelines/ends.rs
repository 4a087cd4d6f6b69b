//! Deaths, closing and dropping.

use rustix::process::Signal;
use stayput::chaos::Process;
use stayput::pipeline::{Pipeline, PipelineError};

use super::stage::{Ask, LARGE, Line, Mail, Stage, ok, outcome};
use crate::support::{signal, stats, until_empty, until_gone, until_stats};

pub async fn a_dead_stage_is_an_error_at_both_its_neighbours(line: Line) {
    let [first, last] = line.stages().await;
    for end in ["signal", "panic", "stop", "kill of a packed actor"] {
        let [mut middle] = line.stages().await;
        if end.contains("packed") {
            middle = Stage::spawn().beside(&middle).await.unwrap();
        }
        let forming = Pipeline::of([&first, &middle, &last]);
        let pipeline = forming.backend(line.backend).capacity(1).await.unwrap();
        let mail = Mail::new("q", 0, LARGE);
        let sends = [first.hand_over(&pipeline, 1, &mail), first.send(&pipeline, 1, &mail)];
        let receives = [Ask::from("q", 1), Ask::any("q")].map(|ask| last.recv(&pipeline, ask));
        first.flush().await.unwrap();
        last.flush().await.unwrap();
        match end {
            "signal" => signal(stats(&middle).await.pid, Signal::KILL),
            "panic" => drop(middle.panic()),
            "stop" => stayput::stop(&middle).await,
            _ => stayput::kill(&middle).await,
        }

        let mut errors = Vec::new();
        for send in sends {
            errors.push(outcome(send).await.unwrap_err());
        }
        for receive in receives {
            errors.push(outcome(receive).await.unwrap_err());
        }
        errors.push(outcome(first.send_now(&pipeline, 1, &mail)).await.unwrap_err());
        errors.push(outcome(last.recv_now(&pipeline, Ask::any("q"))).await.unwrap_err());
        for error in errors {
            assert!(matches!(error, PipelineError::Died { rank: 1, .. }), "{end}: {error}");
        }
    }
    until_empty(&first).await;
}

pub async fn a_restarted_stage_joins_a_new_pipeline(line: Line) {
    let ([a], b) = (line.stages().await, line.spawn().max_restarts(1).await.unwrap());
    for is_last in [false, true] {
        let pipeline = Pipeline::of([&a, &b]).backend(line.backend).await.unwrap();
        ok(a.send(&pipeline, 1, Mail::new("q", 0, LARGE))).await;
        assert_eq!(ok(b.recv(&pipeline, Ask::any("q"))).await, (0, Mail::new("q", 0, LARGE)));
        let waiting = a.recv(&pipeline, Ask::any("q"));
        match is_last {
            false => Process::of(&b).crash().await.unwrap(),
            true => stayput::stop(&b).await,
        }
        let error = outcome(waiting).await.unwrap_err();
        assert!(matches!(error, PipelineError::Died { rank: 1, .. }), "{error}");
    }
}

pub async fn closing_fails_what_waits(line: Line) {
    let ([a, b], pipeline) = line.form(1).await;
    let sent = a.hand_over(&pipeline, 1, Mail::new("q", 0, LARGE));
    let waiting = b.recv(&pipeline, Ask::any("other"));
    a.flush().await.unwrap();
    b.flush().await.unwrap();
    pipeline.close().await;
    assert_eq!(outcome(sent).await, Err(PipelineError::Closed));
    assert_eq!(outcome(waiting).await, Err(PipelineError::Closed));
    let later = a.send(&pipeline, 1, Mail::new("q", 1, 1));
    assert_eq!(outcome(later).await, Err(PipelineError::Closed));
    until_stats(&a, |stats| (stats.groups, stats.pinned_bytes) == (0, 0)).await;
}

pub async fn dropping_a_pipeline_frees_what_was_never_received_and_its_stages(line: Line) {
    let ([a, b], pipeline) = line.form(2).await;
    ok(a.send(&pipeline, 1, Mail::new("q", 0, LARGE))).await;
    ok(b.send(&pipeline, 0, Mail::new("q", 0, LARGE))).await;
    let pid = stats(&b).await.pid;
    drop((b, pipeline));
    until_gone(pid).await;
    until_stats(&a, |stats| (stats.groups, stats.host_used_bytes) == (0, 0)).await;
    until_empty(&a).await;
}
