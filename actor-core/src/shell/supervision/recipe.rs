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
use crate::proto::message::{ActorOptions, Several};
use crate::shell::calls::Source;
use crate::shell::runtime::Runtime;
use crate::shell::slot::Slot;
use crate::{Error, Result};

/// The first byte of a recipe, and of a checkpoint. Version 1 has its values in another encoding.
const VERSION: u8 = 2;
/// How much of a recipe its arguments' tensors may take.
const FLAT_LIMIT_BYTES: u64 = KEPT_LIMIT_BYTES as u64 / 2;

#[derive(Serialize, Deserialize)]
enum Ingredient {
    /// A value, which takes the next `refs` refs.
    Value {
        flat: Box<Flat>,
        refs: usize,
    },
    /// The value of the next ref.
    Object,
    Several(Several),
}

/// A recipe's bytes, and the objects to pin.
type Written = (Arc<[u8]>, Vec<Arc<Slot>>);

/// An object and its keeper.
pub type Pinned = (ObjectId, Arc<Peer>);

#[derive(Serialize, Deserialize)]
pub struct Recipe {
    pub options: ActorOptions,
    /// The timeout of its gang's group, if that is not the default.
    pub group_timeout: Option<Duration>,
    ingredients: Vec<Ingredient>,
    /// Each with its spares.
    refs: Vec<(Pinned, Vec<Pinned>)>,
    #[serde(skip)]
    is_version_1: bool,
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

/// Also whether it has version 1.
fn from_bytes<T: DeserializeOwned>(bytes: &[u8]) -> Result<(T, bool)> {
    match bytes.split_first() {
        Some((&version @ 1..=VERSION, body)) => {
            postcard::from_bytes(body).map(|value| (value, version == 1)).map_err(|cause| {
                Error::usage(format!("what the head has kept for it is damaged: {cause}"))
            })
        }
        _ => Err(Error::usage("a later release has stored it; run that release")),
    }
}

fn unflatten(flat: Flat, holds: Vec<Hold>, is_version_1: bool) -> Result<Envelope> {
    let envelope = flat.into_envelope(holds)?;
    Ok(if is_version_1 { envelope.of_version_1()? } else { envelope })
}

pub fn read_checkpoint<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let (flat, is_version_1) = from_bytes(bytes)?;
    Ok(unflatten(flat, Vec::new(), is_version_1)?.decode_stored()?)
}

impl Recipe {
    pub fn open(bytes: &[u8]) -> Result<Self> {
        from_bytes(bytes).map(|(recipe, is_version_1)| Self { is_version_1, ..recipe })
    }

    /// The objects that were pinned for it.
    pub fn pinned(self) -> impl Iterator<Item = Pinned> {
        self.refs.into_iter().flat_map(|(object, spares)| spares.into_iter().chain([object]))
    }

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
                &Source::Several(several) => {
                    ingredients.push(Ingredient::Several(several));
                    continue;
                }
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
        let (refs, is_version_1) = (refs.collect(), false);
        let recipe = Self { options, group_timeout, ingredients, refs, is_version_1 };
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
            Ingredient::Several(several) => Ok(Source::Several(several)),
            Ingredient::Value { flat, refs } => {
                let holds = slots.by_ref().take(refs).map(|slot| Hold::new(slot)).collect();
                let envelope = unflatten(*flat, holds, self.is_version_1)?;
                Ok(Source::Object(Slot::publish(runtime, Ok(envelope))))
            }
        };
        Ok((self.options, self.ingredients.into_iter().map(source).collect::<Result<_>>()?))
    }
}

#[cfg(test)]
mod tests {
    use stayput_gpu_objects::Tensor;

    use super::*;

    /// A recipe of version 1. Never rewrite it.
    const VERSION_1: &[u8] = b"\x01\x12trainer::Trainer@7\xc9\xed\x97\x98\x04\x80\x80\x01\x80\x80\x80\x80\
        \x04\0\0\0\x02\0\x01\x06\x05small\0\0\0\0\0\0\0\0\0\x01\x0a\x03\x07\x06Warmup\0\0\0\x01\x04\x01\
        \x02\x01\x01\0\x01\x02\0\x01\x03cpu\0\x01\x01\x02\x08\x09\0\0";

    #[derive(Debug, PartialEq, Deserialize)]
    struct Saved {
        step: u64,
        phase: Phase,
        weights: Tensor,
    }

    #[derive(Debug, PartialEq, Deserialize)]
    enum Phase {
        Steady,
        Warmup,
    }

    #[test]
    fn the_arguments_of_version_1_open() {
        let recipe = Recipe::open(VERSION_1).unwrap();
        let (options, arguments) = recipe.read(&Runtime::dormant()).unwrap();
        let value = |at: usize| arguments[at].slot().unwrap().known().unwrap().unwrap();
        assert_eq!((&*options.key, arguments.len()), ("trainer::Trainer@7", 2));
        assert_eq!(value(0).decode_stored(), Ok("small".to_owned()));
        let weights = Tensor::from_slice(&[2], &[8u8, 9]).unwrap();
        assert_eq!(value(1).decode_stored(), Ok(Saved { step: 7, phase: Phase::Warmup, weights }));
    }
}
