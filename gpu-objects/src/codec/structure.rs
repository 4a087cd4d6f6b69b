//! What the encoder learns of a value that its bytes do not say: where a tuple's parts end, what
//! its tensors are called, and which refs end with it. A process that lacks its type can use those.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize, Serializer};

use super::{CodecError, from_plain, to_plain};
use crate::Hold;

/// It may come from a peer, so none of its positions is known to be in range.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Structure {
    pub(crate) marks: Vec<Mark>,
    /// Each step comes after those that lie inside it.
    pub(crate) steps: Vec<Step>,
    /// The positions of the holds that were written by [`serialize_as_member`].
    pub(crate) members: Vec<usize>,
}

/// The name of the newtype by which the encoder knows members.
pub(super) const MEMBER: &str = "\0Member";

/// For a field whose refs only stand for its value's contents. They are revoked with the value.
pub fn serialize_as_member<T: Serialize, S: Serializer>(
    field: &T,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.serialize_newtype_struct(MEMBER, field)
}

/// How much had been encoded at the end of one part of a tuple.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Mark {
    /// How many tuples the part is in. The marks of its own parts come just before it.
    pub depth: usize,
    pub bytes: usize,
    pub tensors: usize,
    pub holds: usize,
}

/// A field, a key or a position on the way to some tensors.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Step {
    pub label: Label,
    pub tensors: Range<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Label {
    /// A map's key as it is encoded. A field's name is a string key.
    Key(#[serde(with = "serde_bytes")] Vec<u8>),
    /// It is recorded only for an element that has keys inside it.
    Position(usize),
}

impl Label {
    #[cold]
    pub(super) fn of_field(name: &str) -> Result<Self, CodecError> {
        to_plain(name).map(Self::Key)
    }
}

/// The labels on the way to a tensor, the outermost first. Tensors in a plain list share one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Name<'a>(pub Vec<&'a Label>);

impl Structure {
    /// A copy, unless it has nothing to say.
    #[inline]
    pub fn boxed(&self) -> Option<Box<Self>> {
        let is_empty = self.marks.is_empty() && self.steps.is_empty() && self.members.is_empty();
        (!is_empty).then(|| Box::new(self.clone()))
    }

    /// The members among the value's holds.
    pub(crate) fn members_in(&self, holds: &[Hold]) -> Vec<Hold> {
        self.members.iter().filter_map(|&member| holds.get(member).cloned()).collect()
    }

    /// The name of each of the value's `count` tensors.
    pub(crate) fn names(&self, count: usize) -> Vec<Name<'_>> {
        let mut names = vec![Name::default(); count];
        for Step { label, tensors } in self.steps.iter().rev() {
            let inside = names.get_mut(tensors.clone()).unwrap_or_default();
            // Only a peer's false word could be deeper.
            let inside = inside.iter_mut().take_while(|name| name.0.len() < super::DEPTH_LIMIT);
            inside.for_each(|name| name.0.push(label));
        }
        names
    }

    /// The structure of the part of a tuple that has the marks `inner` and lies between two more.
    pub(crate) fn of_part(&self, start: Mark, inner: &[Mark], end: Mark) -> Option<Self> {
        let mark = |mark: &Mark| {
            Some(Mark {
                depth: mark.depth.checked_sub(1)?,
                bytes: mark.bytes.checked_sub(start.bytes)?,
                tensors: mark.tensors.checked_sub(start.tensors)?,
                holds: mark.holds.checked_sub(start.holds)?,
            })
        };
        let step = |Step { label, tensors }: &Step| {
            let [from, to] = [tensors.start, tensors.end].map(|at| at.checked_sub(start.tensors));
            let tensors = from?..to.filter(|_| tensors.end <= end.tensors)?;
            Some(Step { label: label.clone(), tensors })
        };
        let mut steps = Vec::from_iter(self.steps.iter().filter_map(step));
        // The last is the part's position in the tuple.
        steps.pop();
        let members = self.members.iter().filter(|at| (start.holds..end.holds).contains(at));
        let members = members.map(|at| at - start.holds).collect();
        Some(Self { marks: inner.iter().map(mark).collect::<Option<_>>()?, steps, members })
    }
}

impl Name<'_> {
    /// The labels, with dots between them.
    pub fn joined(&self) -> String {
        let show = |label: &&Label| match label {
            Label::Position(position) => position.to_string(),
            Label::Key(key) => from_plain(key)
                .or_else(|_| from_plain(key).map(|number: i128| number.to_string()))
                .unwrap_or_else(|_| format!("{key:?}")),
        };
        Vec::from_iter(self.0.iter().map(show)).join(".")
    }
}

impl fmt::Display for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.joined())
    }
}
