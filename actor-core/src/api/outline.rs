//! Reading a part of an object: some tensors by name, or a slice of one.

use std::collections::BTreeMap;
use std::ops::{Bound, RangeBounds};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{DType, Envelope, Skeleton, Tensor};

use crate::shell::service::{STAYPUT_SERVICES, Service};
use crate::{Error, ObjectRef, Result};

/// How many names an error lists.
const NAMES_SHOWN: usize = 8;

#[allow(unsafe_code, reason = "linkme puts it in a linker section")]
#[linkme::distributed_slice(STAYPUT_SERVICES)]
static DESCRIBE: Service = Service { name: "stayput::outline::describe", run: describe };
#[allow(unsafe_code, reason = "linkme puts it in a linker section")]
#[linkme::distributed_slice(STAYPUT_SERVICES)]
static PICK: Service = Service { name: "stayput::outline::pick", run: pick };

/// What is known of a tensor that has not been fetched.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TensorInfo {
    dtype: DType,
    shape: Vec<usize>,
}

impl TensorInfo {
    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }
}

/// The tensors of an object, by name, and the way to fetch some of them. It holds the object.
///
/// A name is the fields, keys and positions that lead to the tensor, joined by dots:
/// `layers.wte.weight`, `cache.3.0`. A value that is one tensor calls it `""`.
#[derive(Clone, Debug)]
pub struct Outline {
    object: ObjectRef<()>,
    /// Each with its position among the value's.
    tensors: BTreeMap<String, (usize, TensorInfo)>,
}

/// A tensor's position, and the part of it that is wanted.
type Pick = (usize, Option<(usize, Bound<usize>, Bound<usize>)>);

fn describe(value: &Envelope, _: Option<&Envelope>, _: &[u8]) -> Result<Envelope> {
    let (skeleton, tensors) = Skeleton::of(value)?;
    let info = |tensor: &Tensor| TensorInfo { dtype: tensor.dtype(), shape: tensor.shape().into() };
    Envelope::encode(&(skeleton, tensors.iter().map(info).collect::<Vec<_>>()))
}

fn pick(value: &Envelope, _: Option<&Envelope>, argument: &[u8]) -> Result<Envelope> {
    let picks: Vec<Pick> = Service::argument(argument)?;
    let take = |(position, slice): Pick| {
        let tensor = value.value_tensors().get(position);
        let tensor =
            tensor.ok_or_else(|| Error::usage("the object was rebuilt with other tensors"))?;
        Ok(slice.map_or(Ok(tensor.clone()), |(dim, from, to)| tensor.slice(dim, (from, to)))?)
    };
    let mut picked =
        Envelope::encode::<_, Error>(&picks.into_iter().map(take).collect::<Result<Vec<_>>>()?)?;
    picked.transport.clone_from(&value.transport);
    Ok(picked)
}

impl<T: Serialize + DeserializeOwned> ObjectRef<T> {
    /// Waits for the object, and gives the names, types and shapes of its tensors. None of them
    /// moves. Cancel safe.
    pub async fn outline(&self) -> Result<Outline> {
        let (skeleton, infos): (Skeleton, Vec<TensorInfo>) =
            DESCRIBE.call(self, &()).await?.await?;
        let mut tensors = BTreeMap::new();
        for (name, position) in skeleton.names::<T>(infos.len())? {
            if tensors.contains_key(&name) {
                return Err(Error::usage(format!(
                    "two tensors are named {name:?}; rename a key that has a dot"
                )));
            }
            tensors.insert(name, (position, infos[position].clone()));
        }
        Ok(Outline { object: ObjectRef::new(self.slot.clone()), tensors })
    }
}

impl Outline {
    /// Every tensor, in the order of the names.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &TensorInfo)> {
        self.tensors.iter().map(|(name, (_, info))| (name.as_str(), info))
    }

    /// One tensor.
    pub fn get(&self, name: &str) -> Option<&TensorInfo> {
        self.tensors.get(name).map(|(_, info)| info)
    }

    /// Fetches these tensors, in this order, and no others. Cancel safe.
    pub async fn fetch<S: AsRef<str>>(
        &self,
        names: impl IntoIterator<Item = S>,
    ) -> Result<Vec<Tensor>> {
        let picks = names.into_iter().map(|name| Ok((self.position(name.as_ref())?, None)));
        self.pick(picks.collect::<Result<_>>()?).await
    }

    /// Fetches the positions in `range` along dimension `dim` of one tensor, and no other bytes.
    /// Cancel safe.
    pub async fn fetch_slice(
        &self,
        name: &str,
        dim: usize,
        range: impl RangeBounds<usize>,
    ) -> Result<Tensor> {
        let slice = (dim, range.start_bound().cloned(), range.end_bound().cloned());
        Ok(self.pick(vec![(self.position(name)?, Some(slice))]).await?.remove(0))
    }

    fn position(&self, name: &str) -> Result<usize> {
        self.tensors.get(name).map(|&(position, _)| position).ok_or_else(|| {
            let (count, first) = (self.tensors.len(), self.tensors.keys().take(NAMES_SHOWN));
            Error::usage(format!(
                "object {} has no tensor {name:?}; its {count} begin with {:?}",
                self.object.id(),
                first.collect::<Vec<_>>()
            ))
        })
    }

    async fn pick(&self, picks: Vec<Pick>) -> Result<Vec<Tensor>> {
        PICK.call(&self.object, &picks).await?.await
    }
}
