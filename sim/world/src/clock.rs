//! A process's monotonic clock, which a fault can make run fast or slow, and a node's calendar, which
//! a fault can make jump.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

/// Every run starts here on the calendar: 2026-01-01, 00:00 UTC.
pub(crate) const EPOCH: Duration = Duration::from_secs(1_767_225_600);

/// How many milliseconds a node's calendar is from the true one. Clones share that.
#[derive(Clone, Default)]
pub(crate) struct Calendar(Arc<AtomicI64>);

impl Calendar {
    pub(crate) fn jump(&self, millis: i64) {
        self.0.fetch_add(millis, Ordering::Relaxed);
    }

    /// What it reads when the monotonic clock reads `elapsed`.
    pub(crate) fn read(&self, elapsed: Duration) -> SystemTime {
        let now = EPOCH + elapsed;
        let offset = self.0.load(Ordering::Relaxed);
        let by = Duration::from_millis(offset.unsigned_abs());
        SystemTime::UNIX_EPOCH + if offset < 0 { now.saturating_sub(by) } else { now + by }
    }
}

#[derive(Clone, Copy)]
struct Pace {
    /// The true time at which this pace began, and what the clock read then.
    since: Duration,
    reading: Duration,
    percent: u32,
}

pub(crate) struct Clock {
    drifts: AtomicBool,
    pace: Mutex<Pace>,
}

impl Clock {
    pub(crate) fn new() -> Self {
        let pace = Pace { since: Duration::ZERO, reading: Duration::ZERO, percent: 100 };
        Self { drifts: AtomicBool::new(false), pace: Mutex::new(pace) }
    }

    fn pace(&self) -> Option<Pace> {
        self.drifts.load(Ordering::Relaxed).then(|| *self.pace.lock())
    }

    /// From the true time `now` on, it runs at this share of the true rate.
    pub(crate) fn drift(&self, now: Duration, percent: u32) {
        let reading = self.read(now);
        *self.pace.lock() = Pace { since: now, reading, percent };
        self.drifts.store(true, Ordering::Relaxed);
    }

    pub(crate) fn read(&self, now: Duration) -> Duration {
        self.pace().map_or(now, |pace| pace.reading + (now - pace.since) * pace.percent / 100)
    }

    /// A true time by which, at its present pace, it has reached `reading`.
    pub(crate) fn reaches(&self, reading: Duration) -> Duration {
        self.pace().map_or(reading, |pace| {
            let left = reading.saturating_sub(pace.reading) / pace.percent;
            pace.since.saturating_add((left + Duration::from_nanos(1)).saturating_mul(100))
        })
    }
}
