//! The seam between storage code and the world it runs in.
//!
//! Code that reaches the outside only through [`Env`] runs unchanged on a real machine
//! (`crashlab-real`) and in the simulator (`crashlab-sim`). The suites in [`contract`] run against
//! both, which is what lets a simulated result say something about a real one.
//!
//! Write your code over the trait, or hold the concrete [`DynEnv`] to have it compiled only once.

pub mod contract;
pub mod erased;
mod fs;
mod handle;
mod hooks;
pub mod meta_store;
mod net;
mod object_store;
pub mod shared_log;
mod task;
mod time;

use std::time::{Duration, SystemTime};

pub use fs::{CommitError, DirEntry, File, Fs, OpenMode};
pub use handle::{DynConnection, DynEnv, DynFile, DynFs, DynListener, DynLock};
pub use hooks::{Bug, Limit, Probe};
pub use net::{Connection, FRAME_SIZE_MAX, Listener, Net};
pub use object_store::{BadKey, Condition, ETag, Object, ObjectKey, ObjectStore, Page, StoreError};
pub use task::{Abort, Cancelled, Task};
pub use time::{Instant, TimedOut};

/// One process's view of its machine. Clones are cheap and share that view.
pub trait Env: Clone + Send + Sync + 'static {
    /// The machine's file system.
    type Fs: Fs;
    /// The machine's network.
    type Net: Net;

    /// The machine's file system.
    fn fs(&self) -> &Self::Fs;

    /// The machine's network.
    fn net(&self) -> &Self::Net;

    /// Monotonic time, comparable only within this process.
    fn now(&self) -> Instant;

    /// Calendar time. It can jump either way, so safety must not rest on it.
    fn wall_clock(&self) -> SystemTime;

    /// Completes once [`now`](Self::now) has reached `deadline`.
    fn sleep_until(&self, deadline: Instant) -> impl Future<Output = ()> + Send + use<Self>;

    /// Starts a task that runs until it ends, is aborted or the process dies.
    /// Most code wants [`spawn`](Self::spawn).
    #[track_caller]
    fn launch<F: Future<Output = ()> + Send + 'static>(&self, future: F) -> Abort;

    /// A uniformly random number, fit for ids and jitter.
    fn random(&self) -> u64;

    /// Marks a moment worth reaching. The simulator counts it and can aim faults at it.
    #[inline(always)]
    #[track_caller]
    fn probe(&self, _probe: Probe) {}

    /// Whether to make a legal but unusual choice here. Always false outside the simulator, where
    /// a true answer also counts as a hit of `probe`.
    #[inline(always)]
    #[track_caller]
    fn buggify(&self, _probe: Probe) -> bool {
        false
    }

    /// The value of a limit. It is the usual one outside the simulator, and the same all through a run.
    #[inline(always)]
    fn limit(&self, limit: Limit) -> usize {
        limit.usual()
    }

    /// Whether this run skips the safeguard that `bug` names. Always false outside the simulator.
    #[inline(always)]
    fn planted(&self, _bug: Bug) -> bool {
        false
    }

    /// Completes after `duration`, counted from this call.
    fn sleep(&self, duration: Duration) -> impl Future<Output = ()> + Send + use<Self> {
        self.sleep_until(self.now() + duration)
    }

    /// Runs `future` for at most `limit`, and drops it after that.
    fn timeout<F: Future + Send>(
        &self,
        limit: Duration,
        future: F,
    ) -> impl Future<Output = Result<F::Output, TimedOut>> + Send {
        time::race(future, self.sleep(limit), limit)
    }

    /// Starts a task that is aborted when the returned handle is dropped.
    #[track_caller]
    fn spawn<F>(&self, future: F) -> Task<F::Output>
    where
        F: Future + Send + 'static,
        F::Output: Send + 'static,
    {
        let (sender, output) = tokio::sync::oneshot::channel();
        Task::new(output, self.launch(task::sending_output(Box::pin(future), sender)))
    }
}
