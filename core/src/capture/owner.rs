//! The owner's tick for one changefeed: its life cycle, its barriers and its schedule.

use crashlab_env::{Env, Probe};

use super::{CaptureError, Driver, FeedName, Request};
use crate::Ts;
use crate::scheduler::{Demand, FeedState, Patch, Phase, Scheduler, Watermarks};

pub(super) const FAILOVER_DURING_MOVE: Probe = Probe::new("owner-failover-during-move");
pub(super) const DDL_DURING_MOVE: Probe = Probe::new("owner-ddl-during-rebalance");
pub(super) const DDL_EXECUTED: Probe = Probe::new("owner-ddl-executed");
pub(super) const FINISHED: Probe = Probe::new("owner-changefeed-finished");
pub(super) const ERASED: Probe = Probe::new("owner-changefeed-erased");

#[derive(Default)]
pub(super) struct FeedOwner {
    scheduler: Scheduler,
    /// The DDLs up to here have run. A new owner starts just below the checkpoint, so one at the
    /// checkpoint may run twice.
    applied: Option<Ts>,
}

impl FeedOwner {
    pub(super) fn tick(
        &mut self,
        env: &impl Env,
        driver: &dyn Driver,
        name: &FeedName,
        state: &FeedState,
        requests: &[Request],
    ) -> Result<Vec<Patch>, CaptureError> {
        let Some(info) = &state.info else { return Ok(Vec::new()) };
        let Some(job) = state.job else {
            return Ok(vec![Patch::Publish(Watermarks::at(info.start_ts))]);
        };
        let moving =
            state.statuses.values().any(|status| status.operations.values().any(|op| op.delete));
        if self.applied.is_none() && moving {
            env.probe(FAILOVER_DURING_MOVE);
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

        // A changefeed that should not run needs no tables, and they stop as they would for a move.
        let mut demand = Demand::default();
        if info.phase == Phase::Removed
            && state.statuses.values().all(|status| status.held().next().is_none())
        {
            env.probe(ERASED);
            return Ok(vec![Patch::Erase]);
        } else if info.phase == Phase::Running {
            let mut catalog = driver.catalog(*applied).map_err(CaptureError::Driver)?;
            if let Some(ddl) = catalog.next_ddl.filter(|ddl| job == Watermarks::at(*ddl)) {
                if moving {
                    env.probe(DDL_DURING_MOVE);
                }
                if driver.execute_ddl(name, ddl).map_err(CaptureError::Driver)? {
                    env.probe(DDL_EXECUTED);
                    *applied = ddl;
                    catalog = driver.catalog(ddl).map_err(CaptureError::Driver)?;
                }
            }
            let (barrier, target) =
                (catalog.next_ddl.unwrap_or(catalog.resolved), info.target_ts.unwrap_or(Ts::MAX));
            if barrier < job.checkpoint {
                // The catalog has not caught up, so its tables may not be those of the checkpoint.
                return Ok(Vec::new());
            } else if job.checkpoint >= target && catalog.next_ddl != Some(target) {
                env.probe(FINISHED);
                return Ok(vec![Patch::Finish]);
            }
            demand = Demand { tables: catalog.tables, barrier: Some(barrier.min(target)) };
        }
        Ok(self.scheduler.tick(state, &demand, &|bug| env.planted(bug))?)
    }
}
