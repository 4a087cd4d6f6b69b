//! The frames between two processes, with no I/O: messages in batches, over a [`Window`].

use std::{io, mem};

use bytes::{Buf, BufMut, Bytes};

use super::Window;

pub const HEADER_BYTES: usize = 20;
/// The largest frame. The limits on a value's tensors and refs keep every message below it.
const FRAME_LIMIT_BYTES: usize = 256 << 20;
/// A frame takes no more messages once it is this large.
const BATCH_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Header {
    /// The size of the messages that follow. With none, the frame only acknowledges.
    pub len_bytes: usize,
    sequence: u64,
    /// How many frames the sender has received.
    pub ack: u64,
}

fn fault(reason: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason)
}

impl Header {
    pub fn parse(bytes: [u8; HEADER_BYTES]) -> io::Result<Self> {
        let mut bytes = &bytes[..];
        let len_bytes = bytes.get_u32_le() as usize;
        if len_bytes > FRAME_LIMIT_BYTES {
            return Err(fault("a frame is over the size limit"));
        }
        Ok(Self { len_bytes, sequence: bytes.get_u64_le(), ack: bytes.get_u64_le() })
    }
}

#[derive(Default)]
pub struct Session {
    /// The frame being filled: empty, or room for a header and some messages.
    open: Vec<u8>,
    frames: Window<Bytes>,
    /// The highest acknowledgement that is on the current pipe or queued for it.
    ack_sent: u64,
}

impl Session {
    /// Queues the message that `write` appends.
    #[inline]
    pub fn handle_message(&mut self, write: impl FnOnce(Vec<u8>) -> Vec<u8>) {
        if self.open.is_empty() {
            self.open.reserve(256);
            self.open.resize(HEADER_BYTES, 0);
        }
        self.open = write(mem::take(&mut self.open));
        if self.open.len() >= BATCH_BYTES {
            self.seal();
        }
    }

    /// Whether the frame's messages are new, and so to be delivered.
    pub fn handle_frame(&mut self, header: Header) -> io::Result<bool> {
        let number = (header.len_bytes > 0).then_some(header.sequence);
        self.frames.handle_frame(header.ack, number).map_err(|cause| fault(&cause.to_string()))
    }

    /// From now on frames go to another pipe.
    pub fn handle_new_pipe(&mut self) {
        self.frames.handle_new_connection();
        self.ack_sent = 0;
    }

    /// The next bytes to write to the current pipe.
    pub fn poll_transmit(&mut self) -> Option<Bytes> {
        if self.frames.has_sent_all() && !self.open.is_empty() {
            self.seal();
        }
        if let Some((_, frame)) = self.frames.poll_transmit(u64::MAX) {
            return Some(frame.clone());
        }
        (self.ack_sent < self.frames.position().received).then(|| self.stamp(vec![0; HEADER_BYTES]))
    }

    /// Whether the peer has everything that was queued.
    pub fn is_flushed(&self) -> bool {
        self.open.is_empty() && self.frames.unacked().is_empty()
    }

    fn seal(&mut self) {
        let open = mem::take(&mut self.open);
        let frame = self.stamp(open);
        self.frames.push(frame);
    }

    fn stamp(&mut self, mut frame: Vec<u8>) -> Bytes {
        let len_bytes = frame.len() - HEADER_BYTES;
        assert!(len_bytes <= FRAME_LIMIT_BYTES, "a message is over the frame limit");
        let mut header = &mut frame[..HEADER_BYTES];
        header.put_u32_le(len_bytes as u32);
        header.put_u64_le(self.frames.given());
        header.put_u64_le(self.frames.position().received);
        self.ack_sent = self.frames.position().received;
        frame.into()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[derive(Default)]
    struct End {
        session: Session,
        sent: Vec<u8>,
        delivered: Vec<u8>,
        /// Frames on their way to the other end, by pipe. The last pipe is the current one.
        pipes: Vec<VecDeque<Bytes>>,
    }

    impl End {
        fn transmit(&mut self) -> bool {
            let frame = self.session.poll_transmit();
            frame.map(|frame| self.pipes.last_mut().unwrap().push_back(frame)).is_some()
        }

        fn deliver_to(&mut self, other: &mut End, pipe: usize) -> bool {
            let Some(frame) = self.pipes[pipe].pop_front() else { return false };
            let header = Header::parse(frame[..HEADER_BYTES].try_into().unwrap()).unwrap();
            if other.session.handle_frame(header).unwrap() {
                other.delivered.extend(&frame[HEADER_BYTES..]);
            }
            true
        }

        fn drain_to(&mut self, other: &mut End) {
            while self.transmit() {}
            while self.deliver_to(other, self.pipes.len() - 1) {}
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), ..Default::default() })]

        #[test]
        fn messages_arrive_once_and_in_order_as_pipes_break_and_overlap(
            steps in prop::collection::vec((any::<bool>(), 0..12u8, any::<u8>()), 0..300),
        ) {
            let [mut a, mut b] = [(); 2].map(|()| End { pipes: vec![VecDeque::new()], ..End::default() });
            for (swap, step, n) in steps {
                let (end, other) = if swap { (&mut b, &mut a) } else { (&mut a, &mut b) };
                match step {
                    0..3 => {
                        end.sent.push(n);
                        end.session.handle_message(|frame| [frame, vec![n]].concat());
                    }
                    3..6 => drop(end.transmit()),
                    6..11 => drop(end.deliver_to(other, usize::from(n) % end.pipes.len())),
                    _ => {
                        end.pipes.last_mut().unwrap().truncate(usize::from(n % 4));
                        end.pipes.push(VecDeque::new());
                        end.session.handle_new_pipe();
                    }
                }
                prop_assert!(end.sent.starts_with(&other.delivered));
            }
            for _ in 0..2 {
                a.drain_to(&mut b);
                b.drain_to(&mut a);
            }
            prop_assert_eq!((&a.sent, &b.sent), (&b.delivered, &a.delivered));
            prop_assert!(a.session.is_flushed() && b.session.is_flushed());
        }

        #[test]
        fn a_random_header_is_refused_or_changes_nothing(bytes in any::<[u8; HEADER_BYTES]>()) {
            let delivered = Header::parse(bytes).and_then(|header| Session::default().handle_frame(header));
            prop_assert!(!matches!(delivered, Ok(true)));
        }
    }
}
