//! Tasks. They are tokio's own, on the process's runtime. Those that are spawned through here also run in a
//! random order, can be stalled, and are listed when a run is stuck.

use std::fmt;
use std::future::poll_fn;
use std::ops::{Deref, DerefMut};
use std::panic::Location;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use crashlab_disk::random::Ratio;
use crashlab_env::Env;
use tokio::task::{AbortHandle, JoinHandle};

use super::running;
use crate::SimEnv;
use crate::env::Process;
use crate::task::Supervised;

/// The times that a task which is next in the queue lets the others go first.
const GIVES_WAY: Ratio = Ratio::HALF;
/// A blocking closure waits up to this long for its thread.
const THREAD_DELAY_MAX_US: u64 = 200;

/// The running process, if it has a runtime. A task that is spawned in one without is reported as the run ends.
fn with_runtime() -> Option<Arc<Process>> {
    running().filter(|process| process.hosted.get().is_some())
}

#[track_caller]
fn supervised<F: Future + Send + 'static>(
    process: Arc<Process>,
    future: F,
) -> impl Future<Output = F::Output> {
    let mut task = Supervised::new(process.clone(), Location::caller(), Box::pin(future));
    poll_fn(move |cx| {
        let has_rivals = process.hosted.get().is_some_and(|hosted| hosted.has_ready_tasks());
        if has_rivals && process.rng.lock().chance(GIVES_WAY) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Pin::new(&mut task).poll(cx)
    })
}

/// Runs `work` in one step, a little later, outside the runtime. Dropping the result aborts it.
#[track_caller]
fn blocking<T: Send + 'static>(
    process: Arc<Process>,
    work: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = T> + Send + 'static {
    let delay = Duration::from_micros(process.rng.lock().below(THREAD_DELAY_MAX_US));
    let (wait, (sender, receiver)) = (process.world.sleep(delay), tokio::sync::oneshot::channel());
    SimEnv::new(process).launch(async move {
        wait.await;
        if !sender.is_closed() {
            _ = sender.send(tokio::task::block_in_place(work));
        }
    });
    async move {
        match receiver.await {
            Ok(output) => output,
            // The process has died, or the run is over.
            Err(_) => std::future::pending().await,
        }
    }
}

#[track_caller]
pub fn spawn<F>(future: F) -> JoinHandle<F::Output>
where
    F: Future + Send + 'static,
    F::Output: Send + 'static,
{
    match with_runtime() {
        Some(process) => tokio::spawn(supervised(process, future)),
        None => tokio::spawn(future),
    }
}

#[track_caller]
pub fn spawn_blocking<F, R>(work: F) -> JoinHandle<R>
where
    F: FnOnce() -> R + Send + 'static,
    R: Send + 'static,
{
    match with_runtime() {
        Some(process) => tokio::spawn(blocking(process, work)),
        None => tokio::task::spawn_blocking(work),
    }
}

#[track_caller]
pub fn block_in_place<F: FnOnce() -> R, R>(work: F) -> R {
    if running().is_some() { work() } else { tokio::task::block_in_place(work) }
}

/// tokio's `JoinSet`, to which it dereferences, with the spawning of this module.
pub struct JoinSet<T>(tokio::task::JoinSet<T>);

impl<T> JoinSet<T> {
    pub fn new() -> Self {
        Self(tokio::task::JoinSet::new())
    }
}

impl<T: 'static> JoinSet<T> {
    #[track_caller]
    pub fn spawn<F>(&mut self, future: F) -> AbortHandle
    where
        F: Future<Output = T> + Send + 'static,
        T: Send,
    {
        match with_runtime() {
            Some(process) => self.0.spawn(supervised(process, future)),
            None => self.0.spawn(future),
        }
    }

    #[track_caller]
    pub fn spawn_blocking<F>(&mut self, work: F) -> AbortHandle
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send,
    {
        match with_runtime() {
            Some(process) => self.0.spawn(blocking(process, work)),
            None => self.0.spawn_blocking(work),
        }
    }

    pub async fn join_all(self) -> Vec<T> {
        self.0.join_all().await
    }
}

impl<T> Deref for JoinSet<T> {
    type Target = tokio::task::JoinSet<T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> DerefMut for JoinSet<T> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl<T> Default for JoinSet<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> fmt::Debug for JoinSet<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<T: Send + 'static, F: Future<Output = T> + Send + 'static> Extend<F> for JoinSet<T> {
    fn extend<I: IntoIterator<Item = F>>(&mut self, futures: I) {
        futures.into_iter().for_each(|future| _ = self.spawn(future));
    }
}

impl<T: Send + 'static, F: Future<Output = T> + Send + 'static> FromIterator<F> for JoinSet<T> {
    fn from_iter<I: IntoIterator<Item = F>>(futures: I) -> Self {
        let mut set = Self::new();
        set.extend(futures);
        set
    }
}
