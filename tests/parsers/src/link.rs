//! The target for the link's frames.

use stayput_gpu_objects::ledger::Note;
use stayput_gpu_objects::{ObjectId, ProcessId};

use stayput_transports::link::session::{HEADER_BYTES, Header, Session};

pub fn run(mut bytes: &[u8]) -> bool {
    let mut session = Session::default();
    session.handle_message(|frame| [frame, vec![0]].concat());
    session.poll_transmit();
    while !bytes.is_empty() {
        let Some(rest) = take_frame(&mut session, bytes) else { return false };
        bytes = rest;
        session.handle_new_pipe();
        assert!(std::iter::from_fn(|| session.poll_transmit()).count() <= 2);
    }
    true
}

fn take_frame<'a>(session: &mut Session, bytes: &'a [u8]) -> Option<&'a [u8]> {
    let (header, rest) = bytes.split_first_chunk::<HEADER_BYTES>()?;
    let header = Header::parse(*header).ok()?;
    let (mut payload, rest) = rest.split_at_checked(header.len_bytes)?;
    while !payload.is_empty() {
        payload = stayput_actor_core::proto::message::skip_message(payload)?;
    }
    session.handle_frame(header).ok().map(|_| rest)
}

/// Each message that is a kind and then zeros, or a note.
pub fn samples() -> Vec<Vec<u8>> {
    let note = postcard::to_stdvec(&Note::Acquire(ObjectId::new(ProcessId::from_bits(7), 1)));
    let bodies = [Vec::new(), note.expect("it encodes"), vec![1], vec![1, 1]];
    let candidates =
        (0..16).flat_map(|kind| bodies.iter().map(move |it| [&[kind][..], it, &[0; 99]].concat()));
    let frame = |message: Vec<u8>| {
        let len_bytes =
            message.len() - stayput_actor_core::proto::message::skip_message(&message)?.len();
        let mut session = Session::default();
        session.handle_message(|frame| [&frame, &message[..len_bytes]].concat());
        session.poll_transmit().map(Vec::from)
    };
    candidates.filter_map(frame).collect()
}
