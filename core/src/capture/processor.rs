//! A capture's tick for one changefeed: it starts and stops tables as its status says, and reports
//! how far they have come.

use std::collections::BTreeMap;

use crashlab_env::{Bug, DynEnv, Probe};

use super::{CaptureError, Driver, FeedName, TablePipeline, Tables};
use crate::scheduler::{FeedState, Operation, Patch, Stage, Watermarks};
use crate::{CaptureId, TableId};

/// Planted where a removal is finished.
pub const REMOVAL_CONFIRMED_BEFORE_DRAIN: Bug = Bug::new(
    "sched-removal-confirmed-before-drain",
    "A removal is reported finished while rows are still on their way",
);

pub(super) const TABLE_STARTED: Probe = Probe::new("processor-table-started");
pub(super) const TABLE_STOPPING: Probe = Probe::new("processor-table-draining");
pub(super) const TABLE_STOPPED: Probe = Probe::new("processor-table-stopped");

#[derive(Default)]
pub(super) struct Processor {
    pipelines: BTreeMap<TableId, Box<dyn TablePipeline>>,
    tables: Option<Box<dyn Tables>>,
}

impl Processor {
    pub(super) fn error(&self) -> Option<String> {
        self.pipelines.values().find_map(|pipeline| pipeline.error())
    }

    /// The report is committed together with the operations, so an add cannot finish before the
    /// position counts its table.
    pub(super) fn tick(
        &mut self,
        env: &DynEnv,
        driver: &dyn Driver,
        (id, name): (CaptureId, &FeedName),
        state: &FeedState,
    ) -> Result<Vec<Patch>, CaptureError> {
        let (Some(info), Some(job), Some(status)) =
            (&state.info, state.job, state.statuses.get(&id))
        else {
            return Ok(Vec::new());
        };
        let mut patches = Vec::new();
        let mut advance = |table, seen: &Operation, stage, boundary_ts| {
            patches.extend((seen.stage != stage).then_some(Patch::Advance(
                id,
                table,
                *seen,
                Operation { stage, boundary_ts, ..*seen },
            )));
        };

        for (table, operation) in status.operations.iter().filter(|(_, operation)| operation.delete)
        {
            let stopped = self
                .pipelines
                .get_mut(table)
                .map_or(Some(operation.boundary_ts), |pipeline| pipeline.stop());
            match stopped
                .or(env.planted(REMOVAL_CONFIRMED_BEFORE_DRAIN).then_some(operation.boundary_ts))
            {
                Some(checkpoint) => {
                    self.pipelines.remove(table).inspect(|_| env.probe(TABLE_STOPPED));
                    advance(*table, operation, Stage::Finished, checkpoint);
                }
                None => {
                    env.probe(TABLE_STOPPING);
                    advance(*table, operation, Stage::Processed, operation.boundary_ts);
                }
            }
        }

        // A table that is stopping needs no place in the report: its operation holds the watermarks.
        let mut report: Option<Watermarks> = None;
        for (table, start) in &status.tables {
            let tables = match &mut self.tables {
                Some(tables) => tables,
                None => self.tables.insert(driver.process(id, name, info)?),
            };
            let pipeline = self.pipelines.entry(*table).or_insert_with(|| {
                env.probe(TABLE_STARTED);
                tables.start_table(*table, job.checkpoint.max(*start))
            });
            let marks = pipeline.advance(job.resolved)?;
            report = Some(report.map_or(marks, |lowest| lowest.lowest(marks)));
            match status.operations.get(table) {
                Some(add) if add.stage == Stage::Dispatched => {
                    advance(*table, add, Stage::Processed, add.boundary_ts)
                }
                Some(add) if marks.resolved >= job.resolved => {
                    advance(*table, add, Stage::Finished, add.boundary_ts)
                }
                _ => {}
            }
        }
        let reported = state.workloads.get(&id).into_iter().flat_map(|tables| tables.keys());
        let gone =
            reported.filter(|table| !self.pipelines.contains_key(table)).map(|table| (table, 1));
        let running = self.pipelines.iter().map(|(table, pipeline)| (table, pipeline.workload()));
        let changed =
            running.chain(gone).filter(|(table, now)| state.workload(id, **table) != *now);
        patches.extend(changed.map(|(table, now)| Patch::Workload(id, *table, now)));
        self.tables.take_if(|_| self.pipelines.is_empty());
        if report != state.positions.get(&id).copied() {
            patches.push(Patch::Report(id, report));
        }
        Ok(patches)
    }
}
