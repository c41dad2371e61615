//! An object store with S3's promises: each put and delete is atomic, and visible once it is
//! acknowledged. Nothing spans keys.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;

/// A key that is safe in any store: `/`-separated names that cannot lead out of a directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectKey(Arc<str>);

/// Text that is not an [`ObjectKey`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{key:?} is not an object key: {reason}")]
pub struct BadKey {
    key: String,
    reason: &'static str,
}

impl ObjectKey {
    /// A key holds at most 1,024 bytes, and each of its names 255. No name is empty or starts with
    /// a dot, and none holds a backslash or a control character.
    pub fn new(key: &str) -> Result<Self, BadKey> {
        let reason = if key.len() > 1024 || key.split('/').any(|name| name.len() > 255) {
            "it is longer than 1024 bytes, or one of its names than 255"
        } else if key.split('/').any(|name| name.is_empty() || name.starts_with('.')) {
            "one of its names is empty or starts with a dot"
        } else if key.contains(|c: char| c == '\\' || c.is_control()) {
            "it holds a backslash or a control character"
        } else {
            return Ok(Self(key.into()));
        };
        Err(BadKey { key: key.chars().take(200).collect(), reason })
    }

    /// The key as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for ObjectKey {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Identifies an object's content. The same bytes, put again later, may have the same tag.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ETag(pub String);

/// A stored object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Object {
    /// Its content.
    pub data: Bytes,
    /// Its tag, for [`Condition::Matches`].
    pub etag: ETag,
}

/// What must hold for a put to take effect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
    /// Nothing.
    Always,
    /// The key has no object.
    Absent,
    /// The key's object has this tag.
    Matches(ETag),
}

/// Part of a listing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Page {
    /// In no promised order.
    pub keys: Vec<ObjectKey>,
    /// Asks for the next page, if there is one.
    pub next: Option<String>,
}

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    /// The key has no object.
    #[error("no such object")]
    NotFound,
    /// The put's condition did not hold. An earlier try of the same put may be the reason. S3 also
    /// answers so when two conditional puts meet, although neither need have taken effect.
    #[error("the put's condition did not hold")]
    ConditionFailed,
    /// It may pass. A put or delete may have taken effect, or may still do so at any later time.
    #[error("the store is unavailable: {0}")]
    Unavailable(String),
    /// The caller's deadline passed. The outcome is as unknown as after `Unavailable`.
    #[error("the store did not answer in time")]
    TimedOut,
    /// Trying again will not help.
    #[error("the store refuses: {0}")]
    Refused(String),
}

/// Named, immutable blobs. Any call may hang, so give each a deadline.
#[async_trait]
pub trait ObjectStore: Send + Sync + 'static {
    /// Stores `data` durably under `key`, if `condition` holds.
    #[track_caller]
    async fn put(
        &self,
        key: &ObjectKey,
        data: Bytes,
        condition: Condition,
    ) -> Result<ETag, StoreError>;

    /// The whole object.
    #[track_caller]
    async fn get(&self, key: &ObjectKey) -> Result<Object, StoreError>;

    /// Removes the object. It succeeds if there is none.
    #[track_caller]
    async fn delete(&self, key: &ObjectKey) -> Result<(), StoreError>;

    /// One page of the keys that start with `prefix`. Pages share no snapshot: a key that is put
    /// or deleted meanwhile may or may not appear.
    #[track_caller]
    async fn list(&self, prefix: &str, page: Option<&str>) -> Result<Page, StoreError>;

    /// Every page, sorted.
    async fn list_all(&self, prefix: &str) -> Result<Vec<ObjectKey>, StoreError> {
        let Page { mut keys, mut next } = self.list(prefix, None).await?;
        while let Some(token) = next {
            let page = self.list(prefix, Some(&token)).await?;
            keys.extend(page.keys);
            next = page.next;
        }
        keys.sort_unstable();
        Ok(keys)
    }
}
