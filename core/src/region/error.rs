use std::path::PathBuf;

use crashlab_env::BadKey;

use crate::store::ObjectError;
use crate::wal::WalError;
use crate::{EntryId, FileError, RegionId};

/// Why a region's operation failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message names its fields")]
pub enum RegionError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Wal(#[from] WalError),
    #[error(transparent)]
    Object(#[from] ObjectError),
    #[error(transparent)]
    Key(#[from] BadKey),
    /// Its manifest is no longer this handle's to change.
    #[error("region {0} has been opened elsewhere")]
    Replaced(RegionId),
    #[error("another process has the regions in {} open", .0.display())]
    Locked(PathBuf),
    #[error("region {0} is closed")]
    Closed(RegionId),
    /// An earlier write or flush has an unknown outcome, which only a replay can settle.
    #[error("region {0} must be reopened after a failure")]
    NeedsReopen(RegionId),
    #[error("region {0} appears twice in one batch, or belongs to another node")]
    BadBatch(RegionId),
    #[error("entry {id} of region {region} cannot be replayed: {reason}")]
    BadEntry { region: RegionId, id: EntryId, reason: &'static str },
}
