//! The requests that wait, in lines of equal ones.
//!
//! If the first of a line does not fit, none behind it does. Freed room therefore costs one look
//! at each line that could use it, however long the lines are.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::room::Need;
use super::types::{NodeId, Packing, ReservationId, Strategy, Subject};

/// The order of events: a smaller one came earlier.
pub(super) type Serial = u64;

/// Whose room a request can use.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Scope {
    Anywhere,
    Named(String),
    Bundle(ReservationId, Option<usize>),
}

/// All that decides whether a claim fits.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Ask {
    pub need: Need,
    pub scope: Scope,
    pub away_from: Option<NodeId>,
}

impl Ask {
    pub fn new(need: Need, strategy: &Strategy) -> Self {
        let (scope, away_from) = match strategy {
            Strategy::OnNode(name) => (Scope::Named(name.clone()), None),
            Strategy::Bundle(id, bundle) => (Scope::Bundle(*id, *bundle), None),
            Strategy::AwayFrom(node) => (Scope::Anywhere, Some(*node)),
            Strategy::Any | Strategy::Spread(_) | Strategy::Near(_) => (Scope::Anywhere, None),
        };
        Self { need, scope, away_from }
    }
}

/// All that decides whether a reservation fits.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Layout {
    pub bundles: Vec<Need>,
    pub packing: Packing,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Shape {
    Claim(Arc<Ask>),
    Reservation(Arc<Layout>),
}

impl Shape {
    fn scope(&self) -> &Scope {
        match self {
            Self::Claim(ask) => &ask.scope,
            Self::Reservation(_) => &Scope::Anywhere,
        }
    }
}

pub(super) type Waiter = (Serial, Subject);

struct Line {
    waiters: BTreeSet<Waiter>,
    /// When it formed, or last had its turn.
    turn: Serial,
}

/// No line is empty.
#[derive(Default)]
pub(super) struct Queue(BTreeMap<Scope, BTreeMap<Shape, Line>>);

impl Queue {
    pub fn join(&mut self, shape: Shape, waiter: Waiter) {
        let line = self.0.entry(shape.scope().clone()).or_default().entry(shape);
        line.or_insert(Line { waiters: BTreeSet::new(), turn: waiter.0 }).waiters.insert(waiter);
    }

    pub fn leave(&mut self, shape: &Shape, waiter: Waiter) {
        let Some(lines) = self.0.get_mut(shape.scope()) else { return };
        let Some(line) = lines.get_mut(shape) else { return };
        line.waiters.remove(&waiter);
        if line.waiters.is_empty() {
            lines.remove(shape);
        }
        if lines.is_empty() {
            self.0.remove(shape.scope());
        }
    }

    pub fn first(&self, shape: &Shape) -> Option<Waiter> {
        self.0.get(shape.scope())?.get(shape)?.waiters.first().copied()
    }

    /// The first of each line in a scope.
    pub fn firsts(&self, scope: &Scope) -> impl Iterator<Item = (&Shape, Waiter)> {
        let lines = self.0.get(scope).into_iter().flatten();
        lines.filter_map(|(shape, line)| Some((shape, *line.waiters.first()?)))
    }

    /// The first of the line of claims that has gone longest without a turn.
    pub fn take_turn(&mut self, now: Serial) -> Option<(Serial, Arc<Ask>)> {
        let lines = self.0.values_mut().flatten().filter_map(|(shape, line)| match shape {
            Shape::Claim(ask) => Some((ask, line)),
            Shape::Reservation(_) => None,
        });
        let (ask, line) = lines.min_by_key(|(_, line)| line.turn)?;
        line.turn = now;
        Some((line.waiters.first()?.0, ask.clone()))
    }

    /// The scopes in which something waits: all, or those of one reservation.
    pub fn scopes(&self, only: Option<ReservationId>) -> impl Iterator<Item = &Scope> {
        let scopes = match only {
            Some(id) => self.0.range(Scope::Bundle(id, None)..=Scope::Bundle(id, Some(usize::MAX))),
            None => self.0.range::<Scope, _>(..),
        };
        scopes.map(|(scope, _)| scope)
    }
}
