//! A process's monotonic clock, which a fault can make run fast or slow.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

#[derive(Clone, Copy)]
struct Pace {
    /// The true time at which this pace began, and what the clock read then.
    since: Duration,
    reading: Duration,
    percent: u32,
}

pub(super) struct Clock {
    drifts: AtomicBool,
    pace: Mutex<Pace>,
}

impl Clock {
    pub(super) fn new() -> Self {
        let pace = Pace { since: Duration::ZERO, reading: Duration::ZERO, percent: 100 };
        Self { drifts: AtomicBool::new(false), pace: Mutex::new(pace) }
    }

    fn pace(&self) -> Option<Pace> {
        self.drifts.load(Ordering::Relaxed).then(|| *self.pace.lock())
    }

    /// From the true time `now` on, it runs at this share of the true rate.
    pub(super) fn drift(&self, now: Duration, percent: u32) {
        let reading = self.read(now);
        *self.pace.lock() = Pace { since: now, reading, percent };
        self.drifts.store(true, Ordering::Relaxed);
    }

    pub(super) fn read(&self, now: Duration) -> Duration {
        self.pace().map_or(now, |pace| pace.reading + (now - pace.since) * pace.percent / 100)
    }

    /// A true time by which, at its present pace, it has reached `reading`.
    pub(super) fn reaches(&self, reading: Duration) -> Duration {
        self.pace().map_or(reading, |pace| {
            let left = reading.saturating_sub(pace.reading) / pace.percent;
            pace.since.saturating_add((left + Duration::from_nanos(1)).saturating_mul(100))
        })
    }
}
