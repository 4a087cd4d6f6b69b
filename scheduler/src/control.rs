//! A process's channel to the head. A worker's goes through its node agent, over a Unix socket.

use std::io;
use std::os::unix::net::UnixStream as StdUnixStream;

use futures::{SinkExt, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use stayput_gpu_objects::fork::withhold;
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_util::codec::{FramedRead, FramedWrite, LengthDelimitedCodec};

/// The most that one message to or from the head may take.
pub(crate) const MESSAGE_LIMIT_BYTES: usize = 64 << 20;

pub(crate) fn codec() -> LengthDelimitedCodec {
    LengthDelimitedCodec::builder().max_frame_length(MESSAGE_LIMIT_BYTES).new_codec()
}

/// One end of a control channel, sending `Out` and receiving `In`.
pub struct Control<Out, In> {
    outgoing: mpsc::UnboundedSender<Out>,
    incoming: mpsc::UnboundedReceiver<In>,
    writer: Option<JoinHandle<()>>,
}

impl<Out, In> Control<Out, In> {
    /// Both ends of a channel inside this process.
    pub(crate) fn pair() -> (Self, Control<In, Out>) {
        let ((outgoing, theirs), (back, incoming)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let other = Control { outgoing: back, incoming: theirs, writer: None };
        (Self { outgoing, incoming, writer: None }, other)
    }

    /// Queues a message. It is lost if the other end is gone.
    pub fn send(&self, message: Out) {
        let _ = self.outgoing.send(message);
    }

    pub(crate) fn sender(&self) -> mpsc::UnboundedSender<Out> {
        self.outgoing.clone()
    }

    /// The next message, or `None` when the other end is gone. Cancel safe.
    pub async fn receive(&mut self) -> Option<In> {
        self.incoming.recv().await
    }

    /// Gives the messages from the other end to someone else. This end then receives none.
    pub fn take_incoming(&mut self) -> mpsc::UnboundedReceiver<In> {
        std::mem::replace(&mut self.incoming, mpsc::unbounded_channel().1)
    }

    /// Waits until all that was queued has been written.
    pub async fn close(self) {
        drop(self.outgoing);
        if let Some(writer) = self.writer {
            let _ = writer.await;
        }
    }
}

impl<Out: Serialize + Send + 'static, In: DeserializeOwned + Send + 'static> Control<Out, In> {
    /// Takes a socket over. It must be called inside a tokio runtime.
    pub fn new(socket: StdUnixStream) -> io::Result<Self> {
        withhold(&socket);
        socket.set_nonblocking(true)?;
        let (reader, writer) = UnixStream::from_std(socket)?.into_split();
        let (mut ours, Control { outgoing: read, incoming: mut to_write, .. }) = Self::pair();
        tokio::spawn(async move {
            let mut frames = FramedRead::new(reader, codec());
            while let Some(Ok(frame)) = frames.next().await {
                let Ok(message) = postcard::from_bytes(&frame) else { break };
                let _ = read.send(message);
            }
        });
        ours.writer = Some(tokio::spawn(async move {
            let mut frames = FramedWrite::new(writer, codec());
            while let Some(message) = to_write.recv().await {
                let bytes = postcard::to_stdvec::<Out>(&message).expect("control messages encode");
                if frames.send(bytes::Bytes::from(bytes)).await.is_err() {
                    break;
                }
            }
        }));
        Ok(ours)
    }
}
