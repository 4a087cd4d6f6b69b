//! Collectives in a group of any size, on one host or with a node for each rank: their time, and
//! the bytes that the busiest rank moves.
//!
//! Rank 0 takes turns between two inputs, so that a round which gives old bytes is noticed. Every
//! rank reads one element in each page of its result, since that may be a view which nothing copied.

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use stayput::collective::{Group, ReduceOp};
use stayput::prelude::*;

use crate::actors::PAGE_BYTES;
use crate::measure::{Samples, seconds_per_round, warm_repeat};
use crate::wire::Bytes;

/// As rank 0's input, it tells the others to stop.
const STOP: f32 = -1.0;
/// The input of every other rank.
const FILLER: f32 = 1.0;

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Operation {
    AllReduce,
    AllGather,
    Broadcast,
}

/// What a name such as `allreduce8_64m_nodes_bytes` asks for.
pub struct Collective {
    operation: Operation,
    pub ranks: u8,
    len_bytes: usize,
    pub is_across_nodes: bool,
    pub counts_bytes: bool,
}

impl Collective {
    pub fn named(workload: &str) -> Option<Self> {
        let mut words = workload.split('_').peekable();
        let first = words.next()?;
        let (operation, ranks) = first.split_at(first.find(|c: char| c.is_ascii_digit())?);
        let collective = Self {
            operation: match operation {
                "allreduce" => Operation::AllReduce,
                "allgather" => Operation::AllGather,
                "broadcast" => Operation::Broadcast,
                _ => return None,
            },
            ranks: ranks.parse().ok().filter(|&ranks| ranks > 1)?,
            len_bytes: match words.next()? {
                "4k" => 4 << 10,
                "8m" => 8 << 20,
                "64m" => 64 << 20,
                _ => return None,
            },
            is_across_nodes: words.next_if_eq(&"nodes").is_some(),
            counts_bytes: words.next_if_eq(&"bytes").is_some(),
        };
        words.next().is_none().then_some(collective)
    }

    async fn start(&self) -> Result<(Vec<MemberHandle>, Group)> {
        let spawn = |rank| {
            let member = Member::spawn(self.operation, self.len_bytes, rank == 0);
            if self.is_across_nodes {
                member.on_node(format!("node-{}", rank + 1)).into_future()
            } else {
                member.into_future()
            }
        };
        let members = try_join_all((0..self.ranks).map(spawn)).await?;
        let group = Group::of(&members).await?;
        Ok((members, group))
    }

    /// Rank 0 times its own loop, as the peer's does.
    pub async fn seconds(&self) -> Result<Samples> {
        let (members, group) = self.start().await?;
        let others = stayput::try_join_all(members[1..].iter().map(|it| it.follow(&group)));
        Ok(tokio::try_join!(members[0].lead(&group).into_future(), others)?.0)
    }

    /// The most that any rank sends or receives in one operation, as a multiple of its input. On one
    /// host only what it receives counts, since lending a view moves nothing.
    pub async fn copies(&self) -> Result<Samples> {
        let (members, group) = self.start().await?;
        let mut number = 0;
        warm_repeat(async || {
            number += 1;
            let before = try_join_all(members.iter().map(moved_bytes)).await?;
            stayput::try_join_all(members.iter().map(|it| it.once(&group, number))).await?;
            let after = try_join_all(members.iter().map(moved_bytes)).await?;
            let moved = after.iter().zip(before).map(|(after, before)| {
                let sent = if self.is_across_nodes { after.sent - before.sent } else { 0 };
                sent.max(after.received - before.received)
            });
            let most = moved.max().context("it has no rank")?;
            let copies = most as f64 / self.len_bytes as f64;
            ensure!(copies >= 1.0, "only {most} bytes were counted");
            Ok(copies)
        })
        .await
    }
}

/// What a rank has sent and received so far, in messages and by every transport.
async fn moved_bytes(member: &MemberHandle) -> Result<Bytes> {
    let stats = stayput::store_stats(member).await?;
    let mut bytes = Bytes { sent: stats.link_sent_bytes, received: stats.link_received_bytes };
    for moved in stats.moved.values() {
        bytes.sent += moved.sent_bytes;
        bytes.received += moved.received_bytes;
    }
    Ok(bytes)
}

/// Rank 0's input in that round.
fn lead_value(number: u32) -> f32 {
    [2.0, 3.0][number as usize % 2]
}

/// The value that all of a tensor's pages have.
fn value_of(tensor: &Tensor) -> Result<f32> {
    let elements = tensor.as_slice::<f32>()?;
    let value = elements[elements.len() - 1];
    ensure!(elements.iter().step_by(PAGE_BYTES / 4).all(|&it| it == value), "mixed values");
    Ok(value)
}

/// Gives rank 0's input, as this rank finds it in the result.
async fn play(operation: Operation, group: &Group, input: &Tensor) -> Result<f32> {
    match operation {
        Operation::AllReduce => {
            let sum = value_of(&group.all_reduce(input, ReduceOp::Sum).await?)?;
            Ok(sum - FILLER * (group.size() - 1) as f32)
        }
        Operation::AllGather => {
            let parts = group.all_gather(input).await?;
            let values = parts.iter().map(value_of).collect::<Result<Vec<_>>>()?;
            ensure!(values[1..] == vec![FILLER; group.size() - 1], "wrong parts {values:?}");
            Ok(values[0])
        }
        Operation::Broadcast => {
            let value = value_of(&group.broadcast(input, 0).await?)?;
            // The root would otherwise be done before the others have the bytes.
            group.barrier().await?;
            Ok(value)
        }
    }
}

struct Member {
    operation: Operation,
    /// For even and for odd rounds.
    inputs: [Tensor; 2],
}

impl Member {
    async fn round(&self, group: &Group, number: u32) -> Result<f32> {
        let found = play(self.operation, group, &self.inputs[number as usize % 2]).await?;
        ensure!(found == lead_value(number) || found == STOP, "wrong result {found}");
        Ok(found)
    }
}

#[stayput::actor]
impl Member {
    fn new(operation: Operation, len_bytes: usize, is_first: bool) -> Result<Self> {
        let full = |value| Tensor::full(&[len_bytes / 4], value);
        let inputs = if is_first {
            [full(lead_value(0))?, full(lead_value(1))?]
        } else {
            let filler = full(FILLER)?;
            [filler.clone(), filler]
        };
        Ok(Self { operation, inputs })
    }

    async fn once(&self, group: Group, number: u32) -> Result<()> {
        self.round(&group, number).await.map(drop)
    }

    async fn lead(&self, group: Group) -> Result<Samples> {
        let round = async |number| self.round(&group, number).await.map(drop);
        let seconds = seconds_per_round(round).await?;
        play(self.operation, &group, &Tensor::full(self.inputs[0].shape(), STOP)?).await?;
        Ok(seconds)
    }

    async fn follow(&self, group: Group) -> Result<()> {
        let mut number = 1;
        while self.round(&group, number).await? != STOP {
            number += 1;
        }
        Ok(())
    }
}
