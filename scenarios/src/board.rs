//! State that a scenario's processes share and that outlives them: a stand-in for the parts of the
//! pipeline that the scenario does not run.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;

pub(crate) struct Board<T>(Arc<(Mutex<T>, watch::Sender<()>)>);

impl<T> Clone for Board<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Board<T> {
    pub(crate) fn new(state: T) -> Self {
        Self(Arc::new((Mutex::new(state), watch::Sender::new(()))))
    }

    /// For reading, and for changes that nobody waits for.
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.0.lock()
    }

    pub(crate) fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let result = change(&mut self.lock());
        self.0.1.send_replace(());
        result
    }

    /// Waits until `look` finds something.
    pub(crate) async fn until<R>(&self, mut look: impl FnMut(&T) -> Option<R>) -> R {
        let mut changes = self.0.1.subscribe();
        loop {
            if let Some(found) = look(&self.lock()) {
                return found;
            }
            // The sender is ours, so it cannot have gone.
            _ = changes.changed().await;
        }
    }
}
