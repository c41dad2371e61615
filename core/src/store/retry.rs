//! A store behind retries and a deadline.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use crashlab_env::{
    Condition, DynEnv, ETag, Object, ObjectKey, ObjectStore, Page, Probe, StoreError,
};

pub(super) const RETRIED: Probe = Probe::new("store-retried");
pub(super) const TIMED_OUT: Probe = Probe::new("store-timed-out");

const DOUBLINGS_MAX: u32 = 7;

/// How long a storage call is waited for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RetryPolicy {
    /// The limit of one call with all its retries. 5 minutes by default.
    pub deadline: Duration,
    /// How often an unavailable store is tried again. 10 by default.
    pub retries: u32,
    /// The wait before the first retry. It doubles up to 128 times this, with jitter. 100 ms by
    /// default.
    pub backoff: Duration,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self {
            deadline: Duration::from_secs(300),
            retries: 10,
            backoff: Duration::from_millis(100),
        }
    }
}

/// A store whose calls are retried, and end in time.
#[derive(Clone)]
pub struct RetryingStore {
    env: DynEnv,
    store: Arc<dyn ObjectStore>,
    retry_policy: RetryPolicy,
}

impl fmt::Debug for RetryingStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RetryingStore").field(&self.retry_policy).finish()
    }
}

impl RetryingStore {
    /// Wraps `store`.
    pub fn new(env: DynEnv, store: Arc<dyn ObjectStore>, retry_policy: RetryPolicy) -> Self {
        Self { env, store, retry_policy }
    }

    /// The same store with another deadline.
    pub(crate) fn within(&self, deadline: Duration) -> Self {
        Self { retry_policy: RetryPolicy { deadline, ..self.retry_policy }, ..self.clone() }
    }

    async fn call<T: Send, F>(&self, attempt: impl Fn() -> F + Send + Sync) -> Result<T, StoreError>
    where
        F: Future<Output = Result<T, StoreError>> + Send,
    {
        let passes = |error: &StoreError| matches!(error, StoreError::Unavailable(_));
        self.retry_policy
            .retry(&self.env, passes, attempt)
            .await
            .unwrap_or(Err(StoreError::TimedOut))
    }
}

impl RetryPolicy {
    /// Waits before a retry. `retry` counts from 0.
    pub(crate) async fn back_off(self, env: &DynEnv, retry: u32) {
        let half = self.backoff.saturating_mul(1 << retry.min(DOUBLINGS_MAX)) / 2;
        env.sleep(half.saturating_add(half / 256 * u32::from(env.random() as u8))).await;
    }

    /// Repeats `attempt` while its error `passes`. `None` at the deadline.
    pub(crate) async fn retry<T: Send, X: fmt::Display + Send, F>(
        self,
        env: &DynEnv,
        passes: fn(&X) -> bool,
        attempt: impl Fn() -> F + Send + Sync,
    ) -> Option<Result<T, X>>
    where
        F: Future<Output = Result<T, X>> + Send,
    {
        let Self { deadline, retries, .. } = self;
        let attempts = async {
            for retry in 0..retries {
                match attempt().await {
                    Err(error) if passes(&error) => tracing::debug!(%error, "trying again"),
                    result => return result,
                }
                env.probe(RETRIED);
                self.back_off(env, retry).await;
            }
            attempt().await
        };
        env.timeout(deadline, attempts).await.inspect_err(|_| env.probe(TIMED_OUT)).ok()
    }
}

#[async_trait]
impl ObjectStore for RetryingStore {
    async fn put(
        &self,
        key: &ObjectKey,
        data: Bytes,
        condition: Condition,
    ) -> Result<ETag, StoreError> {
        self.call(|| self.store.put(key, data.clone(), condition.clone())).await
    }

    async fn get(&self, key: &ObjectKey) -> Result<Object, StoreError> {
        self.call(|| self.store.get(key)).await
    }

    async fn delete(&self, key: &ObjectKey) -> Result<(), StoreError> {
        self.call(|| self.store.delete(key)).await
    }

    async fn list(&self, prefix: &str, page: Option<&str>) -> Result<Page, StoreError> {
        self.call(|| self.store.list(prefix, page)).await
    }
}
