use std::path::PathBuf;

use crashlab_env::BadKey;
use crashlab_env::shared_log::LogError;

use super::Provider;
use crate::store::ObjectError;
use crate::{EntryId, FileError, RegionId, StoreId};

/// Why a log operation failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message names its fields")]
pub enum WalError {
    /// A file could not be used. The log may still take other operations.
    #[error(transparent)]
    File(#[from] FileError),
    /// The log no longer knows what its disk holds, and takes nothing until it is reopened.
    #[error("the log has stopped: {0}")]
    Stopped(#[source] FileError),
    #[error(transparent)]
    Object(#[from] ObjectError),
    #[error(transparent)]
    Key(#[from] BadKey),
    #[error(transparent)]
    Topic(#[from] LogError),
    /// The log takes nothing until it is reopened.
    #[error("another writer has opened the log")]
    Replaced,
    /// It takes no append until it is reopened.
    #[error("region {0} has been opened by another writer")]
    Fenced(RegionId),
    #[error("the object store has not confirmed an upload for too long")]
    Stalled,
    #[error("the log has lost a part of itself: {0}")]
    Incomplete(String),
    #[error("the log is closed")]
    Closed,
    #[error("another process has the log in {} open", .0.display())]
    Locked(PathBuf),
    #[error("bad log option: {0}")]
    Options(&'static str),
    #[error("{size} bytes is above the limit of {limit} for one {what}")]
    TooLarge { what: &'static str, size: usize, limit: usize },
    #[error("region {region} appended entry {proposed}, and its next id is {expected}")]
    OutOfSequence { region: RegionId, proposed: EntryId, expected: EntryId },
    #[error("region {region} asked for entry {wanted}, and its log now starts at {first}")]
    Trimmed { region: RegionId, wanted: EntryId, first: EntryId },
    #[error("region {region} uses the {wanted} provider, not {found}")]
    WrongProvider { region: RegionId, wanted: Provider, found: Provider },
    #[error("region {region} began on log store {began_on}, and this is store {found}")]
    OtherStore { region: RegionId, began_on: StoreId, found: StoreId },
    #[error("region {region} has flushed entry {watermark}, and its log ends at {last}")]
    HistoryShort { region: RegionId, watermark: EntryId, last: EntryId },
}
