//! One concrete handle on any [`Env`].
//!
//! Code that is generic over `Env` is compiled once for each environment, so its tests run other
//! machine code than its users do. Code that holds a [`DynEnv`] is compiled once. The price is a
//! virtual call for each hook, and an allocation for each sleep, file call and frame.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use crate::{Env, Task, TimedOut, erased, task, time};

/// The file system of a [`DynEnv`], with the methods of [`Fs`](crate::Fs).
pub type DynFs = dyn erased::Fs;
/// An open file of a [`DynEnv`], with the methods of [`File`](crate::File).
pub type DynFile = Box<dyn erased::File>;
/// A lock that a [`DynFs`] has taken. Dropping it releases the lock.
pub type DynLock = Box<dyn Send + Sync>;
/// A bound address of a [`DynEnv`], with the methods of [`Listener`](crate::Listener).
pub type DynListener = Box<dyn erased::Listener>;
/// A connection of a [`DynEnv`], with the methods of [`Connection`](crate::Connection).
pub type DynConnection = Box<dyn erased::Connection>;

/// Any [`Env`] as one concrete type, with the same methods. Make it with `env.into()`.
///
/// The handle has no state of its own. Each hook does what the environment behind it does, so no bug can
/// be planted through the handle of a real environment.
#[derive(Clone)]
pub struct DynEnv(Arc<dyn erased::Env>);

impl<E: Env> From<E> for DynEnv {
    fn from(env: E) -> Self {
        Self(Arc::new(env))
    }
}

impl Deref for DynEnv {
    type Target = dyn erased::Env;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl fmt::Debug for DynEnv {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DynEnv").finish_non_exhaustive()
    }
}

impl DynEnv {
    /// See [`Env::timeout`].
    pub fn timeout<F: Future>(
        &self,
        limit: Duration,
        future: F,
    ) -> impl Future<Output = Result<F::Output, TimedOut>> + use<F> {
        time::race(future, self.sleep(limit), limit)
    }

    /// See [`Env::spawn`].
    #[track_caller]
    pub fn spawn<F>(&self, future: F) -> Task<F::Output>
    where
        F: Future + Send + 'static,
        F::Output: Send + 'static,
    {
        let (sender, output) = tokio::sync::oneshot::channel();
        Task::new(output, self.launch(Box::pin(task::sending_output(Box::pin(future), sender))))
    }
}
