//! The task of one open pipe: frames both ways until it breaks.
//!
//! Whatever goes wrong on a pipe, garbage included, costs that pipe and nothing else.

use std::io;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::Notify;

use super::Pipe;
use super::channels::{PipeId, Signals};
use super::dial::read_hello;
use super::mesh::{Mail, Shared};
use super::session::{HEADER_BYTES, Header};
use super::shortcut::{Bell, Shortcut};

/// The most memory that a frame gets on the word of its header.
const FIRST_READ_BYTES: usize = 128 << 10;

/// A pipe whose dialler has said who it is.
pub(super) enum Opened {
    Link(Pipe),
    Shortcut(Shortcut),
}

/// A pipe that its channel knows of, until this is dropped.
struct Attached<'a, M: Mail> {
    mesh: &'a Shared<M>,
    id: PipeId,
    wake: Arc<Notify>,
}

impl<M: Mail> Drop for Attached<'_, M> {
    fn drop(&mut self) {
        self.mesh.channels.lock().remove_pipe(self.id);
    }
}

/// Runs a pipe until it breaks. A dialler sends at once, and checks the answer as it comes.
pub(super) async fn carry<M: Mail>(
    mesh: &Shared<M>,
    signals: &Signals,
    pipe: Opened,
    is_dialler: bool,
) -> Option<()> {
    let attach = |shortcut| {
        let is_from_lower_id = is_dialler == (mesh.me.id < signals.peer.id);
        let (id, wake) = mesh.channels.lock().add_pipe(signals, is_from_lower_id, shortcut)?;
        Some(Attached { mesh, id, wake })
    };
    match pipe {
        Opened::Shortcut(shortcut) => {
            let bell = shortcut.bell.clone();
            attach(Some(shortcut))?.answer(bell).await.ok()
        }
        Opened::Link(Pipe { reader, writer, guard: _guard }) => {
            let attached = attach(None)?;
            let read = async {
                let mut reader = BufReader::new(reader);
                if is_dialler {
                    read_hello(mesh.me.id, &mut reader).await?;
                }
                attached.read_frames(reader).await
            };
            tokio::select! {
                biased;
                result = attached.write_frames(writer) => result.ok(),
                result = read => result.ok(),
                () = signals.reset.notified() => None,
            }
        }
    }
}

impl<M: Mail> Attached<'_, M> {
    async fn pass_impairment(&self, starts_burst: bool) -> io::Result<()> {
        let impaired = self.mesh.channels.lock().impairment(self.id.peer);
        match impaired {
            Some((impairment, until)) => impairment.pass(until, starts_burst).await,
            None => Ok(()),
        }
    }

    /// Reads a ring whenever no poller is there to, and once more after its writer has gone.
    async fn answer(&self, bell: Bell) -> io::Result<()> {
        let (channels, mut is_open) = (&self.mesh.channels, true);
        loop {
            let has_bytes = channels.lock().has_bytes(self.id);
            if has_bytes {
                self.pass_impairment(true).await?;
                channels.lock().read_ring(self.id);
            }
            let has_more = channels.lock().leave_ring(self.id);
            self.mesh.stirred.notify_one();
            if !is_open {
                return Ok(());
            }
            is_open = tokio::select! {
                biased;
                is_open = bell.heard() => is_open,
                () = self.wake.notified() => true,
                () = tokio::task::yield_now(), if has_more => true,
            };
        }
    }

    async fn write_frames(&self, mut pipe: impl AsyncWrite + Unpin) -> io::Result<()> {
        loop {
            let frame = self.mesh.channels.lock().next_frame(self.id);
            match frame {
                Some(frame) => {
                    pipe.write_all(&frame).await?;
                    self.mesh.stirred.notify_one();
                }
                None => self.wake.notified().await,
            }
        }
    }

    async fn read_frames(&self, mut pipe: BufReader<impl AsyncRead + Unpin>) -> io::Result<()> {
        loop {
            let (mut header, starts_burst) = ([0; HEADER_BYTES], pipe.buffer().is_empty());
            pipe.read_exact(&mut header).await?;
            self.pass_impairment(starts_burst).await?;
            let header = Header::parse(header)?;
            let payload = read_payload(&mut pipe, header.len_bytes).await?;
            self.mesh.channels.lock().take_frame(self.id, header, &payload)?;
            if !payload.is_empty() {
                self.mesh.stirred.notify_one();
            }
        }
    }
}

/// Takes memory as the bytes arrive, not as they are announced.
async fn read_payload(
    pipe: &mut (impl AsyncRead + Unpin),
    len_bytes: usize,
) -> io::Result<Vec<u8>> {
    let mut payload = Vec::new();
    while payload.len() < len_bytes {
        let filled = payload.len();
        let more = (len_bytes - filled).min(filled.max(FIRST_READ_BYTES));
        payload.reserve_exact(more);
        payload.resize(filled + more, 0);
        pipe.read_exact(&mut payload[filled..]).await?;
    }
    Ok(payload)
}
