//! The kinds of pair, and one real transfer after another between two actors of each.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use stayput::collective::Group;
use stayput::{BoxError, store_stats};

use super::end::{End, EndHandle, LEN_BYTES, ROUNDS};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pair {
    Host,
    HostApart,
    OneGpu,
    TwoGpus,
    GpusApart,
    GroupApart,
    Broadcast,
}

impl Pair {
    pub const ALL: [Self; 7] = [
        Self::Host,
        Self::HostApart,
        Self::OneGpu,
        Self::TwoGpus,
        Self::GpusApart,
        Self::GroupApart,
        Self::Broadcast,
    ];

    pub fn title(self) -> &'static str {
        match self {
            Self::Host => "host to host, on one machine",
            Self::HostApart => "host to host, as between machines",
            Self::OneGpu => "within one GPU",
            Self::TwoGpus => "GPU to GPU, on one machine",
            Self::GpusApart => "GPU to GPU, as between machines",
            Self::GroupApart => "GPUs of a group, as between machines",
            Self::Broadcast => "a group's broadcast, on one machine",
        }
    }

    pub fn gpus_needed(self) -> usize {
        match self {
            Self::Host | Self::HostApart => 0,
            Self::OneGpu | Self::GpusApart => 1,
            Self::TwoGpus | Self::GroupApart | Self::Broadcast => 2,
        }
    }

    /// Whether the two share no memory.
    pub fn is_apart(self) -> bool {
        matches!(self, Self::HostApart | Self::GpusApart | Self::GroupApart)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Measured {
    /// The transport, or the group's backend.
    pub path: String,
    pub reason: String,
    pub bytes_per_second: f64,
}

async fn spawn(pair: Pair, gpus: usize, name: &str) -> Result<EndHandle, BoxError> {
    let mut spawn = match pair {
        Pair::Host | Pair::HostApart => End::spawn(),
        _ => End::spawn().gpus(if pair == Pair::OneGpu || gpus == 1 { 0.5 } else { 1.0 }),
    };
    if pair.is_apart() {
        spawn = spawn.env("STAYPUT_MEMORY_DOMAIN", name);
        // UCX knows no domains, and would go through memory.
        if std::env::var_os("UCX_TLS").is_none_or(|value| value.is_empty()) {
            spawn = spawn.env("UCX_TLS", "^sm,cuda_ipc");
        }
    }
    Ok(spawn.await?)
}

pub async fn measure(pair: Pair, gpus: usize) -> Result<Measured, BoxError> {
    let producer = spawn(pair, gpus, "producer").await?;
    let consumer = spawn(pair, gpus, "consumer").await?;
    if pair == Pair::OneGpu && producer.gpu().await? != consumer.gpu().await? {
        return Err("the two actors were given different GPUs".into());
    }
    let group = match pair {
        Pair::GroupApart | Pair::Broadcast => Some(Group::of([&producer, &consumer]).await?),
        _ => None,
    };
    between(&producer, &consumer, group.as_ref().filter(|_| pair == Pair::Broadcast)).await
}

/// The speed is that of the best round, since the first also connects and maps.
pub async fn between(
    producer: &EndHandle,
    consumer: &EndHandle,
    broadcaster: Option<&Group>,
) -> Result<Measured, BoxError> {
    let mut best = Duration::MAX;
    for round in 0..ROUNDS {
        let tensor = producer.make(round);
        producer.gpu().await?;
        best = best.min(match broadcaster {
            None => consumer.fetch(tensor, round).await?,
            Some(group) => {
                let heard = consumer.listen(group.clone(), round);
                producer.broadcast(group.clone(), tensor).await?;
                heard.await?
            }
        });
    }

    let (path, reason) = match broadcaster {
        Some(group) => (group.backend().to_owned(), group.backend_reason().to_owned()),
        None => {
            let choice = store_stats(consumer).await?.paths.pop().ok_or("no path was chosen")?;
            (choice.transport, choice.reason)
        }
    };
    Ok(Measured { path, reason, bytes_per_second: LEN_BYTES as f64 / best.as_secs_f64() })
}
