//! What each incarnation of a restartable actor is made from.
//!
//! The head keeps a recipe as bytes. Arguments that this process made go into it whole while there is
//! room, so that they outlive this process. Other refs are pinned: their keepers count the supervisor
//! as a holder.

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{Device, Envelope, Hold, Manifest, ObjectId};
use stayput_scheduler::KEPT_LIMIT_BYTES;
use stayput_transports::link::Peer;

use super::flat::Flat;
use crate::proto::message::ActorOptions;
use crate::shell::calls::Source;
use crate::shell::runtime::Runtime;
use crate::shell::slot::Slot;
use crate::{Error, Result};

/// The first byte of a recipe, and of a checkpoint. Only the binary that wrote one reads it.
const VERSION: u8 = 1;
/// How much of a recipe its arguments' tensors may take.
const FLAT_LIMIT_BYTES: u64 = KEPT_LIMIT_BYTES as u64 / 2;

#[derive(Serialize, Deserialize)]
enum Ingredient {
    /// A value, which takes the next `refs` refs.
    Value { flat: Box<Flat>, refs: usize },
    /// The value of the next ref.
    Object,
}

/// A recipe's bytes, and the objects to pin.
type Written = (Arc<[u8]>, Vec<Arc<Slot>>);

/// An object and its keeper.
type Pinned = (ObjectId, Arc<Peer>);

#[derive(Serialize, Deserialize)]
pub struct Recipe {
    pub options: ActorOptions,
    /// The timeout of its gang's group, if that is not the default.
    pub group_timeout: Option<Duration>,
    ingredients: Vec<Ingredient>,
    /// Each with its spares.
    refs: Vec<(Pinned, Vec<Pinned>)>,
}

pub fn to_bytes(value: &impl Serialize, what: &str, fix: &str) -> Result<Arc<[u8]>> {
    let bytes = postcard::to_extend(value, vec![VERSION]).expect("it is plain data");
    if bytes.len() > KEPT_LIMIT_BYTES {
        return Err(too_large(bytes.len() as u64, what, fix));
    }
    Ok(bytes.into())
}

pub fn too_large(len_bytes: u64, what: &str, fix: &str) -> Error {
    Error::usage(format!(
        "{what} takes {len_bytes} bytes, and the limit is {KEPT_LIMIT_BYTES}; {fix}"
    ))
}

pub fn from_bytes<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let body = bytes.strip_prefix(&[VERSION]).and_then(|body| postcard::from_bytes(body).ok());
    body.ok_or_else(|| Error::usage("what the head has kept for it is not this program's"))
}

impl Recipe {
    pub fn write(
        runtime: &Runtime,
        options: ActorOptions,
        group_timeout: Option<Duration>,
        arguments: &[Source],
    ) -> Result<Written> {
        let (mut slots, mut room_bytes) = (Vec::new(), FLAT_LIMIT_BYTES);
        let mut fits = |envelope: &Arc<Envelope>| {
            let is_on_host = Manifest::of(envelope).0.kinds().all(|k| k == Device::CPU.kind());
            let left = room_bytes.checked_sub(envelope.len_bytes()).filter(|_| is_on_host);
            left.map(|left| room_bytes = left).is_some()
        };
        let mut ingredients = Vec::new();
        for source in arguments {
            let envelope = match source {
                Source::Value(envelope) => Some(envelope.clone()),
                Source::Object(slot) if slot.keeper.id != runtime.me.id => None,
                Source::Object(slot) => slot.known().transpose()?.filter(&mut fits),
            };
            let Some(envelope) = envelope else {
                slots.extend(source.slot().cloned());
                ingredients.push(Ingredient::Object);
                continue;
            };
            for hold in envelope.holds() {
                slots.push(Slot::of(hold, runtime)?);
            }
            let refs = envelope.holds().len();
            ingredients.push(Ingredient::Value { flat: Flat::of(&envelope)?.into(), refs });
        }
        let pinned = |slot: &Arc<Slot>| (slot.object, slot.keeper.clone());
        let spares: Vec<_> = slots.iter().map(|slot| slot.spares()).collect();
        let refs = slots.iter().zip(&spares);
        let refs = refs.map(|(slot, spares)| (pinned(slot), spares.iter().map(pinned).collect()));
        let recipe = Self { options, group_timeout, ingredients, refs: refs.collect() };
        let bytes = to_bytes(&recipe, "its constructor's call", "pass fewer refs")?;
        Ok((bytes, slots.into_iter().chain(spares.into_iter().flatten()).collect()))
    }

    /// The constructor's options and arguments.
    pub fn read(self, runtime: &Runtime) -> Result<(ActorOptions, Vec<Source>)> {
        let hold = |((object, keeper), spares): (Pinned, Vec<Pinned>)| {
            let slot = runtime.hold_covered(object, keeper);
            for (spare, keeper) in spares {
                slot.add_spare(runtime.hold_covered(spare, keeper));
            }
            slot
        };
        let mut slots = self.refs.into_iter().map(hold);
        let source = |ingredient| match ingredient {
            Ingredient::Object => Ok(Source::Object(slots.next().expect("it was written so"))),
            Ingredient::Value { flat, refs } => {
                let holds = slots.by_ref().take(refs).map(|slot| Hold::new(slot)).collect();
                Ok(Source::Object(Slot::publish(runtime, Ok(flat.into_envelope(holds)?))))
            }
        };
        Ok((self.options, self.ingredients.into_iter().map(source).collect::<Result<_>>()?))
    }
}
