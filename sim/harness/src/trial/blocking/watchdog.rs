//! Notices a workload or a check that never returns. They run on the caller's thread, which cannot be
//! stopped, so all that can be done is to say which plan hangs and to end the process.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use crate::plan::Plan;
use crate::run::WATCHDOG_TICK;

/// The plan that is running, and for how long it has been.
type Running = Mutex<Option<(Plan, Duration)>>;

pub(crate) struct Watchdog(Arc<Running>);

/// The watchdog counts for as long as this lives.
pub(super) struct Watched<'a>(&'a Watchdog);

impl Watchdog {
    /// `on_hang` is called on another thread, once one run has taken `limit`.
    pub(crate) fn start(limit: Duration, on_hang: impl FnOnce(Plan) + Send + 'static) -> Self {
        let running = Arc::<Running>::default();
        let watched = Arc::downgrade(&running);
        std::thread::spawn(move || wait_for_hang(&watched, limit).map(on_hang));
        Self(running)
    }

    pub(super) fn watch(&self, plan: &Plan) -> Watched<'_> {
        *self.0.lock() = Some((plan.clone(), Duration::ZERO));
        Watched(self)
    }
}

impl Drop for Watched<'_> {
    fn drop(&mut self) {
        *self.0.0.lock() = None;
    }
}

fn wait_for_hang(running: &Weak<Running>, limit: Duration) -> Option<Plan> {
    loop {
        std::thread::sleep(WATCHDOG_TICK);
        if let Some((plan, taken)) = &mut *running.upgrade()?.lock() {
            *taken += WATCHDOG_TICK;
            if *taken > limit {
                return Some(plan.clone());
            }
        }
    }
}
