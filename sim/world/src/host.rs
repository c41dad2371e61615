//! A process that is started again whenever it ends, as a service manager would do.

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crashlab_env::{Abort, Env};
use crashlab_harness::Violation;
use parking_lot::Mutex;

use super::{Node, SimEnv};

#[derive(Default)]
struct Policy {
    restart_delay: Duration,
    backoff_max: Duration,
    on_crash: Option<Box<dyn FnMut() -> Result<(), Violation> + Send>>,
}

impl Policy {
    fn next_delay(&self, previous: Duration, lifetime: Duration) -> Duration {
        let doubled = if lifetime < self.backoff_max { previous * 2 } else { Duration::ZERO };
        doubled.min(self.backoff_max).max(self.restart_delay)
    }
}

/// A process that [`Node::host`] keeps running. It goes on running if this handle is dropped.
pub struct Host {
    policy: Arc<Mutex<Policy>>,
    supervisor: Abort,
}

impl Node {
    /// Runs `main` as the node's process, and starts it again whenever it crashes or returns.
    ///
    /// An error that is a [`Violation`] ends the run. Any other error is noted in the trace.
    #[track_caller]
    pub fn host<F, E>(&self, mut main: impl FnMut(SimEnv) -> F + Send + 'static) -> Host
    where
        F: Future<Output = Result<(), E>> + Send + 'static,
        E: Into<Box<dyn Error + Send + Sync>> + Send + 'static,
    {
        let node = self.clone();
        let policy = Arc::<Mutex<Policy>>::default();
        let shared = policy.clone();
        let supervisor = self.world.env().launch(async move {
            let mut delay = Duration::ZERO;
            loop {
                let started = node.world.now();
                let verdict = match node.run(&mut main).await {
                    Ok(Ok(())) => Ok(()),
                    Ok(Err(error)) => match error.into().downcast::<Violation>() {
                        Ok(violation) => Err(*violation),
                        Err(error) => {
                            node.world.note(format_args!("the process failed: {error}"));
                            Ok(())
                        }
                    },
                    Err(_) => shared.lock().on_crash.as_mut().map_or(Ok(()), |check| check()),
                };
                verdict.unwrap_or_else(|violation| node.world.fail(violation));
                delay = shared.lock().next_delay(delay, node.world.now() - started);
                if !delay.is_zero() {
                    node.world.sleep(delay).await;
                }
            }
        });
        Host { policy, supervisor }
    }
}

impl Host {
    /// Waits this long before each restart. By default it waits only while the node is down.
    pub fn restart_delay(self, delay: Duration) -> Self {
        self.policy.lock().restart_delay = delay;
        self
    }

    /// Doubles the delay, up to `most`, for as long as the process keeps ending sooner than that.
    pub fn restart_backoff(self, most: Duration) -> Self {
        self.policy.lock().backoff_max = most;
        self
    }

    /// Calls `check` after each crash, before the restart. A violation ends the run.
    pub fn on_crash(self, check: impl FnMut() -> Result<(), Violation> + Send + 'static) -> Self {
        self.policy.lock().on_crash = Some(Box::new(check));
        self
    }

    /// Ends the process for good.
    pub fn stop(self) {
        self.supervisor.abort();
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Host").finish_non_exhaustive()
    }
}
