//! The devices that a suite runs on.

/// What each end of a transport is given, as for [`stayput::Spawn::accelerator`].
#[derive(Clone, Debug)]
pub struct Devices {
    pub(crate) kind: String,
    pub(crate) amount: f64,
    pub(crate) in_groups: bool,
}

impl Devices {
    /// A case has up to four ends. With a quarter each they share one device, and with a whole one
    /// each they need four.
    pub fn new(kind: impl Into<String>, amount: f64) -> Self {
        Self { kind: kind.into(), amount, in_groups: false }
    }

    /// Puts every two ends in a collective group, for a transport that needs one.
    pub fn in_groups(self) -> Self {
        Self { in_groups: true, ..self }
    }

    /// Host memory at every end.
    pub fn host() -> Self {
        Self::new("cpu", 0.0)
    }
}
