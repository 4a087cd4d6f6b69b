//! A value without its tensors, from which their names can be read and the value made again.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::codec::{self, STAND_IN, naming, stand_in};
use crate::envelope::Tables;
use crate::{CodecError, Envelope, Hold, Tensor, TensorError};

/// A value's serde form and its holds. It serializes wherever a ref does.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Skeleton {
    body: Vec<u8>,
    holds: Vec<Hold>,
    first_tensor: usize,
    first_hold: usize,
}

impl Skeleton {
    /// Takes a value apart. Its tensors are in the order in which they serialize.
    pub fn of(envelope: &Envelope) -> Result<(Self, Vec<Tensor>), TensorError> {
        let body = envelope.body.bytes()?.to_vec();
        let empty = Tables::default();
        let &Tables { ref tensors, ref holds, first_tensor, first_hold } =
            envelope.tables.as_deref().unwrap_or(&empty);
        Ok((Self { body, holds: holds.clone(), first_tensor, first_hold }, tensors.clone()))
    }

    /// A name of its own for each of a value's tensors: the fields and keys that lead to it, and its
    /// position among those that these do not tell apart, joined by dots.
    pub fn paths(envelope: &Envelope) -> Vec<String> {
        let count = envelope.tables.as_ref().map_or(0, |tables| tables.tensors.len());
        let names =
            Vec::from_iter(envelope.structure.names(count).iter().map(|name| name.joined()));
        let mut uses = FxHashMap::<&str, usize>::default();
        names.iter().for_each(|name| *uses.entry(name).or_default() += 1);
        let mut next = FxHashMap::<&str, usize>::default();
        let mut paths = Vec::new();
        for name in &names {
            let mut path = name.clone();
            // A key may look like a position.
            while uses[&**name] > 1 && uses.contains_key(&*path) {
                let position = next.entry(name).or_default();
                path = format!("{name}{}{position}", if name.is_empty() { "" } else { "." });
                *position += 1;
            }
            paths.push(path);
        }
        paths
    }

    /// The value, with these tensors in it.
    pub fn decode<T: DeserializeOwned>(&self, tensors: Vec<Tensor>) -> Result<T, CodecError> {
        let Self { first_tensor, first_hold, .. } = *self;
        let tables = Tables { tensors, holds: self.holds.clone(), first_tensor, first_hold };
        codec::decode(&self.body, Some(Arc::new(tables)))
    }

    /// For each of its `count` tensors, the fields, keys and positions that lead to it, joined by
    /// dots, and its position.
    pub fn names<T>(&self, count: usize) -> Result<Vec<(String, usize)>, CodecError>
    where
        T: Serialize + DeserializeOwned,
    {
        let value: T = self.decode((0..count).map(stand_in).collect())?;
        let tree = naming(|| serde_json::to_value(&value)).map_err(|cause| {
            CodecError::new(format!("its tensors cannot be given names: {cause}")).within::<T>()
        })?;
        let mut names = Vec::new();
        collect_names(&tree, &mut Vec::new(), &mut names);
        names.retain(|&(_, position)| position < count);
        Ok(names)
    }
}

fn collect_names(tree: &Value, path: &mut Vec<String>, names: &mut Vec<(String, usize)>) {
    let mut descend = |step: String, inner: &Value| {
        path.push(step);
        collect_names(inner, path, names);
        path.pop();
    };
    match tree {
        Value::Array(items) => {
            items.iter().enumerate().for_each(|(at, item)| descend(at.to_string(), item))
        }
        Value::Object(fields) => fields.iter().for_each(|(key, item)| descend(key.clone(), item)),
        Value::String(text) => {
            let position = text.strip_prefix(STAND_IN).and_then(|digits| digits.parse().ok());
            names.extend(position.map(|position| (path.join("."), position)));
        }
        _ => {}
    }
}
