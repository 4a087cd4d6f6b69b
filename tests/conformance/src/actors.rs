//! The actors that the cases run. Tensors only ever move between them, never to the test.

use std::time::Duration;

use stayput::prelude::*;
use stayput::{Error, Result, TensorError};
use tokio::sync::Notify;

use crate::Sample;

pub(crate) type Object = ObjectRef<Vec<Tensor>>;

/// What a consumer found.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Verdict {
    Exact,
    Wrong(String),
    Failed(Error),
}

fn on_device(samples: &[Sample]) -> Result<Vec<Tensor>, TensorError> {
    samples.iter().map(|sample| sample.tensor().to_device(Device::current())).collect()
}

fn judge(fetched: Result<Vec<Tensor>>, samples: &[Sample]) -> Verdict {
    let tensors = match fetched {
        Ok(tensors) if tensors.len() == samples.len() => tensors,
        Ok(tensors) => return Verdict::Wrong(format!("{} tensors arrived", tensors.len())),
        Err(error) => return Verdict::Failed(error),
    };
    let is_wrong = |(tensor, sample): &(&Tensor, &Sample)| {
        tensor.device() != Device::current() || **tensor != sample.tensor()
    };
    match tensors.iter().zip(samples).find(is_wrong) {
        Some((tensor, sample)) => Verdict::Wrong(format!("{tensor:?} is not {sample:?}")),
        None => Verdict::Exact,
    }
}

/// One end of a transport.
#[derive(Default)]
pub(crate) struct End;

#[stayput::actor(lane(reads, limit = 64, unordered))]
impl End {
    pub(crate) fn make(&self, samples: Vec<Sample>) -> Result<Vec<Tensor>, TensorError> {
        on_device(&samples)
    }

    #[stayput(lane = reads)]
    pub(crate) fn take(&self, tensors: Vec<Tensor>, samples: Vec<Sample>) -> Verdict {
        judge(Ok(tensors), &samples)
    }

    #[stayput(lane = reads)]
    pub(crate) async fn read(&self, object: Object, samples: Vec<Sample>) -> Verdict {
        judge(object.await, &samples)
    }

    pub(crate) async fn pass_on(
        &self,
        object: Object,
        to: EndHandle,
        samples: Vec<Sample>,
    ) -> Verdict {
        to.read(object, samples).await.unwrap_or_else(Verdict::Failed)
    }

    #[stayput(lane = reads)]
    pub(crate) async fn read_into(&self, object: Object, samples: Vec<Sample>) -> Result<Verdict> {
        let buffers = on_device(&samples.iter().map(Sample::other).collect::<Vec<_>>())?;
        Ok(judge(object.fetch().into_buffers(buffers).await.map_err(Error::from), &samples))
    }

    /// Drops fetches later and later until one finishes, and counts those that it dropped.
    #[stayput(lane = reads)]
    pub(crate) async fn read_impatiently(
        &self,
        object: Object,
        samples: Vec<Sample>,
    ) -> (u32, Verdict) {
        let (mut dropped, mut patience) = (0, Duration::ZERO);
        loop {
            match object.fetch().timeout(patience).await {
                Err(Error::Timeout { .. }) => dropped += 1,
                fetched => return (dropped, judge(fetched, &samples)),
            }
            patience += patience / 2 + Duration::from_micros(50);
        }
    }
}

/// Keeps a call's argument, and so its result, unfinished until it is opened.
#[derive(Default)]
pub(crate) struct Latch(Notify);

#[stayput::actor(lane(both, limit = 2))]
impl Latch {
    #[stayput(lane = both)]
    pub(crate) async fn hold(&self, samples: Vec<Sample>) -> Vec<Sample> {
        self.0.notified().await;
        samples
    }

    #[stayput(lane = both)]
    pub(crate) async fn open(&self) {
        self.0.notify_one();
    }
}
