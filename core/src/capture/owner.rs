//! The owner's tick for one changefeed: its life cycle, its barriers and its schedule.

use std::collections::BTreeMap;

use crashlab_env::{Bug, DynEnv, Probe};

use super::{CaptureError, Driver, FeedName, OwnerTasks, Persisted, Request};
use crate::scheduler::{Demand, FeedState, Patch, Phase, Scheduler, Watermarks};
use crate::{CaptureId, TableId, Ts};

/// Planted where the resolved ts is published.
pub const SINK_AHEAD_OF_META: Bug =
    Bug::new("redo-sink-ahead-of-meta", "The sink writes past the resolved ts in the written meta");

pub(super) const FAILOVER_DURING_MOVE: Probe = Probe::new("owner-failover-during-move");
pub(super) const DDL_DURING_MOVE: Probe = Probe::new("owner-ddl-during-rebalance");
pub(super) const DDL_EXECUTED: Probe = Probe::new("owner-ddl-executed");
pub(super) const FINISHED: Probe = Probe::new("owner-changefeed-finished");
pub(super) const TABLE_DISPATCHED: Probe = Probe::new("owner-table-dispatched");
pub(super) const ERASED: Probe = Probe::new("owner-changefeed-erased");

#[derive(Default)]
pub(super) struct FeedOwner {
    scheduler: Scheduler,
    /// The DDLs up to here have run. A new owner starts just below the checkpoint, so one at the
    /// checkpoint may run twice.
    applied: Option<Ts>,
    /// The tables that were being removed when this owner took over.
    inherited: Vec<TableId>,
    duties: Option<Box<dyn OwnerTasks>>,
    /// The driver's configuration when the duties were taken up. They start again if it differs.
    config: BTreeMap<String, String>,
    /// The checkpoint that has been recorded downstream.
    recorded: Ts,
}

impl FeedOwner {
    pub(super) fn duties(&self) -> Option<&dyn OwnerTasks> {
        self.duties.as_deref()
    }

    pub(super) fn tick(
        &mut self,
        env: &DynEnv,
        driver: &dyn Driver,
        (id, name): (CaptureId, &FeedName),
        state: &FeedState,
        requests: &[Request],
    ) -> Result<Vec<Patch>, CaptureError> {
        let Some(info) = &state.info else { return Ok(Vec::new()) };
        let Some(job) = state.job else {
            return Ok(vec![Patch::Publish(Watermarks::at(info.start_ts))]);
        };
        if self.applied.is_none() && info.phase == Phase::Running {
            let operations = state.statuses.values().flat_map(|status| &status.operations);
            self.inherited =
                operations.filter(|(_, op)| op.delete).map(|(table, _)| *table).collect();
        }
        let applied = self.applied.get_or_insert(job.checkpoint.previous().max(info.start_ts));
        for request in requests {
            match request {
                Request::Move(feed, table, to) if feed == name => {
                    self.scheduler.request_move(*table, *to)
                }
                Request::Rebalance(feed) if feed == name => self.scheduler.request_rebalance(),
                _ => {}
            }
        }

        if self.config != info.config {
            (self.config, self.duties) = (info.config.clone(), None);
        }
        let holds_tables = state.statuses.values().any(|status| status.held().next().is_some());
        let duties = match &mut self.duties {
            Some(duties) => duties,
            None => match driver.own(id, name, info, job.checkpoint) {
                Ok(duties) => self.duties.insert(duties),
                // One that the driver cannot take up can still be paused and removed.
                Err(_) if info.phase == Phase::Removed && !holds_tables => {
                    return Ok(vec![Patch::Erase]);
                }
                Err(_) if info.phase != Phase::Running => {
                    return Ok(self
                        .scheduler
                        .tick(state, &Demand::default(), &|bug| env.planted(bug))?);
                }
                Err(error) => return Err(error.into()),
            },
        };

        // A changefeed that should not run needs no tables, and they stop as they would for a move.
        let (mut demand, mut last_patch) = (Some(Demand::default()), None);
        if info.phase == Phase::Removed && !holds_tables {
            (demand, last_patch) = (None, duties.erase().then_some((Patch::Erase, ERASED)));
        } else if info.phase == Phase::Running {
            let mut catalog = duties.catalog(*applied);
            if let Some(ddl) = catalog.next_ddl.filter(|ddl| job == Watermarks::at(*ddl)) {
                if self.scheduler.is_rebalancing() {
                    env.probe(DDL_DURING_MOVE);
                }
                if duties.execute_ddl(ddl) {
                    env.probe(DDL_EXECUTED);
                    (*applied, catalog) = (ddl, duties.catalog(ddl));
                }
            }
            let (barrier, target) =
                (catalog.next_ddl.unwrap_or(catalog.resolved), info.target_ts.unwrap_or(Ts::MAX));
            if barrier < job.checkpoint {
                // The catalog has not caught up, so its tables may not be those of the checkpoint.
                demand = None;
            } else if job.checkpoint.min(self.recorded) >= target
                && catalog.next_ddl != Some(target)
            {
                (demand, last_patch) = (None, Some((Patch::Finish, FINISHED)));
            } else {
                if self.inherited.drain(..).any(|table| catalog.tables.contains(&table)) {
                    env.probe(FAILOVER_DURING_MOVE);
                }
                demand =
                    Some(Demand { tables: catalog.tables, barrier: Some(barrier.min(target)) });
            }
        }
        if let Some((patch, probe)) = last_patch {
            env.probe(probe);
            return Ok(vec![patch]);
        }
        let mut patches = match demand {
            Some(demand) => self.scheduler.tick(state, &demand, &|bug| env.planted(bug))?,
            None => Vec::new(),
        };

        if patches.iter().any(|patch| matches!(patch, Patch::Add(..) | Patch::Remove(..))) {
            env.probe(TABLE_DISPATCHED);
        }

        let next = match patches.pop_if(|patch| matches!(patch, Patch::Publish(_))) {
            Some(Patch::Publish(next)) => next,
            _ => job,
        };
        match duties
            .persist_watermarks(info.phase, Watermarks { resolved: next.resolved, ..job })?
        {
            Persisted::Expired => patches.push(Patch::Expire),
            Persisted::UpTo(secured) => {
                self.recorded = secured.checkpoint;
                // What has been published was secured by this owner or by a former one.
                let limit = match env.planted(SINK_AHEAD_OF_META) {
                    false => secured.resolved.max(job.resolved),
                    true => Ts::MAX,
                };
                let next = next.lowest(Watermarks::at(limit));
                assert!(
                    next.checkpoint >= job.checkpoint.min(job.resolved),
                    "a checkpoint never falls"
                );
                patches.extend((next != job).then_some(Patch::Publish(next)));
            }
        }
        Ok(patches)
    }
}
