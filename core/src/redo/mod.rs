//! The redo log, which brings the downstream to a transaction-consistent point after the source is
//! lost.
//!
//! Each capture appends rows to a [`RedoLog`] and learns which resolved marks are durable. The owner
//! does the same for DDLs, and publishes the lowest mark through a [`MetaWriter`]. From then on
//! every row in (checkpoint, resolved] can be read back, and [`apply`] does that.

mod apply;
mod event;
mod frame;
mod leftovers;
mod log;
mod meta;
mod meters;
mod names;
mod pages;
mod reader;
mod record;
mod writer;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crashlab_env::{BadKey, ObjectStore, Probe};

pub use apply::{Downstream, apply};
pub use event::{Event, RedoRow};
pub use log::{CANCELLED_FLUSH_SUCCEEDS, FLUSH_OVERTAKES_ROWS, RedoLog, RedoStream};
pub(crate) use meta::collect;
pub use meta::{Meta, MetaWriter, purge, read_meta};
pub use names::{Changefeed, FileName, LogKind};
pub use reader::{BUDGET, Reader};
pub use writer::{DIR_SYNC_MISSING, ROTATE_ERROR_SWALLOWED, SEALED_NAME_TOO_LOW};

use crate::change::BadRow;
use crate::store::{ObjectError, RetryPolicy};
use crate::{FileError, Ts};

/// The probes of the redo log.
pub const PROBES: &[Probe] = &[
    leftovers::SEALED,
    leftovers::TORN,
    log::EARLY_FLUSH,
    log::FLUSHED,
    meta::COLLECTED,
    meta::MERGED,
    meta::WRITTEN,
    writer::OVERFLOWED,
    writer::RENAMED,
    writer::ROTATED,
    writer::UPLOADED,
];

/// Where logs become durable.
#[derive(Clone)]
#[non_exhaustive]
pub enum Storage {
    /// In this directory, for a single node. Its metas go through a
    /// [`DirStore`](crate::store::DirStore) over the same directory.
    Local(PathBuf),
    /// In an object store. Only what has been uploaded counts.
    External {
        /// A local directory of this changefeed's own, where files are written first.
        staging: PathBuf,
        /// The store.
        store: Arc<dyn ObjectStore>,
    },
}

impl std::fmt::Debug for Storage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Local(dir) => f.debug_tuple("Local").field(dir).finish(),
            Self::External { staging, .. } => f.debug_tuple("External").field(staging).finish(),
        }
    }
}

/// The settings of a [`RedoLog`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RedoOptions {
    /// No file grows past this, and no event may. 64 MiB by default.
    pub max_log_size: u64,
    /// How long a mark may wait for a flush. 2 s by default.
    pub flush_interval: Duration,
    /// Bytes are written once this many are buffered. 128 KiB by default.
    pub buffer_size: usize,
    /// How many appends and marks may wait, from 1 to 1,048,576. 256 by default.
    pub queue_depth: usize,
    /// For uploads.
    pub retry_policy: RetryPolicy,
}

impl Default for RedoOptions {
    fn default() -> Self {
        Self {
            max_log_size: 64 << 20,
            flush_interval: Duration::from_secs(2),
            buffer_size: 128 << 10,
            queue_depth: 256,
            retry_policy: RetryPolicy::default(),
        }
    }
}

impl RedoOptions {
    /// Takes a flush interval as a user gives it: 0 keeps the present one, and 1 to 49 ms is an
    /// error.
    pub fn set_flush_interval_ms(&mut self, millis: u64) -> Result<(), RedoError> {
        match millis {
            0 => {}
            1..50 => {
                return Err(RedoError::Options(
                    "a flush interval must be at least 50 ms".to_owned(),
                ));
            }
            _ => self.flush_interval = Duration::from_millis(millis),
        }
        Ok(())
    }
}

/// Why a redo operation failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message names its fields")]
pub enum RedoError {
    /// A local file could not be used, or a local or stored one is damaged.
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Object(#[from] ObjectError),
    #[error(transparent)]
    Key(#[from] BadKey),
    #[error(transparent)]
    Row(#[from] BadRow),
    #[error("bad redo setting: {0}")]
    Options(String),
    #[error("an event of {size} bytes does not fit a log of at most {limit}")]
    TooLarge { size: u64, limit: u64 },
    #[error("{0:?} is not the name of a redo log")]
    BadName(String),
    #[error("the redo log has lost all or part of {0}")]
    Lost(String),
    #[error("there is no redo meta file")]
    NoMeta,
    #[error("the redo meta's resolved ts {} is below its checkpoint {}", .0.resolved, .0.checkpoint)]
    BadMeta(Meta),
    #[error("the event at ts {0} is in a log of the other kind")]
    Misplaced(Ts),
    #[error("two different events claim one place, at ts {0}")]
    Conflicting(Ts),
    #[error("another log holds {}", .0.display())]
    Locked(PathBuf),
    #[error("the redo log did not close within 15 s")]
    SlowToClose,
    #[error("the redo log is closed")]
    Closed,
    #[error("the downstream failed: {0}")]
    Downstream(String),
}
