//! What the meta store holds for one changefeed. These types are its JSON values.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{CaptureId, TableId, Ts};

/// What the operator wants of a changefeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Phase {
    /// It replicates.
    Running,
    /// Its tables stop, and its checkpoint stays.
    Paused,
    /// It has reached its target ts.
    Finished,
    /// Its slot has expired, so it can never go on.
    Expired,
    /// Its tables stop, and then its keys are deleted.
    Removed,
}

/// A changefeed's definition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub struct FeedInfo {
    /// It replicates what commits after this.
    pub start_ts: Ts,
    /// It finishes here.
    pub target_ts: Option<Ts>,
    /// What the operator wants of it.
    pub phase: Phase,
    /// What its driver needs to know.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub config: BTreeMap<String, String>,
}

impl FeedInfo {
    /// A changefeed that runs.
    pub fn new(start_ts: Ts, target_ts: Option<Ts>) -> Self {
        Self { start_ts, target_ts, phase: Phase::Running, config: BTreeMap::new() }
    }
}

/// How far a table, a capture or a whole changefeed has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Watermarks {
    /// Every row up to here is downstream.
    #[serde(rename = "checkpoint-ts")]
    pub checkpoint: Ts,
    /// Every change up to here has been received.
    #[serde(rename = "resolved-ts")]
    pub resolved: Ts,
}

impl Watermarks {
    /// Both at one ts.
    pub fn at(ts: Ts) -> Self {
        Self { checkpoint: ts, resolved: ts }
    }

    /// The lower of each.
    #[must_use]
    pub fn lowest(self, other: Self) -> Self {
        Self {
            checkpoint: self.checkpoint.min(other.checkpoint),
            resolved: self.resolved.min(other.resolved),
        }
    }
}

/// How far a capture has got with an [`Operation`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    /// The owner has asked.
    Dispatched,
    /// The table has started, or has been told to stop.
    Processed,
    /// It has caught up, or has stopped.
    Finished,
}

/// A table being added to or removed from a capture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Operation {
    /// Whether it removes the table.
    pub delete: bool,
    /// The watermarks wait here for as long as the operation exists.
    pub boundary_ts: Ts,
    /// How far it has got.
    pub stage: Stage,
}

/// One capture's share of a changefeed. It holds the tables that are in either map.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskStatus {
    /// The tables that it should run, with their start ts.
    pub tables: BTreeMap<TableId, Ts>,
    /// The adds and removals in progress.
    pub operations: BTreeMap<TableId, Operation>,
}

impl TaskStatus {
    /// The tables that it holds, each once.
    pub fn held(&self) -> impl Iterator<Item = TableId> {
        let leaving = self.operations.keys().filter(|table| !self.tables.contains_key(table));
        self.tables.keys().chain(leaving).copied()
    }
}

/// One changefeed's keys, with the captures that are alive. A capture's status, position,
/// workloads and error are under its lease, so they vanish together with it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct FeedState {
    /// The live captures.
    pub captures: BTreeSet<CaptureId>,
    /// Its definition, until it has been removed.
    pub info: Option<FeedInfo>,
    /// Its published watermarks.
    pub job: Option<Watermarks>,
    /// Each capture's tables.
    pub statuses: BTreeMap<CaptureId, Arc<TaskStatus>>,
    /// The watermarks of each capture that runs a table.
    pub positions: BTreeMap<CaptureId, Watermarks>,
    /// The workloads that each capture reports for its tables. A table that is not listed has 1.
    pub workloads: BTreeMap<CaptureId, Arc<BTreeMap<TableId, u32>>>,
    /// What keeps each capture from writing to the changefeed's sink or redo log. It keeps trying.
    pub errors: BTreeMap<CaptureId, String>,
}

impl FeedState {
    pub(crate) fn workload(&self, capture: CaptureId, table: TableId) -> u32 {
        self.workloads.get(&capture).and_then(|tables| tables.get(&table)).copied().unwrap_or(1)
    }
}
