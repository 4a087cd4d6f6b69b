//! An actor that makes a model's weights on its device, or takes them there.

use std::collections::BTreeMap;

use stayput::Result;
use stayput::prelude::*;

pub type Layers = BTreeMap<String, Tensor>;

#[derive(Default)]
pub struct Model(Option<Layers>);

#[stayput::actor]
impl Model {
    /// 9,880,000 bytes. One layer has no elements.
    pub fn weights(&self, step: usize) -> Result<Layers> {
        let layer = |n: usize| {
            let tensor = Tensor::from_fn(&[n * n, 1000], |i| (i + n + step) as f32)?;
            Ok((format!("layer.{n}"), tensor.to_device(Device::current())?))
        };
        (0..20).map(layer).collect()
    }

    /// Whether they are those of the step. From the second time on they go into its own buffers.
    pub async fn load(&mut self, weights: ObjectRef<Layers>, step: usize) -> Result<bool> {
        let copy = |(name, tensor): (String, Tensor)| Ok((name, tensor.copy()?));
        let layers = match self.0.take() {
            Some(buffers) => weights.fetch().into_buffers(buffers).await?,
            None => weights.await?.into_iter().map(copy).collect::<Result<_>>()?,
        };
        Ok(self.weights(step)? == *self.0.insert(layers))
    }
}
