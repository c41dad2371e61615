//! Waiting until a condition holds.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;

use super::World;

impl World {
    /// Calls `look` every `interval` until it returns `Ok`. Its error says what is still awaited,
    /// which is shown if time runs out.
    pub async fn wait_until(
        &self,
        interval: Duration,
        mut look: impl FnMut() -> Result<(), String>,
    ) {
        while let Err(awaited) = look() {
            self.0.liveness.lock().waiting_for = awaited;
            self.sleep(interval).await;
        }
    }
}

/// State that a scenario's processes share and that outlives their crashes, such as a model.
/// Clones share it, and tasks can wait for it to change.
#[derive(Debug, Default)]
pub struct SharedState<T>(Arc<(Mutex<T>, watch::Sender<()>)>);

impl<T> Clone for SharedState<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> SharedState<T> {
    /// Starts to share `state`.
    pub fn new(state: T) -> Self {
        Self(Arc::new((Mutex::new(state), watch::Sender::new(()))))
    }

    /// Gives the state for reading, or for a change that no task waits for.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.0.lock()
    }

    /// Changes the state, and wakes the tasks that wait for it.
    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let result = change(&mut self.lock());
        self.0.1.send_replace(());
        result
    }

    /// Waits until `look` finds something. It looks now, and after each [`update`](Self::update).
    pub async fn until<R>(&self, mut look: impl FnMut(&T) -> Option<R>) -> R {
        let mut changes = self.0.1.subscribe();
        loop {
            if let Some(found) = look(&self.lock()) {
                return found;
            }
            // This fails only without a sender, and `self` holds one.
            _ = changes.changed().await;
        }
    }
}
