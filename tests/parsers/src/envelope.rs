//! The target for manifests and envelopes.

use std::collections::BTreeMap;
use std::error::Error;

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{Envelope, Landing, Manifest, Tensor};

/// A manifest may honestly ask for any amount of memory, and the fuzzer has little.
const LANDING_LIMIT_BYTES: usize = 1 << 20;
const ELEMENTS_LIMIT: usize = 1 << 16;

type Failure = Box<dyn Error>;

/// It has each of serde's kinds of thing, and nests.
#[derive(Serialize, Deserialize)]
enum Value {
    Unit,
    Leaves(bool, i64, f32, char, u128, String),
    Tensor(Tensor),
    Fields { bytes: Vec<u8>, next: Option<Box<Value>> },
    List(Vec<Value>),
    Map(BTreeMap<String, Value>),
}

impl Value {
    fn read(&self) -> Result<(), Failure> {
        match self {
            Self::Tensor(tensor) if tensor.numel() <= ELEMENTS_LIMIT => {
                let (copy, bits) = (tensor.contiguous()?, tensor.dtype().bits());
                assert_eq!(copy.as_bytes()?.len(), (tensor.numel() * bits).div_ceil(8));
                Ok(())
            }
            Self::Fields { next: Some(next), .. } => next.read(),
            Self::List(all) => all.iter().try_for_each(Self::read),
            Self::Map(all) => all.values().try_for_each(Self::read),
            _ => Ok(()),
        }
    }
}

/// The bytes are a manifest, and then its regions' contents.
fn land(bytes: &[u8]) -> Result<Value, Failure> {
    let (manifest, mut contents) = postcard::take_from_bytes::<Manifest>(bytes)?;
    let mut landing = Landing::new(manifest)?;
    Envelope::kinds_if_displaced(landing.manifest());
    for kind in landing.manifest().kinds().map(String::from).collect::<Vec<_>>() {
        if landing.lens_bytes(&kind).into_iter().fold(0, usize::saturating_add)
            > LANDING_LIMIT_BYTES
        {
            return Err("it is too large".into());
        }
        for target in landing.targets(&kind)? {
            let (own, rest) =
                contents.split_at_checked(target.len_bytes()).ok_or("it is cut short")?;
            target.write(0, own)?;
            contents = rest;
        }
    }
    let value: Value = landing.finish(Vec::new())?.decode()?;
    value.read().map(|()| value)
}

pub fn run(bytes: &[u8]) -> bool {
    land(bytes).is_ok()
        | Envelope::from_inline(bytes.to_vec(), Default::default(), Vec::new())
            .decode::<Value>()
            .is_ok()
}

pub fn samples() -> Vec<Vec<u8>> {
    let sample = |value: Value| {
        let (manifest, regions) = Manifest::of(&Envelope::encode::<_, Failure>(&value)?);
        let contents = regions.iter().flat_map(|region| region.as_host().unwrap_or_default());
        Ok::<_, Failure>(
            postcard::to_stdvec(&manifest)?.into_iter().chain(contents.copied()).collect(),
        )
    };
    let values = || {
        let matrix = Tensor::from_fn(&[2, 3], |at| at as f32)?;
        let tensors =
            [matrix.transpose(0, 1)?, matrix, Tensor::full(&[0], 1u8)?, Tensor::full(&[], true)?];
        let leaves = Value::Leaves(true, -1, 0.5, 'é', 1 << 100, "text".into());
        let fields = Value::Fields { bytes: vec![1, 2], next: Some(Box::new(leaves)) };
        let map = Value::Map([("a".into(), Value::Unit), ("b".into(), fields)].into());
        let long = |at| Value::Fields { bytes: vec![at; 9 * usize::from(at < 2)], next: None };
        [
            map,
            Value::List((0..64).map(long).collect()),
            Value::List(tensors.map(Value::Tensor).into()),
        ]
        .into_iter()
        .map(sample)
        .collect()
    };
    let samples: Result<_, Failure> = values();
    samples.expect("they encode")
}
