//! Headers, and the tensors that follow them.

use rustix::process::Signal;
use stayput::pipeline::PipelineError;
use stayput::prelude::*;

use super::stage::{Ask, LARGE, LENS, Line, Mail, ok, outcome};
use crate::collectives::rank::ramp;
use crate::support::{freeze, signal, stats};

pub async fn a_large_header_and_a_message_with_no_tensors_both_arrive(line: Line) {
    let ([a, b], pipeline) = line.form(1).await;
    let empty = Tensor::zeros(DType::I64, &[0, 3]).unwrap();
    let odd = vec![Tensor::full(&[3], 7u8).unwrap(), empty, Tensor::full(&[], 0.5f64).unwrap()];
    for tensors in [vec![], odd.clone(), [odd, vec![ramp(LARGE, 1); 2]].concat()] {
        for text_bytes in [0, 2000, 500_000] {
            let text = Some("a".repeat(text_bytes));
            let mail = Mail { text, tensors: tensors.clone(), ..Mail::new("q", 0, 1) };
            ok(a.send(&pipeline, 1, &mail)).await;
            assert!(ok(b.recv(&pipeline, Ask::any("q"))).await == (0, mail));
        }
    }
}

pub async fn tensors_of_any_layout_arrive_contiguous_on_the_input_device(line: Line) {
    let ([a, b], pipeline) = line.form(2).await;
    for side in [4, 60] {
        let matrix = Tensor::from_fn(&[side, side], |i| i as f32).unwrap();
        let broadcast = matrix.slice(0, ..1).unwrap().broadcast_to(matrix.shape());
        let expected =
            [matrix.transpose(0, 1), matrix.slice(1, 1..3), broadcast].map(Result::unwrap);
        a.send_views(&pipeline, 1, &matrix).await.unwrap();
        assert_eq!(ok(b.recv(&pipeline, Ask::any("views"))).await.1.tensors, expected);
        a.send_views(&pipeline, 1, &matrix).await.unwrap();
        assert_eq!(b.recv_on_host(&pipeline, Ask::any("views")).await.unwrap(), expected);
    }
}

pub async fn the_header_comes_first_and_the_tensors_when_they_are_asked_for(line: Line) {
    let ([a, b], pipeline) = line.form(1).await;
    let mail = Mail::new("q", 0, LARGE);
    ok(a.send(&pipeline, 1, &mail)).await;
    assert_eq!(b.recv_in_steps(&pipeline, Ask::any("q")).await, Ok((vec![vec![LARGE]], 0, mail)));

    // One whose tensors are never asked for gives its room back too.
    for tag in [1, 2] {
        let sent = a.hand_over(&pipeline, 1, Mail::new("q", tag, LARGE));
        assert_eq!(ok(b.drop_after_header(&pipeline, Ask::any("q"))).await, tag);
        ok(sent).await;
    }
}

pub async fn messages_with_no_header_reuse_the_receivers_buffers(line: Line) {
    let ([a, b], pipeline) = line.form(2).await;
    for len in LENS {
        let received = b.refill(&pipeline, Ask::any("q"), len, 5);
        let mut expected = Vec::new();
        for tag in 0..5 {
            let mail = Mail::new("q", tag, len);
            expected.push((tag, mail.tensors[0].clone()));
            ok(a.send(&pipeline, 1, if tag == 0 { mail } else { mail.bare() })).await;
        }
        assert_eq!(ok(received).await, expected);
    }
}

pub async fn with_no_header_changed_shapes_are_an_error_and_the_message_stays(line: Line) {
    let ([a, b], pipeline) = line.form(1).await;
    for len in LENS {
        let mail = Mail::new("q", 7, len).bare();
        ok(a.send(&pipeline, 1, &mail)).await;
        let error = outcome(b.refill(&pipeline, Ask::any("q"), len + 1, 1)).await.unwrap_err();
        assert!(matches!(error, PipelineError::Shapes { from: 0, tag: 7, .. }), "{error}");
        let error = outcome(b.recv(&pipeline, Ask::any("q"))).await.unwrap_err();
        assert!(error.to_string().ends_with("has no header; use into_buffers()"), "{error}");
        let received = ok(b.refill(&pipeline, Ask::any("q"), len, 1)).await;
        assert_eq!(received, [(7, mail.tensors[0].clone())]);
    }
}

pub async fn a_receive_that_is_dropped_while_tensors_move_loses_no_message(line: Line) {
    let ([a, b], pipeline) = line.form(3).await;
    let mails = [0, 1, 2].map(|tag| Mail::new("q", tag, LARGE));
    for mail in &mails {
        ok(a.send(&pipeline, 1, mail)).await;
    }
    // Once this has come, so have the headers before it. No tensor can move while `a` is frozen.
    ok(a.send(&pipeline, 1, Mail::new("last", 0, 1))).await;
    ok(b.recv(&pipeline, Ask::any("last"))).await;
    let pid = stats(&a).await.pid;
    freeze(pid).await;
    b.give_up_twice(&pipeline, Ask::any("q")).await.unwrap();
    signal(pid, Signal::CONT);
    for mail in mails {
        assert!(ok(b.recv(&pipeline, Ask::any("q"))).await == (0, mail));
    }
}

pub async fn a_message_past_a_limit_is_refused(line: Line) {
    let ([a], pipeline) = line.form(1).await;
    let texts = ["256 bytes", "as a tensor", "go in tensors()", "4096 tensors", "skip_header()"];
    for (refusal, text) in a.refusals(&pipeline).await.unwrap().iter().zip(texts) {
        assert!(refusal.contains(text), "{refusal}");
    }
    ok(a.send_now(&pipeline, 0, Mail::new("q", 0, 1))).await;
}
