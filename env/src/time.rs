use std::ops::{Add, Sub};
use std::time::Duration;

/// A reading of a process's monotonic clock. Arithmetic on it saturates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(Duration);

impl Instant {
    /// The instant `elapsed` after the clock's arbitrary origin.
    pub const fn from_origin(elapsed: Duration) -> Self {
        Self(elapsed)
    }

    /// The time since the clock's origin.
    pub const fn since_origin(self) -> Duration {
        self.0
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration))
    }
}

impl Sub for Instant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

/// Runs `future` until `expiry` completes, which it does after `limit`.
pub(crate) async fn race<F: Future>(
    future: F,
    expiry: impl Future<Output = ()>,
    limit: Duration,
) -> Result<F::Output, TimedOut> {
    tokio::select! {
        biased;
        output = future => Ok(output),
        () = expiry => Err(TimedOut(limit)),
    }
}

/// A future did not finish within its limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("timed out after {0:?}")]
pub struct TimedOut(pub(crate) Duration);
