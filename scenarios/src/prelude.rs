//! The names from other crates that many files need.

pub use std::collections::{BTreeMap, BTreeSet, VecDeque};
pub use std::fmt::{self, Display};
pub use std::ops::RangeInclusive;
pub use std::sync::Arc;
pub use std::time::Duration;

pub use bytes::Bytes;
pub use crashlab_core::binlog::SourceError;
pub use crashlab_core::change::TableName;
pub use crashlab_core::redo::{Meta, RedoError, RedoOptions};
pub use crashlab_core::region::{RegionError, Snapshot};
pub use crashlab_core::scheduler::Watermarks;
pub use crashlab_core::sink::{SinkError, SinkOptions};
pub use crashlab_core::store::RetryPolicy;
pub use crashlab_core::wal::{Provider, WalError};
pub use crashlab_core::{CaptureId, EntryId, FileError, NodeId, RegionId, TableId, Ts};
pub use crashlab_env::meta_store::MetaState;
pub use crashlab_env::{Env, ObjectKey, ObjectStore, Probe, StoreError};
pub use crashlab_sim::disk::Disk;
pub use crashlab_sim::{
    About, Excuse, FaultKind, Host, Invariant, MetaChange, Node, ObjectChange, Objects, Reply,
    RestLimits, Scenario, SharedState, SimEnv, SimLog, SimMeta, SimStore, Target, Violation,
    Workload, World,
};
pub use parking_lot::Mutex;
pub use proptest::strategy::Strategy;
pub use serde::{Deserialize, Serialize};

pub type Verdict<T = ()> = Result<T, Violation>;
