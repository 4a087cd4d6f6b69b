//! The identities of processes and objects.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Bytes from the operating system's secure random source.
pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("Linux always has a random source");
    bytes
}

/// The identity of one process in a cluster. It is never reused.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProcessId(#[serde(with = "postcard::fixint::le")] u64);

impl ProcessId {
    /// A new identity.
    #[doc(hidden)]
    pub fn random() -> Self {
        Self(u64::from_le_bytes(random_bytes()))
    }

    /// Another identity, as good as random, that follows from this one and `number`.
    #[doc(hidden)]
    pub fn derive(self, number: u64) -> Self {
        let mixed = number.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Self(self.0.rotate_left(29).wrapping_mul(0xbf58_476d_1ce4_e5b9) ^ mixed)
    }

    /// A chosen identity, for tests that must replay.
    #[doc(hidden)]
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

impl fmt::Display for ProcessId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl fmt::Debug for ProcessId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The identity of one object: the process that asked for it, and that process's count.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectId {
    origin: ProcessId,
    sequence: u64,
}

#[doc(hidden)]
impl ObjectId {
    pub fn new(origin: ProcessId, sequence: u64) -> Self {
        Self { origin, sequence }
    }

    pub fn origin(self) -> ProcessId {
        self.origin
    }

    pub fn sequence(self) -> u64 {
        self.sequence
    }

    /// Reads what `Display` wrote.
    pub fn parse(text: &str) -> Result<Self, String> {
        let parse = |(origin, sequence): (&str, &str)| {
            Some(Self::new(
                ProcessId(u64::from_str_radix(origin, 16).ok()?),
                sequence.parse().ok()?,
            ))
        };
        let parsed = text.trim().split_once('-').and_then(parse);
        parsed.ok_or_else(|| {
            format!("{text:?} is no object's id, which looks like 00c0ffee00c0ffee-7")
        })
    }

    /// The id that the same origin made `steps` later.
    pub fn after(self, steps: usize) -> Self {
        Self::new(self.origin, self.sequence.wrapping_add(steps as u64))
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.origin, self.sequence)
    }
}

impl fmt::Debug for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
