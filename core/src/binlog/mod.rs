//! The source: tables sharded over data nodes, and the binlog that they serve from their WAL.
//!
//! A [`Source`] is a client. It changes the catalog, commits transactions and keeps slots. Each
//! [`DataNode`] holds one region per table, and a [`Reader`] follows one table over all its nodes.
//! The timestamp oracle, the catalog and the slots live in the meta store.

mod catalog;
mod keys;
mod link;
mod membership;
mod node;
mod oracle;
mod placement;
mod reader;
mod record;
mod slots;
mod snapshot;
mod wire;
mod writes;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crashlab_env::meta_store::{MetaError, MetaStore};
use crashlab_env::{DynEnv, Probe};
use parking_lot::Mutex;

pub(crate) use catalog::TableFilter;
pub use catalog::{Catalog, Statement, TableState};
pub(crate) use link::Changed;
pub use membership::Registration;
pub(crate) use node::IDENTITY;
pub use node::{DataNode, ErrorReport, NodeOptions};
pub use reader::{
    CONFIRMS_BEFORE_DURABLE, Mode, NODE_LIST_CACHED, NODES_WITHOUT_TASK, Reader, ReaderOptions,
    ReaderTask, Start,
};
pub use record::{Batch, Record, RecordKind};
pub(crate) use slots::SlotStart;
pub use slots::{Position, Slot, SlotName};
pub(crate) use snapshot::{Cursor, Snapshot};
pub use writes::{Committed, Edit, Placed};

use crate::region::RegionError;
use crate::wal::WalError;
use crate::{NodeId, TableId, Ts};

/// The probes of data nodes and their clients.
pub const PROBES: &[Probe] = &[
    catalog::COMPACTED,
    oracle::CONTENDED,
    node::COMMIT_UNLOGGED,
    node::COMMIT_UNANSWERED,
    node::FETCH_CUT,
    node::FLOOR_RAISED,
    node::LOG_SHRINKING,
    node::MOVED,
    node::REGION_DROPPED,
    node::SLOT_EXPIRED,
    reader::REDISTRIBUTED,
    reader::RETRIED,
];

/// The probes that only some settings of a [`Reader`] reach.
pub const READER_PROBES: &[Probe] = &[reader::QUEUE_FULL, reader::SURPLUS_TASK];

/// The most bytes in one transaction, the rows that it replaces included.
pub(crate) const TRANSACTION_SIZE_MAX: usize = 16 << 20;

fn too_large() -> SourceError {
    SourceError::Refused(format!("a transaction is above {TRANSACTION_SIZE_MAX} bytes"))
}

/// Why a call to the source failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message names its fields")]
pub enum SourceError {
    #[error(transparent)]
    Meta(#[from] MetaError),
    /// A change may have taken effect, or may still do so.
    #[error("data node {node} is unavailable: {reason}")]
    Unavailable { node: NodeId, reason: String },
    /// Nothing has changed, and trying again will not help.
    #[error("{0}")]
    Refused(String),
    /// Nothing has changed. Split the transaction again.
    #[error("a key of table {0} no longer belongs to the data node that it was sent to")]
    Moved(TableId),
    #[error("records after {after} were asked for, and only those after {floor} are retained")]
    NotRetained { after: Ts, floor: Ts },
    #[error("slot {0} does not exist, or has expired")]
    NoSlot(SlotName),
    /// Start the reader again.
    #[error("table {0} has gained a data node")]
    Redistributed(TableId),
    #[error("parallel mode needs a task for each of {nodes} data nodes, and has {tasks}")]
    TooFewTasks { tasks: usize, nodes: usize },
    #[error("{what} cannot be read: {reason}")]
    Malformed { what: String, reason: String },
    /// Only a data node's own calls give this.
    #[error(transparent)]
    Region(#[from] RegionError),
    #[error(
        "data node {node} has lost commits of table {table}: its log or that table's folder is missing, older, cut short or another installation's"
    )]
    CommitsLost { node: NodeId, table: String },
    #[error(
        "data node {node} is ahead of its meta store, which does not record a commit of table {table}: the meta store is missing, older or cut short, or one of the two is another installation's"
    )]
    AheadOfMetaStore { node: NodeId, table: String },
    #[error("data node {0} has been retired, or another process has taken it over")]
    Fenced(NodeId),
    #[error("cannot listen on {address}: {reason}")]
    Listen { address: String, reason: String },
}

impl SourceError {
    /// Whether it is an outage, after which the outcome of a change is unknown.
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Unavailable { .. } | Self::Meta(MetaError::Unavailable(_)))
    }

    /// Whether a data node's files and its meta store do not belong together.
    /// [`NodeOptions::accept_loss`] lets the node go on from what is left.
    pub fn is_mismatch(&self) -> bool {
        use WalError::{HistoryShort, OtherStore, Trimmed};
        match self {
            Self::CommitsLost { .. } | Self::AheadOfMetaStore { .. } => true,
            Self::Region(RegionError::Wal(error)) => {
                matches!(error, HistoryShort { .. } | OtherStore { .. } | Trimmed { .. })
            }
            // Programs rely on this one being a `Refused`.
            Self::Refused(why) => why.ends_with(node::REGIONS_MISSING),
            _ => false,
        }
    }
}

/// The settings of a [`Source`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SourceOptions {
    /// Names the cluster. The source's keys start with `{cluster}/source/v1/`. `crashlab` by default.
    pub cluster: String,
    /// The limit of each call to the meta store or a data node. 10 s by default.
    pub deadline: Duration,
}

impl Default for SourceOptions {
    fn default() -> Self {
        Self { cluster: "crashlab".to_owned(), deadline: Duration::from_secs(10) }
    }
}

/// A client of the source. Clones are cheap, and share their connections.
pub struct Source(Arc<Shared>);

struct Shared {
    env: DynEnv,
    keys: keys::Keys,
    /// The oracle as last seen. Holding it is this process's turn to take a timestamp.
    oracle: tokio::sync::Mutex<Option<oracle::Seen>>,
    catalog: Mutex<Catalog>,
    links: link::Links,
}

impl Clone for Source {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Source").field(&self.0.keys.key("")).finish()
    }
}

impl Source {
    /// A client of the source whose keys are in `store`. It connects when it first needs to.
    pub fn new(env: DynEnv, store: Arc<dyn MetaStore>, options: &SourceOptions) -> Self {
        let keys = keys::Keys::new(env.clone(), store, options);
        let (oracle, catalog, links) = Default::default();
        Self(Arc::new(Shared { env, keys, oracle, catalog, links }))
    }

    pub(crate) fn env(&self) -> &DynEnv {
        &self.0.env
    }
}
