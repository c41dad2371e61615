//! The storage sink: transactions become CSV or canal-json files in an object store, in the layout
//! of TiCDC's cloud storage sink.
//!
//! ```text
//! admission -> encoders -> defragmenter -> workers -> object store
//! ```
//!
//! Delivery is at least once. Each capture runs a [`Sink`]; the owner writes schema files and the
//! checkpoint through a [`SinkOwner`]; a [`Consumer`] rebuilds the tables.

mod canal;
mod claim;
mod consumer;
mod csv;
mod defragmenter;
mod format;
mod index;
mod layout;
mod ledger;
mod marks;
mod meters;
mod options;
mod owner;
mod pipeline;
mod record;
mod schema_file;
mod table;
mod uri;
mod worker;

use crashlab_env::{BadKey, Probe};

pub(crate) use claim::Claim;
pub use claim::check_conditions;
pub use consumer::Consumer;
pub use defragmenter::DEFRAGMENTER_BYPASSED;
pub(crate) use marks::Mark;
pub use options::{
    Atomicity, BinaryEncoding, CanalOptions, CsvOptions, DateSeparator, Protocol, SinkOptions,
};
pub(crate) use owner::Metadata;
pub use owner::SinkOwner;
pub use pipeline::Sink;
pub use table::{
    CLOSE_WAITS_ON_DEAD_BACKEND, DROPPED_ROWS_ADVANCE_CHECKPOINT, TableControl, TableWriter,
};
pub use worker::{OVERWRITES_DATA_FILE, UPLOAD_HAS_NO_DEADLINE};

use crate::Ts;
use crate::change::BadRow;
use crate::store::ObjectError;

/// The probes of the sink.
pub const PROBES: &[Probe] = &[
    defragmenter::HELD_BACK,
    owner::LOST_RACE,
    pipeline::DIED,
    pipeline::SLOW_ENCODER,
    table::CUT,
    table::DROPPED,
    table::WAITED,
    worker::ALREADY_STORED,
    worker::BATCH_FULL,
    worker::INDEX_BEHIND,
    worker::STORED,
    worker::TICK_SKIPPED,
];

/// Why a sink operation failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message names its fields")]
pub enum SinkError {
    #[error(transparent)]
    Object(#[from] ObjectError),
    /// A database or table name is empty, or too long for a path.
    #[error(transparent)]
    Key(#[from] BadKey),
    #[error(transparent)]
    Row(#[from] BadRow),
    #[error("bad sink setting `{name}`: {reason}")]
    Setting { name: String, reason: String },
    #[error("{key} is not what the sink writes: {reason}")]
    Malformed { key: String, reason: String },
    #[error("a transaction at ts {commit_ts} is not of this table, or not after ts {after}")]
    OutOfOrder { commit_ts: Ts, after: Ts },
    #[error("the sink has lost {0}")]
    Missing(String),
    #[error("the store ignores the conditions of puts, so a former writer could replace files")]
    Unconditional,
    #[error("the sink is closed")]
    Closed,
}

impl SinkError {
    fn setting(name: &str, reason: impl ToString) -> Self {
        Self::Setting { name: name.chars().take(100).collect(), reason: reason.to_string() }
    }

    fn malformed(key: impl ToString, reason: impl ToString) -> Self {
        Self::Malformed { key: key.to_string(), reason: reason.to_string() }
    }
}
