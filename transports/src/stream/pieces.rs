//! A transfer's targets, cut into pieces that can be filled at the same time.

use std::collections::VecDeque;

use stayput_gpu_objects::{BoxError, RegionMut};
use tokio::io::{AsyncReadExt, BufReader};
use tokio::task::block_in_place;

use super::wire::{CHUNK_BYTES, GATHER_BYTES, Wanted, Wire};
use crate::Transfer;

/// Each piece costs a round trip, and the last ones leave the other connections idle.
pub(super) const PIECE_BYTES: usize = 16 << 20;

enum Target<'a> {
    Host(&'a mut [u8]),
    /// It is never cut, since writing to any of it borrows all.
    Device(&'a mut RegionMut),
}

impl Target<'_> {
    fn len_bytes(&self) -> usize {
        match self {
            Self::Host(bytes) => bytes.len(),
            Self::Device(region) => region.len_bytes(),
        }
    }
}

pub(super) struct Piece<'a> {
    start: usize,
    /// What has yet to come.
    pub wanted: Wanted,
    targets: Vec<Target<'a>>,
}

/// There is always one. `nothing` names the transfer.
pub(super) fn cut(
    targets: &mut [RegionMut],
    nothing: Wanted,
    piece_bytes: usize,
) -> VecDeque<Piece<'_>> {
    let starting = |start| {
        let wanted = Wanted { from_byte: start, to_byte: start, ..nothing };
        Piece { start, wanted, targets: Vec::new() }
    };
    let (mut pieces, mut last) = (VecDeque::new(), starting(0));
    let mut add = |target| {
        let end = last.wanted.to_byte;
        if end - last.start >= piece_bytes {
            pieces.push_back(std::mem::replace(&mut last, starting(end)));
        }
        last.wanted.to_byte += Target::len_bytes(&target);
        last.targets.push(target);
    };
    for target in targets.iter_mut().filter(|target| target.len_bytes() > 0) {
        if target.device().is_cpu() {
            let bytes = target.as_host_mut().expect("it is on the host");
            bytes.chunks_mut(piece_bytes).map(Target::Host).for_each(&mut add);
        } else {
            add(Target::Device(target));
        }
    }
    pieces.push_back(last);
    pieces
}

impl Piece<'_> {
    /// Fills the targets from the byte that is wanted, which it advances by whole chunks.
    pub async fn read_rest(&mut self, mut socket: Wire, of: &Transfer) -> Result<Wire, BoxError> {
        let Self { start, wanted, targets } = self;
        wanted.write(&mut socket).await?;
        let mut socket = BufReader::with_capacity(GATHER_BYTES, socket);
        if wanted.is_resumed && socket.read_u8().await? == 0 {
            return Err("the connection closed before the last byte".into());
        }
        let (mut staged, mut skipped) = (Vec::new(), wanted.from_byte - *start);
        for target in targets {
            let start = skipped.min(target.len_bytes());
            skipped -= start;
            for offset in (start..target.len_bytes()).step_by(CHUNK_BYTES) {
                let len = CHUNK_BYTES.min(target.len_bytes() - offset);
                match target {
                    Target::Host(bytes) => {
                        _ = socket.read_exact(&mut bytes[offset..][..len]).await?
                    }
                    Target::Device(region) => {
                        staged.resize(len, 0);
                        socket.read_exact(&mut staged).await?;
                        // Meanwhile the next chunk fills the socket's buffer.
                        block_in_place(|| region.write(offset, &staged))?;
                    }
                }
                wanted.from_byte += len;
                of.report_progress();
            }
        }
        Ok(socket.into_inner())
    }
}
