//! Faults that a test puts on what one process hears from another.

use std::io;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::random_bytes;
use tokio::time::{Instant, sleep, sleep_until};

/// What happens to incoming frames for a while.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Impairment {
    /// None arrives.
    Cut,
    /// Each is lost, with its pipe, with this probability.
    Loss(f64),
    /// Each burst of them is this late.
    Delay(Duration),
}

impl Impairment {
    /// Passes one frame. `starts_burst` says that the reader had to wait for it.
    pub(super) async fn pass(self, until: Instant, starts_burst: bool) -> io::Result<()> {
        let draw = || f64::from(u32::from_le_bytes(random_bytes())) / f64::from(u32::MAX);
        match self {
            _ if Instant::now() >= until => {}
            Self::Cut => sleep_until(until).await,
            Self::Loss(probability) if draw() < probability => {
                return Err(io::Error::other("an injected loss"));
            }
            Self::Delay(delay) if starts_burst => sleep(delay).await,
            Self::Loss(_) | Self::Delay(_) => {}
        }
        Ok(())
    }
}
