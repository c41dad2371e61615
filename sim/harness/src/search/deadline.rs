//! When a search over crash points must end. A finding can bring that forward while its threads run.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// By default it never comes.
#[derive(Default)]
pub(crate) struct Deadline(Mutex<Option<Instant>>);

impl Deadline {
    /// Makes it come after `time`, unless it comes sooner already.
    pub(crate) fn bring_within(&self, time: Duration) {
        let mut deadline = self.0.lock();
        *deadline = deadline.into_iter().chain(Instant::now().checked_add(time)).min();
    }

    pub(crate) fn has_passed(&self) -> bool {
        self.0.lock().is_some_and(|deadline| Instant::now() >= deadline)
    }
}
