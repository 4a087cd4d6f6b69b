//! The versions of a name that are kept: the latest, and a few that readers still need.

use std::sync::Arc;

use stayput_actor_core::ObjectRef;

use crate::agreement::{MemberId, Numbering, VersionId};
use crate::reshard::{Description, Layout, Pieces, ReshardError, fingerprint};
use crate::versions::protocol::{Edition, Holder, Packed, Report, Value};

/// How many older versions are kept only for the sake of deltas. Each is a copy of the weights at
/// the trainers, so a reader that is further behind gets whole blocks.
const BASES_LIMIT: usize = 2;

/// One publisher's pieces of a step.
pub(super) struct Part {
    pub publisher: MemberId,
    pub node: Option<String>,
    pub pieces: ObjectRef<Pieces>,
    pub descriptions: Arc<[Description]>,
    /// These two are as in an offer.
    pub serial: u64,
    pub since: Vec<u64>,
}

pub(super) struct Kept {
    pub id: VersionId,
    pub parts: Vec<Arc<Part>>,
    layout: (u64, Arc<Layout>),
    written: Vec<u64>,
    value: Option<Value>,
}

pub(super) struct History {
    pub numbering: Numbering,
    /// The oldest first.
    kept: Vec<Kept>,
}

impl History {
    pub fn new(origin: u64) -> Self {
        Self { numbering: Numbering { origin, last: 0 }, kept: Vec::new() }
    }

    pub fn latest(&self) -> Option<&Kept> {
        self.kept.last()
    }

    fn get(&self, id: VersionId) -> Option<&Kept> {
        self.kept.iter().find(|kept| kept.id == id)
    }

    /// Makes the parts the latest version, unless they disagree or leave some of a tensor out.
    pub fn add(
        &mut self,
        step: Option<u64>,
        parts: Vec<Arc<Part>>,
        value: Option<Value>,
    ) -> Result<VersionId, ReshardError> {
        let is_split_alike = |last: &&Kept| {
            let is_same =
                |(a, b): (&Arc<Part>, &Arc<Part>)| Arc::ptr_eq(&a.descriptions, &b.descriptions);
            last.parts.len() == parts.len() && last.parts.iter().zip(&parts).all(is_same)
        };
        let layout = match self.latest().filter(is_split_alike) {
            Some(last) => last.layout.clone(),
            None => {
                let layout = Layout::of(parts.iter().map(|part| &*part.descriptions))?;
                layout.check_covered()?;
                (fingerprint(&layout.splits), Arc::new(layout))
            }
        };
        let id = self.numbering.next(step);
        let written = self.written(&layout.1, &parts, id.number);
        self.kept.push(Kept { id, parts, layout, written, value });
        Ok(id)
    }

    /// A tensor is as it was if each of its pieces is as in its publisher's part of the last version.
    fn written(&self, layout: &Layout, parts: &[Arc<Part>], number: u64) -> Vec<u64> {
        let Some(last) = self.latest() else { return vec![number; layout.tensors.len()] };
        let names = Vec::from_iter(last.layout.1.tensors.keys());
        let is_old = |(holder, piece): (usize, usize)| {
            let (now, before) = (&parts[holder], last.parts.get(holder));
            before.is_some_and(|before| {
                before.publisher == now.publisher
                    && now.since.get(piece).is_some_and(|&since| since <= before.serial)
            })
        };
        let written = layout.tensors.iter().map(|(name, whole)| match names.binary_search(&name) {
            Ok(at) if whole.holders().all(is_old) => last.written[at],
            _ => number,
        });
        written.collect()
    }

    /// Frees all but the latest, those that are being fetched, and the newest of the bases.
    pub fn keep_only(&mut self, under_way: &[VersionId], bases: &[VersionId]) {
        let Some(latest) = self.kept.pop() else { return };
        let bases = self.kept.iter().rev().map(|kept| kept.id).filter(|id| bases.contains(id));
        let bases = Vec::from_iter(bases.take(BASES_LIMIT));
        self.kept.retain(|kept| under_way.contains(&kept.id) || bases.contains(&kept.id));
        self.kept.push(latest);
    }

    /// A version that is kept, for a reader.
    pub fn edition(&self, id: VersionId, reader: &Report) -> Edition {
        let kept = self.get(id).expect("a version is kept while it is the latest or under way");
        let base = reader.holds.and_then(|holds| self.get(holds));
        let holder = |(at, part): (usize, &Arc<Part>)| {
            let old = base.and_then(|base| base.parts.get(at));
            let old = old.filter(|old| old.publisher == part.publisher);
            let base = old.map(|old| old.pieces.id());
            Holder { pieces: part.pieces.clone(), base, node: part.node.clone() }
        };
        let (fingerprint, layout) = kept.layout.clone();
        Edition {
            id,
            layout: (reader.layout != Some(fingerprint)).then_some((fingerprint, Packed(layout))),
            written: kept.written.clone(),
            holders: kept.parts.iter().enumerate().map(holder).collect(),
            base: base.map(|base| base.id),
            value: kept.value.clone(),
        }
    }
}
