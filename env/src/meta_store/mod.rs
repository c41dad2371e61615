//! A meta store with etcd's promises: strictly serialisable keys, leases, and ordered watches.

mod state;

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

pub use state::MetaState;

/// The most compares, and the most writes, in one transaction.
pub const TXN_OPS_MAX: usize = 128;
/// The most bytes of keys and values in one transaction.
pub const TXN_SIZE_MAX: usize = 3 << 19;
/// A shorter lease is raised to this.
pub const LEASE_TTL_MIN: Duration = Duration::from_secs(2);

/// Counts the store's changes, from 1. 0 stands for "never".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Revision(pub u64);

/// Names a lease. Keys attached to it are deleted when it ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LeaseId(pub u64);

/// What a key holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stored {
    /// Its value.
    pub value: Bytes,
    /// When the key was created.
    pub created: Revision,
    /// When it was last put.
    pub modified: Revision,
    /// The lease that it ends with.
    pub lease: Option<LeaseId>,
}

/// Some keys at one revision. In a listing each is `Some`; in a watch `None` is a deletion.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    /// The revision.
    pub revision: Revision,
    /// The keys.
    pub keys: Vec<(String, Option<Stored>)>,
}

/// A condition of a transaction.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compare {
    /// The key was last put at this revision, or with 0 is absent.
    Modified(String, Revision),
    /// The key exists.
    Exists(String),
}

/// A change that a transaction makes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Write {
    /// Sets a key, and the lease that it ends with.
    Put(String, Bytes, Option<LeaseId>),
    /// Removes a key, if it is there.
    Delete(String),
}

/// Writes that happen together, if every compare holds. No key is written twice.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Txn {
    /// The conditions.
    pub compares: Vec<Compare>,
    /// The changes.
    pub writes: Vec<Write>,
}

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum MetaError {
    /// A compare did not hold. An earlier try of the same transaction may be the reason.
    #[error("a compare did not hold")]
    CompareFailed,
    /// The lease has expired or been revoked.
    #[error("the lease has ended")]
    LeaseEnded,
    /// The watch has fallen behind what the store keeps. Read the keys again.
    #[error("the history has been compacted")]
    Compacted,
    /// It may pass. A write may have taken effect, or may still do so.
    #[error("the meta store is unavailable: {0}")]
    Unavailable(String),
    /// Trying again will not help.
    #[error("the meta store refuses: {0}")]
    Refused(String),
}

/// Delivers whole revisions in order, without gaps, after any delay.
#[async_trait]
pub trait Watch: Send {
    /// The next revisions that touch the prefix; at least one. After an error, or if this future is
    /// dropped, start another watch.
    async fn next(&mut self) -> Result<Vec<Changes>, MetaError>;
}

/// Small, consistent state. Any call may hang, so give each a deadline.
#[async_trait]
pub trait MetaStore: Send + Sync + 'static {
    /// The keys that start with `prefix`, in order.
    #[track_caller]
    async fn list(&self, prefix: &str) -> Result<Changes, MetaError>;

    /// Runs a transaction, and gives the store's revision after it.
    #[track_caller]
    async fn commit(&self, txn: Txn) -> Result<Revision, MetaError>;

    /// The most compares, and the most writes, that this store takes in one transaction.
    fn txn_ops_max(&self) -> usize {
        TXN_OPS_MAX
    }

    /// Watches the keys that start with `prefix` for changes after `revision`.
    #[track_caller]
    async fn watch(&self, prefix: &str, revision: Revision) -> Result<Box<dyn Watch>, MetaError>;

    /// Starts a lease, which ends `ttl` after it was last renewed, or later.
    #[track_caller]
    async fn grant(&self, ttl: Duration) -> Result<LeaseId, MetaError>;

    /// Renews a lease.
    #[track_caller]
    async fn keep_alive(&self, lease: LeaseId) -> Result<(), MetaError>;

    /// Ends a lease, and deletes its keys in one revision.
    #[track_caller]
    async fn revoke(&self, lease: LeaseId) -> Result<(), MetaError>;
}
