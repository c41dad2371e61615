//! What a tick wants changed. After a conflict the same patches are applied to a newer state, so
//! each checks its own precondition and tolerates keys that have gone.

use std::collections::btree_map::Entry;
use std::sync::Arc;

use super::{
    CLEANUP_OF_VANISHED_CAPTURE, FeedState, Operation, Phase, Planted, Stage, TaskStatus,
    Watermarks,
};
use crate::{CaptureId, TableId, Ts};

/// One change to a [`FeedState`]. Applying it twice is the same as once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Patch {
    /// Gives a table to a capture, to start from this ts.
    Add(CaptureId, TableId, Ts),
    /// Takes a table from a capture, holding the watermarks at this ts.
    Remove(CaptureId, TableId, Ts),
    /// Forgets a table's finished operation.
    Clean(CaptureId, TableId),
    /// Publishes the changefeed's watermarks.
    Publish(Watermarks),
    /// Marks a running changefeed as finished.
    Finish,
    /// Marks a changefeed that could still run as expired.
    Expire,
    /// Deletes every key of a changefeed that is being removed.
    Erase,
    /// A capture replaces the operation that it acted on by the second one.
    Advance(CaptureId, TableId, Operation, Operation),
    /// A capture reports its tables' watermarks, or that it runs none.
    Report(CaptureId, Option<Watermarks>),
    /// A capture reports the workload of a table. It reports 1 for a table that it no longer runs.
    Workload(CaptureId, TableId, u32),
}

impl FeedState {
    fn status(&mut self, capture: CaptureId) -> Option<&mut TaskStatus> {
        self.statuses.get_mut(&capture).map(Arc::make_mut)
    }

    /// Applies one patch.
    pub fn apply(&mut self, patch: Patch, planted: Planted<'_>) {
        let Some(info) = &mut self.info else { return };
        let dispatched =
            |delete, boundary_ts| Operation { delete, boundary_ts, stage: Stage::Dispatched };
        match patch {
            Patch::Add(capture, table, ts) if self.captures.contains(&capture) => {
                let status = Arc::make_mut(self.statuses.entry(capture).or_default());
                if let Entry::Vacant(unlisted) = status.tables.entry(table) {
                    unlisted.insert(ts);
                    status.operations.insert(table, dispatched(false, ts));
                }
            }
            Patch::Remove(capture, table, ts) => {
                if let Some(status) = self.status(capture)
                    && status.tables.remove(&table).is_some()
                {
                    status.operations.insert(table, dispatched(true, ts));
                }
            }
            Patch::Clean(capture, table)
                if planted(CLEANUP_OF_VANISHED_CAPTURE) || self.statuses.contains_key(&capture) =>
            {
                if self.statuses[&capture]
                    .operations
                    .get(&table)
                    .is_some_and(|op| op.stage == Stage::Finished)
                {
                    self.status(capture).map(|status| status.operations.remove(&table));
                }
            }
            Patch::Publish(marks) => self.job = Some(marks),
            Patch::Finish if info.phase == Phase::Running => info.phase = Phase::Finished,
            Patch::Expire if matches!(info.phase, Phase::Running | Phase::Paused) => {
                info.phase = Phase::Expired
            }
            Patch::Erase if info.phase == Phase::Removed => {
                *self = Self { captures: std::mem::take(&mut self.captures), ..Self::default() };
            }
            Patch::Advance(capture, table, seen, next) => {
                let operation =
                    self.status(capture).and_then(|status| status.operations.get_mut(&table));
                operation
                    .filter(|operation| **operation == seen)
                    .into_iter()
                    .for_each(|operation| *operation = next);
            }
            Patch::Report(capture, Some(marks)) if self.captures.contains(&capture) => {
                _ = self.positions.insert(capture, marks)
            }
            Patch::Report(capture, None) => _ = self.positions.remove(&capture),
            Patch::Workload(capture, table, workload) if self.captures.contains(&capture) => {
                let tables = Arc::make_mut(self.workloads.entry(capture).or_default());
                if workload == 1 {
                    tables.remove(&table);
                } else {
                    tables.insert(table, workload);
                }
                if tables.is_empty() {
                    self.workloads.remove(&capture);
                }
            }
            Patch::Add(..)
            | Patch::Workload(..)
            | Patch::Clean(..)
            | Patch::Finish
            | Patch::Expire
            | Patch::Erase
            | Patch::Report(..) => {}
        }
    }
}
