//! Background tasks: work that must not stop halfway, and the news that one has stopped.

use std::sync::Arc;

use crashlab_env::DynEnv;
use tokio::sync::{oneshot, watch};

/// Runs `work` to its end even if the caller gives up. A file call whose future is dropped can
/// still land later, so whatever lock orders such calls must be held by `work` itself.
pub(crate) async fn uninterrupted<T: Send + 'static>(
    env: &DynEnv,
    work: impl Future<Output = T> + Send + 'static,
) -> Option<T> {
    let (sender, result) = oneshot::channel();
    env.spawn(async move { sender.send(work.await).is_ok() }).detach();
    result.await.ok()
}

/// Why a background task has stopped, for everyone who waits on it.
pub(crate) struct Stopped<E>(Arc<watch::Sender<Option<E>>>);

impl<E> Clone for Stopped<E> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// Held by the task. It gives its reason when dropped, so an abort is reported too.
pub(crate) struct Running<E: Clone> {
    stopped: Stopped<E>,
    pub(crate) reason: E,
}

impl<E: Clone> Stopped<E> {
    /// `reason` stands unless the task finds a better one.
    pub(crate) fn new(reason: E) -> (Self, Running<E>) {
        let stopped = Self(Arc::new(watch::Sender::new(None)));
        (stopped.clone(), Running { stopped, reason })
    }

    pub(crate) fn check(&self) -> Result<(), E> {
        self.0.borrow().clone().map_or(Ok(()), Err)
    }

    pub(crate) async fn wait(&self) -> E {
        let mut changes = self.0.subscribe();
        loop {
            if let Err(reason) = self.check() {
                return reason;
            }
            // The sender is ours, so it cannot have gone.
            _ = changes.changed().await;
        }
    }

    /// Runs `work`, unless the task has stopped or stops first.
    pub(crate) async fn unless<T>(&self, work: impl Future<Output = T>) -> Result<T, E> {
        tokio::select! {
            biased;
            reason = self.wait() => Err(reason),
            output = work => Ok(output),
        }
    }
}

impl<E: Clone> Drop for Running<E> {
    fn drop(&mut self) {
        self.stopped.0.send_replace(Some(self.reason.clone()));
    }
}
