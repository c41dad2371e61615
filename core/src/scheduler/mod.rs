//! The table scheduler: which capture runs which table, and how far the changefeed has come.
//!
//! A tick is a pure function from a snapshot to [`Patch`]es. The design follows TiCDC's owner.

mod balance;
mod patch;
mod state;

use std::collections::{BTreeMap, BTreeSet};

use crashlab_env::Bug;

pub use patch::Patch;
pub use state::{FeedInfo, FeedState, Operation, Phase, Stage, TaskStatus, Watermarks};

use crate::{CaptureId, TableId, Ts};

/// Planted where moves are taken from their queue.
pub const UNKNOWN_MOVE_BLOCKS_QUEUE: Bug = Bug::new(
    "sched-unknown-move-blocks-queue",
    "A move request for a table nobody holds leaves the queue uncleared",
);
/// Planted in the patch that cleans an operation.
pub const CLEANUP_OF_VANISHED_CAPTURE: Bug = Bug::new(
    "sched-cleanup-of-vanished-capture",
    "A patch assumes that the capture's key still exists",
);
/// Planted where the watermarks are published.
pub const WATERMARK_IGNORES_UNPLACED_TABLE: Bug = Bug::new(
    "sched-watermark-ignores-unplaced-table",
    "Watermarks advance in a tick that was not quiet",
);

/// [`Env::planted`](crashlab_env::Env::planted), for code that has no `Env`. Pass `&|_| false`
/// outside the simulator.
pub type Planted<'a> = &'a dyn Fn(Bug) -> bool;

/// What a changefeed needs now.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Demand {
    /// The physical tables that must run.
    pub tables: BTreeSet<TableId>,
    /// The watermarks may not pass this. `None` keeps them where they are.
    pub barrier: Option<Ts>,
}

/// Two captures hold one table, which no correct owner causes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("table {0} is held by two captures")]
pub struct TwoHolders(pub TableId);

/// What an owner remembers of one changefeed between ticks. A failover loses it.
#[derive(Clone, Debug, Default)]
pub struct Scheduler {
    moves: Vec<(TableId, CaptureId)>,
    /// Where each table that is being moved should go.
    targets: BTreeMap<TableId, CaptureId>,
    rebalance: bool,
    /// A rebalance has taken tables, and not all of them run again.
    rebalancing: bool,
    captures_seen: BTreeSet<CaptureId>,
}

impl Scheduler {
    /// Asks for a move. It is dropped if by then the table or the capture is unknown or busy.
    pub(crate) fn request_move(&mut self, table: TableId, to: CaptureId) {
        self.moves.retain(|(queued, _)| *queued != table);
        self.moves.push((table, to));
    }

    /// Asks for the captures' numbers of tables to be brought within one of each other.
    pub(crate) fn request_rebalance(&mut self) {
        self.rebalance = true;
    }

    pub(crate) fn is_rebalancing(&self) -> bool {
        self.rebalancing
    }

    /// One pass. Its patches must have been committed before the next.
    pub fn tick(
        &mut self,
        state: &FeedState,
        demand: &Demand,
        planted: Planted<'_>,
    ) -> Result<Vec<Patch>, TwoHolders> {
        let Some(job) = state.job.filter(|_| !state.captures.is_empty()) else {
            return Ok(Vec::new());
        };
        let mut patches = Vec::new();
        let mut holders: Vec<(TableId, CaptureId)> = Vec::new();
        for (capture, status) in &state.statuses {
            holders.extend(status.held().map(|table| (table, *capture)));
            let finished = status.operations.iter().filter(|(_, op)| op.stage == Stage::Finished);
            patches.extend(finished.map(|(table, _)| Patch::Clean(*capture, *table)));
        }
        // Each capture's tables are a sorted run already, which a stable sort only merges.
        holders.sort();
        if let Some(pair) = holders.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            return Err(TwoHolders(pair[0].0));
        }

        let cleaned = patches.len();
        let mut pass = balance::Pass::new(state, job.checkpoint, &mut patches);
        let unplaced = pass.remove_surplus(&holders, &demand.tables);
        self.targets.retain(|table, _| demand.tables.contains(table));
        pass.place(&unplaced, &mut self.targets, self.rebalancing);
        if self.rebalance || self.captures_seen != state.captures {
            self.captures_seen.clone_from(&state.captures);
            let before = pass.taken();
            self.rebalance = !pass.rebalance(demand.tables.len());
            self.rebalancing |= pass.taken() > before;
        }
        for (table, to) in std::mem::take(&mut self.moves) {
            match holders
                .binary_search_by_key(&table, |(held, _)| *held)
                .map(|index| holders[index].1)
            {
                Ok(from)
                    if from != to && state.captures.contains(&to) && pass.take(from, table) =>
                {
                    self.targets.insert(table, to);
                }
                Err(_) if planted(UNKNOWN_MOVE_BLOCKS_QUEUE) => self.moves.push((table, to)),
                _ => {}
            }
        }

        // A table that has only now been given or taken pins nothing in this snapshot.
        let quiet = patches.len() == cleaned && self.moves.is_empty();
        self.rebalancing &=
            !quiet || state.statuses.values().any(|status| !status.operations.is_empty());
        if let Some(barrier) =
            demand.barrier.filter(|_| quiet || planted(WATERMARK_IGNORES_UNPLACED_TABLE))
        {
            patches.extend(
                Some(watermarks(state, job, barrier))
                    .filter(|next| *next != job)
                    .map(Patch::Publish),
            );
        }
        Ok(patches)
    }
}

/// The resolved ts can fall back to an operation's boundary, but the checkpoint never falls.
fn watermarks(state: &FeedState, job: Watermarks, barrier: Ts) -> Watermarks {
    let mut marks =
        state.positions.values().copied().fold(Watermarks::at(barrier), Watermarks::lowest);
    for (capture, status) in &state.statuses {
        let silent = !status.tables.is_empty() && !state.positions.contains_key(capture);
        let pins = status
            .operations
            .values()
            .map(|op| op.boundary_ts)
            .chain(silent.then_some(job.checkpoint));
        marks = pins.map(Watermarks::at).fold(marks, Watermarks::lowest);
    }
    let checkpoint = marks.checkpoint.min(marks.resolved).max(job.checkpoint);
    Watermarks { checkpoint, resolved: marks.resolved.max(checkpoint) }
}

#[cfg(test)]
mod tests;
