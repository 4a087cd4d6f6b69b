//! The kinds of fault, and how one is picked.

use std::time::Duration;

use anyhow::{Context, Result};
use fastrand::Rng;
use stayput::chaos::{Effect, Point, Process, crash_node, cut_node, freeze_node};

use crate::stage::{NODES, Stage};

/// Longer than any round, so that nothing but detection can end what waits on it.
const FOR_GOOD: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Kill,
    Freeze,
    Partition,
    OneWayPartition,
    Loss,
    Delay,
    NodeCrash,
    NodeFreeze,
    NodeCut,
    /// The next four need a real cluster. None of them may cost anything, if it comes alone.
    NodeReset,
    HeadReset,
    CableOut,
    HeadRestart,
    /// It is set at a point that the worker may never reach.
    Trap(Point, Effect),
}

pub const HARMLESS: [Kind; 4] =
    [Kind::NodeReset, Kind::HeadReset, Kind::CableOut, Kind::HeadRestart];

#[derive(Debug)]
pub struct Fault {
    pub kind: Kind,
    /// A position among the workers that may be hit.
    pub victim: usize,
    other: usize,
    pub node: &'static str,
    pub duration: Duration,
}

impl Fault {
    /// Half of them outlast the detection time.
    pub fn pick(victims: usize, detection: Duration, rng: &mut Rng) -> Self {
        let duration = detection.mul_f64(rng.f64() * 2.4);
        let point = Point::ALL[rng.usize(..Point::ALL.len())];
        let can_fail = matches!(point, Point::Describe | Point::Receive | Point::Land);
        let kind = match rng.u8(..32) {
            0..5 => Kind::Kill,
            5..8 => Kind::Freeze,
            8..11 => Kind::Partition,
            11..14 => Kind::OneWayPartition,
            14..18 => Kind::Loss,
            18..22 => Kind::Delay,
            22 => Kind::NodeCrash,
            23 => Kind::NodeFreeze,
            24 => Kind::NodeCut,
            25..29 => Kind::Trap(point, Effect::Crash),
            _ if can_fail && rng.bool() => Kind::Trap(point, Effect::Error),
            _ => Kind::Trap(point, Effect::Stall(duration)),
        };
        let victim = rng.usize(..victims);
        let other = (victim + rng.usize(1..victims)) % victims;
        Self { kind, victim, other, node: NODES[rng.usize(..NODES.len())], duration }
    }

    /// A cable is out for most of the detection time.
    pub fn pick_harmless(kind: Kind, victims: usize, detection: Duration, rng: &mut Rng) -> Self {
        Self { kind, duration: detection.mul_f64(0.8), ..Self::pick(victims, detection, rng) }
    }

    /// One that ends only when its victim is killed.
    pub fn pick_lasting(victims: usize, rng: &mut Rng) -> Self {
        let kind = [Kind::Freeze, Kind::OneWayPartition][rng.usize(..2)];
        Self { kind, duration: FOR_GOOD, ..Self::pick(victims, Duration::ZERO, rng) }
    }

    pub fn kill(victim: usize) -> Self {
        Self { kind: Kind::Kill, victim, other: victim, node: "", duration: Duration::ZERO }
    }

    pub fn may_kill_its_victim(&self) -> bool {
        matches!(self.kind, Kind::Kill | Kind::Trap(_, Effect::Crash))
    }

    pub fn may_kill_its_node(&self) -> bool {
        matches!(self.kind, Kind::NodeCrash | Kind::NodeFreeze | Kind::NodeCut | Kind::CableOut)
    }

    /// False if an earlier fault is in the way.
    pub async fn inject(&self, victims: &[Process], stage: &Stage) -> Result<bool> {
        let [victim, other] = [self.victim, self.other].map(|at| &victims[at]);
        let Self { node, duration, .. } = *self;
        let wires = stage.wires.as_ref().context("this fault needs a real cluster");
        let injected = match self.kind {
            Kind::NodeReset => return wires?.reset(Some(node)).await,
            Kind::HeadReset => return wires?.reset(None).await,
            Kind::CableOut => return wires?.pull_cable(node, duration).await,
            Kind::HeadRestart => return wires?.restart_head().await,
            Kind::Kill => victim.crash().await,
            Kind::Freeze => victim.freeze(duration).await,
            Kind::Partition => victim.partition(other, duration).await,
            Kind::OneWayPartition => victim.cut_from(other, duration).await,
            Kind::Loss => victim.lose_from(other, 0.3, duration).await,
            Kind::Delay => victim.delay_from(other, duration / 20, duration).await,
            Kind::NodeCrash => crash_node(node).await,
            Kind::NodeFreeze => freeze_node(node, duration).await,
            Kind::NodeCut => cut_node(node, duration).await,
            Kind::Trap(point, effect) => victim.fail_at(point, effect).await,
        };
        Ok(injected.is_ok())
    }
}
