//! The streams that this process reads.

use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use stayput_gpu_objects::{Envelope, ObjectId};
use tokio::sync::mpsc;

use super::slot::{Outcome, Slot};
use crate::proto::request::{Asker, ItemFate, Yield};

/// With whom to tell of its fate.
pub type Item = (Arc<Slot>, Asker<Yield>);

#[derive(Default)]
pub struct Streams(Mutex<FxHashMap<ObjectId, mpsc::UnboundedSender<Item>>>);

impl Streams {
    pub fn open(&self, stream: ObjectId) -> mpsc::UnboundedReceiver<Item> {
        let (sender, items) = mpsc::unbounded_channel();
        self.0.lock().insert(stream, sender);
        items
    }

    pub fn close(&self, stream: ObjectId) {
        self.0.lock().remove(&stream);
    }

    /// A small item comes with its value.
    pub(super) fn take_item(
        &self,
        Yield { stream, inline }: Yield,
        item: Arc<Slot>,
        asker: Asker<Yield>,
    ) {
        if let Some((body, structure)) = inline {
            let value = Envelope::from_inline(body.into(), structure, Vec::new());
            item.finish(Outcome::Here(Arc::new(value)));
        }
        match self.0.lock().get(&stream) {
            Some(items) => drop(items.send((item, asker))),
            None => item.runtime.reply(asker, Ok(ItemFate::Dropped), Vec::new()),
        }
    }
}
