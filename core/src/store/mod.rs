//! Object stores: one in a directory, and the deadlines and retries that every use goes through.

mod directory;
mod retry;

use bytes::Bytes;
use crashlab_env::{Condition, Object, ObjectKey, ObjectStore, Probe, StoreError};

pub use directory::DirStore;
pub use retry::{RetryPolicy, RetryingStore};

/// The probes of [`RetryingStore`].
pub const PROBES: &[Probe] = &[retry::RETRIED, retry::TIMED_OUT];

/// How often a conditional put is tried, if it is turned down although its condition holds.
const CONFLICTS_MAX: usize = 4;

/// A call to an object store failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot {action} {key}: {source}")]
#[non_exhaustive]
pub struct ObjectError {
    /// What was tried.
    pub action: &'static str,
    /// The key or prefix.
    pub key: String,
    /// The store's error.
    pub source: StoreError,
}

/// A store whose errors name their key.
#[derive(Clone, Copy)]
pub(crate) struct Objects<'a>(pub(crate) &'a dyn ObjectStore);

/// How a create-if-absent ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Created {
    New,
    /// The key already had these very bytes, perhaps from a try whose reply was lost.
    Same,
    Taken,
}

fn failed(action: &'static str, key: impl ToString) -> impl FnOnce(StoreError) -> ObjectError {
    move |source| ObjectError { action, key: key.to_string(), source }
}

fn keeps_conflicting(key: &ObjectKey) -> ObjectError {
    failed("put", key)(StoreError::Unavailable("it keeps meeting other puts".to_owned()))
}

impl Objects<'_> {
    /// Whether the condition held.
    pub(crate) async fn put_if(
        self,
        key: &ObjectKey,
        data: Bytes,
        condition: Condition,
    ) -> Result<bool, ObjectError> {
        match self.0.put(key, data, condition).await {
            Err(StoreError::ConditionFailed) => Ok(false),
            result => result.map(|_| true).map_err(failed("put", key)),
        }
    }

    pub(crate) async fn put(self, key: &ObjectKey, data: Bytes) -> Result<(), ObjectError> {
        self.put_if(key, data, Condition::Always).await.map(drop)
    }

    pub(crate) async fn create(
        self,
        key: &ObjectKey,
        data: &Bytes,
    ) -> Result<Created, ObjectError> {
        for _ in 0..CONFLICTS_MAX {
            if self.put_if(key, data.clone(), Condition::Absent).await? {
                return Ok(Created::New);
            }
            // With no object there, it lost a race to a put that then failed.
            if let Some(found) = self.get(key).await? {
                return Ok(if found.data == *data { Created::Same } else { Created::Taken });
            }
        }
        Err(keeps_conflicting(key))
    }

    /// Replaces an object if `condition` holds, and gives the condition for replacing it in turn.
    /// `data` must be unique, so that finding it there means that an earlier try has landed.
    pub(crate) async fn swap(
        self,
        key: &ObjectKey,
        data: Bytes,
        condition: Condition,
    ) -> Result<Option<Condition>, ObjectError> {
        for _ in 0..CONFLICTS_MAX {
            match self.0.put(key, data.clone(), condition.clone()).await {
                Err(StoreError::ConditionFailed) => {}
                result => return Ok(Some(Condition::Matches(result.map_err(failed("put", key))?))),
            }
            match self.current(key).await? {
                (Some(found), next) if found == data => return Ok(Some(next)),
                // Nobody has replaced the object, so the put only met another that then failed.
                (_, unchanged) if unchanged == condition => {}
                _ => return Ok(None),
            }
        }
        Err(keeps_conflicting(key))
    }

    /// An object's content, and the condition under which it is still that.
    pub(crate) async fn current(
        self,
        key: &ObjectKey,
    ) -> Result<(Option<Bytes>, Condition), ObjectError> {
        Ok(match self.get(key).await? {
            Some(Object { data, etag }) => (Some(data), Condition::Matches(etag)),
            None => (None, Condition::Absent),
        })
    }

    pub(crate) async fn get(self, key: &ObjectKey) -> Result<Option<Object>, ObjectError> {
        match self.0.get(key).await {
            Err(StoreError::NotFound) => Ok(None),
            result => result.map(Some).map_err(failed("get", key)),
        }
    }

    /// The content of an object that must exist.
    pub(crate) async fn read(self, key: &ObjectKey) -> Result<Bytes, ObjectError> {
        self.0.get(key).await.map(|object| object.data).map_err(failed("get", key))
    }

    pub(crate) async fn delete(self, key: &ObjectKey) -> Result<(), ObjectError> {
        self.0.delete(key).await.map_err(failed("delete", key))
    }

    /// As many of the keys as one call gives.
    pub(crate) async fn first_page(self, prefix: &str) -> Result<Vec<ObjectKey>, ObjectError> {
        let page = self.0.list(prefix, None).await;
        page.map(|page| page.keys).map_err(failed("list", format!("{prefix:?}")))
    }

    pub(crate) async fn list(self, prefix: &str) -> Result<Vec<ObjectKey>, ObjectError> {
        self.0.list_all(prefix).await.map_err(failed("list", format!("{prefix:?}")))
    }
}
