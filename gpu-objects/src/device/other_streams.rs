//! Other libraries' streams that use some memory, and the order between them and the device's own.

use std::sync::Arc;

use super::{BoxError, Device};
use crate::TensorError;
use crate::storage::Storage;

/// A stream beside a device's own.
pub(crate) trait OtherStream: Send + Sync {
    /// Its device, and what tells it from that device's other streams.
    fn key(&self) -> (Device, usize);

    /// Makes later work on the device's stream wait for what is on this one now. It does not block.
    fn go_first(&self) -> Result<(), BoxError>;

    /// Makes later work on this stream wait for what is on the device's now. It does not block.
    fn go_next(&self) -> Result<(), BoxError>;

    /// Blocks until the work that is on it now has ended.
    fn wait(&self) -> Result<(), BoxError>;
}

/// Some such streams, each once. Most memory has none.
#[derive(Clone, Default)]
pub(crate) struct OtherStreams(Vec<Arc<dyn OtherStream>>);

impl OtherStreams {
    /// Those that use any of the storages.
    pub fn of<'a>(storages: impl IntoIterator<Item = &'a Storage>) -> Self {
        let mut all = Self::default();
        for streams in storages.into_iter().filter_map(Storage::other_streams) {
            all.add(&streams.lock());
        }
        all
    }

    fn has(&self, stream: &dyn OtherStream) -> bool {
        self.0.iter().any(|known| known.key() == stream.key())
    }

    pub fn add(&mut self, more: &Self) {
        for stream in &more.0 {
            if !self.has(&**stream) {
                self.0.push(stream.clone());
            }
        }
    }

    pub fn without(mut self, others: &Self) -> Self {
        self.0.retain(|stream| !others.has(&**stream));
        self
    }

    fn each(&self, act: fn(&dyn OtherStream) -> Result<(), BoxError>) -> Result<(), TensorError> {
        self.0.iter().try_for_each(|it| act(&**it).map_err(|cause| it.key().0.error(cause)))
    }

    pub fn go_first(&self) -> Result<(), TensorError> {
        self.each(|stream| stream.go_first())
    }

    pub fn go_next(&self) -> Result<(), TensorError> {
        self.each(|stream| stream.go_next())
    }

    pub fn wait(&self) -> Result<(), TensorError> {
        self.each(|stream| stream.wait())
    }

    /// What `queue` puts on the device's stream runs after these streams' earlier work, and before
    /// their later work.
    pub fn around(
        &self,
        queue: impl FnOnce() -> Result<(), TensorError>,
    ) -> Result<(), TensorError> {
        self.go_first()?;
        let queued = queue();
        self.go_next().and(queued)
    }
}

impl FromIterator<Arc<dyn OtherStream>> for OtherStreams {
    fn from_iter<I: IntoIterator<Item = Arc<dyn OtherStream>>>(streams: I) -> Self {
        Self(streams.into_iter().collect())
    }
}
