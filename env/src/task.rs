use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::sync::oneshot;

/// The means to stop a launched task. Dropping it leaves the task running.
pub struct Abort(Box<dyn FnOnce() + Send + Sync>);

impl Abort {
    /// Wraps an executor's own way of aborting a task.
    pub fn new(abort: impl FnOnce() + Send + Sync + 'static) -> Self {
        Self(Box::new(abort))
    }

    /// Stops the task at its next await. Its future is dropped soon after, not during this call.
    pub fn abort(self) {
        (self.0)();
    }
}

impl fmt::Debug for Abort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Abort")
    }
}

/// The future is boxed, or this would hold room for it twice. Its type is erased, so that an executor's code is
/// compiled for each type of output and not for each task.
pub(crate) async fn sending_output<T>(
    future: Pin<Box<dyn Future<Output = T> + Send>>,
    sender: oneshot::Sender<T>,
) {
    // A detached task has nobody to tell.
    _ = sender.send(future.await);
}

/// A running task. Await it for its output; drop it to abort it.
#[derive(Debug)]
#[must_use = "a task is aborted when its handle is dropped"]
pub struct Task<T> {
    output: oneshot::Receiver<T>,
    abort: Option<Abort>,
}

impl<T> Task<T> {
    pub(crate) fn new(output: oneshot::Receiver<T>, abort: Abort) -> Self {
        Self { output, abort: Some(abort) }
    }

    /// Lets the task run on without a handle.
    pub fn detach(mut self) {
        self.abort = None;
    }

    /// Aborts the task and waits until it has stopped.
    pub async fn cancel(mut self) {
        if let Some(abort) = self.abort.take() {
            abort.abort();
            _ = (&mut self.output).await;
        }
    }
}

impl<T> Future for Task<T> {
    type Output = Result<T, Cancelled>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let output = std::task::ready!(Pin::new(&mut self.output).poll(cx));
        self.abort = None;
        Poll::Ready(output.map_err(|_| Cancelled))
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        if let Some(abort) = self.abort.take() {
            abort.abort();
        }
    }
}

/// A task ended without an output: it panicked, or its process died.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the task ended without a result")]
#[non_exhaustive]
pub struct Cancelled;
