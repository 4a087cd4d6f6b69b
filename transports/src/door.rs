//! What a listener does about those who have not yet proved that they are members.
//!
//! Invariants:
//! 1. A listener holds at most `PLACES` unproved connections, and one more that waits for a place.
//!    So strangers cannot use up the process's descriptors.
//! 2. A connection loses its place only after `GRACE`, so members that arrive together just queue.

use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{sleep, timeout};

const PLACES: usize = 128;
/// How long a connection has for its proof while others wait for a place.
const GRACE: Duration = Duration::from_secs(3);
/// How long it has otherwise.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long to wait after a failed accept, which mostly means that descriptors ran out.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);
/// The least time between two lines about one kind of listener.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// One listener's places.
pub struct Door {
    places: Arc<Semaphore>,
    is_crowded: watch::Sender<bool>,
}

/// The right to attempt a proof.
pub struct Place {
    _place: OwnedSemaphorePermit,
    is_crowded: watch::Receiver<bool>,
}

impl Default for Door {
    fn default() -> Self {
        Self { places: Arc::new(Semaphore::new(PLACES)), is_crowded: watch::Sender::new(false) }
    }
}

impl Door {
    /// The next connection that `accept` gives, once it has a place.
    pub async fn next<T, F>(&self, accept: impl Fn() -> F) -> (T, Place)
    where
        F: Future<Output = io::Result<T>>,
    {
        let connection = loop {
            match accept().await {
                Ok(connection) => break connection,
                Err(_) => sleep(ACCEPT_RETRY_DELAY).await,
            }
        };
        self.is_crowded.send_replace(self.places.available_permits() == 0);
        let place = self.places.clone().acquire_owned().await.expect("it is never closed");
        self.is_crowded.send_replace(false);
        (connection, Place { _place: place, is_crowded: self.is_crowded.subscribe() })
    }
}

impl Place {
    /// Runs the proof, unless it takes too long.
    pub async fn prove<T>(mut self, proof: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let too_long = async {
            sleep(GRACE).await;
            let _ = timeout(PATIENCE - GRACE, self.is_crowded.wait_for(|is| *is)).await;
        };
        tokio::select! {
            biased;
            proved = proof => proved,
            () = too_long => Err(io::Error::new(io::ErrorKind::TimedOut, "it gave no proof in time")),
        }
    }
}

/// Tells standard error of the strangers that one kind of listener has refused.
pub(crate) struct Refusals {
    what: &'static str,
    /// When the last line was written, and how many refusals have had none since.
    last: Mutex<(Option<Instant>, u64)>,
}

impl Refusals {
    pub const fn new(what: &'static str) -> Self {
        Self { what, last: Mutex::new((None, 0)) }
    }

    pub fn log(&self, from: SocketAddr, cause: impl Display) {
        if let Some(line) = self.line(Instant::now(), from, cause) {
            stayput_gpu_objects::log!(WARN, "{line}");
        }
    }

    fn line(&self, now: Instant, from: SocketAddr, cause: impl Display) -> Option<String> {
        let mut last = self.last.lock();
        if last.0.is_some_and(|at| now - at < LOG_INTERVAL) {
            last.1 += 1;
            return None;
        }
        let more = match std::mem::replace(&mut *last, (Some(now), 0)).1 {
            0 => String::new(),
            count => format!("; {count} more were refused since the last such line"),
        };
        // A stranger can choose words of the cause.
        let cause: String = cause.to_string().chars().take(200).collect();
        Some(format!(
            "refused {} from {from}, which did not prove that it has this cluster's \
             secret ({}){more}",
            self.what,
            cause.replace(char::is_control, " "),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refusals_are_counted_between_lines_and_their_causes_stay_on_one() {
        let (refusals, start) = (Refusals::new("a link"), Instant::now());
        let line = |seconds, cause| {
            refusals.line(start + Duration::from_secs(seconds), ([127, 0, 0, 2], 9).into(), cause)
        };
        assert!(line(0, "a\n\x1b[2Jb").unwrap().ends_with("secret (a  [2Jb)"));
        assert_eq!([line(1, "c"), line(9, "d")], [None, None]);
        assert!(line(10, "e").unwrap().contains("(e); 2 more were refused"));
        assert!(line(20, "f").unwrap().ends_with("(f)"));
    }
}
