//! A shared log with the promises of one Kafka partition.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;

/// The most bytes in one record, and in one produce. It leaves room for Kafka's own framing within
/// the default limit of a broker.
pub const PRODUCE_SIZE_MAX: usize = (1 << 20) - 128;

/// A record's position. They count from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Offset(pub u64);

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LogError {
    /// The offset has been deleted, or is beyond the end.
    #[error("offset {} is not in the shared log", .0.0)]
    OutOfRange(Offset),
    /// It may pass. A change may have taken effect, or may still do so at any later time, so a
    /// produce that is tried again can be in the log twice.
    #[error("the shared log is unavailable: {0}")]
    Unavailable(String),
    /// Trying again will not help.
    #[error("the shared log refuses: {0}")]
    Refused(String),
}

/// Durable records in one order, with any number of writers. Any call may hang, so give each a
/// deadline.
#[async_trait]
pub trait SharedLog: Send + Sync + 'static {
    /// Appends records one after another, and gives the offset of the first. A client that has
    /// tried again by itself may have left earlier copies of them.
    #[track_caller]
    async fn produce(&self, records: Vec<Bytes>) -> Result<Offset, LogError>;

    /// The most bytes that this log takes in one produce, and in one record.
    fn produce_size_max(&self) -> usize {
        PRODUCE_SIZE_MAX
    }

    /// The records from an offset on: at most about `size` bytes of them, unless the first is larger.
    /// There are none at the end of the log. For a while after a new leader is elected, there can
    /// also be none just below the end.
    #[track_caller]
    async fn fetch(&self, from: Offset, size: usize) -> Result<Vec<(Offset, Bytes)>, LogError>;

    /// From the oldest record to where the next will go.
    #[track_caller]
    async fn bounds(&self) -> Result<Range<Offset>, LogError>;

    /// Deletes the records below an offset.
    #[track_caller]
    async fn delete_before(&self, offset: Offset) -> Result<(), LogError>;
}
