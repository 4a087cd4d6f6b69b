//! Messages, as they are sent and as they are received.

use std::hash::{DefaultHasher, Hash, Hasher};

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{DType, Tensor, from_plain, to_plain};

use super::PipelineError;
use super::error::Result;

const ARGS_LIMIT_BYTES: usize = 1 << 20;
const TENSORS_LIMIT: usize = 4096;
const QUEUE_NAME_LIMIT_BYTES: usize = 256;

/// A message to send.
#[derive(Clone, Debug)]
#[must_use = "give it to Pipeline::send"]
pub struct Message {
    pub(super) queue: String,
    pub(super) tag: u64,
    args: Result<Bytes>,
    pub(super) tensors: Vec<Tensor>,
    has_header: bool,
}

/// What travels ahead of a message's tensors, besides its queue and its tag.
#[derive(Serialize, Deserialize)]
pub(super) enum Head {
    Whole { args: Bytes, layouts: Layouts },
    Skipped { layouts_hash: u64 },
}

pub(super) type Layouts = Vec<(DType, Vec<usize>)>;

pub(super) fn layouts_of(tensors: &[Tensor]) -> Layouts {
    tensors.iter().map(|tensor| (tensor.dtype(), tensor.shape().to_vec())).collect()
}

pub(super) fn hash(layouts: &Layouts) -> u64 {
    let mut hasher = DefaultHasher::new();
    layouts.hash(&mut hasher);
    hasher.finish()
}

impl Message {
    /// An empty message for a queue. The tag is the caller's own, such as a micro-batch's index.
    pub fn new(queue: impl Into<String>, tag: u64) -> Self {
        let (queue, args) = (queue.into(), Ok(Bytes::new()));
        Self { queue, tag, args, tensors: Vec::new(), has_header: true }
    }

    /// Sets its arguments: plain data of up to 1 MiB, with no tensor, ref or handle in it.
    pub fn args<A: Serialize + ?Sized>(mut self, args: &A) -> Self {
        self.args = to_plain(args).map(Bytes::from).map_err(|cause| {
            PipelineError::usage(format!(
                "a `{}` cannot be a message's arguments ({}); they are plain data, and tensors go \
                 in tensors()",
                std::any::type_name::<A>(),
                cause.reason()
            ))
        });
        self
    }

    /// Adds tensors, up to 4,096 in all. They are shared and not copied, and may be on any device.
    pub fn tensors(mut self, tensors: impl IntoIterator<Item = Tensor>) -> Self {
        self.tensors.extend(tensors);
        self
    }

    /// Sends only the tag and a hash of the tensors' types and shapes, to a receiver that knows
    /// them and [has buffers](super::Receiving::into_buffers). Such a message has no arguments.
    pub fn skip_header(mut self) -> Self {
        self.has_header = false;
        self
    }

    /// Checks the limits.
    pub(super) fn head(&self) -> Result<Head> {
        let (args, layouts) = (self.args.clone()?, layouts_of(&self.tensors));
        let fault = if self.queue.len() > QUEUE_NAME_LIMIT_BYTES {
            format!("a queue's name has at most {QUEUE_NAME_LIMIT_BYTES} bytes")
        } else if args.len() > ARGS_LIMIT_BYTES {
            format!("the arguments take over {ARGS_LIMIT_BYTES} bytes; send the data as a tensor")
        } else if layouts.len() > TENSORS_LIMIT {
            format!("a message has at most {TENSORS_LIMIT} tensors; send several")
        } else if self.has_header {
            return Ok(Head::Whole { args, layouts });
        } else if args.is_empty() {
            return Ok(Head::Skipped { layouts_hash: hash(&layouts) });
        } else {
            "arguments travel in the header; leave out args() or skip_header()".into()
        };
        Err(PipelineError::usage(fault))
    }
}

/// All of a received message but its tensors' contents.
#[derive(Clone, Debug)]
pub struct Header {
    pub(super) source: usize,
    pub(super) queue: String,
    pub(super) tag: u64,
    pub(super) args: Bytes,
    pub(super) layouts: Layouts,
}

impl Header {
    /// The rank that sent it.
    pub fn source(&self) -> usize {
        self.source
    }

    /// Its queue's name.
    pub fn queue(&self) -> &str {
        &self.queue
    }

    /// Its tag.
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// Its arguments, which are `()` if it has none. It fails if they are not an `A`.
    pub fn args<A: DeserializeOwned>(&self) -> Result<A> {
        from_plain(&self.args).map_err(|cause| {
            let Self { tag, source, queue, .. } = self;
            PipelineError::usage(format!(
                "the arguments of message {tag} from rank {source} in queue {queue:?} are no `{}`: \
                 {cause}",
                std::any::type_name::<A>()
            ))
        })
    }

    /// The type and the shape of each of its tensors.
    pub fn layouts(&self) -> impl ExactSizeIterator<Item = (DType, &[usize])> {
        self.layouts.iter().map(|(dtype, shape)| (*dtype, &shape[..]))
    }
}

/// A received message.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Received {
    /// Its source, queue, tag and arguments.
    pub header: Header,
    /// Its tensors: contiguous, and on the receiver's input device.
    pub tensors: Vec<Tensor>,
}
