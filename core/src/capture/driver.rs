//! What changefeeds do, as a capture sees it. It calls these from its tick, so no method may wait.
//! An error makes it drop every changefeed and join again under a new id. So trouble that concerns
//! only one changefeed is better tried again, and shown through an `error` method.

use std::collections::BTreeSet;

use super::FeedName;
use crate::scheduler::{FeedInfo, Phase, Watermarks};
use crate::{CaptureId, TableId, Ts};

/// Why a [`Driver`] cannot go on.
pub type DriverError = Box<dyn std::error::Error + Send + Sync>;

/// Does the work of changefeeds. [`Pipeline`](crate::pipeline::Pipeline) is the real one.
pub trait Driver: Send + Sync + 'static {
    /// Takes up the owner's duties for a changefeed that has reached `checkpoint`.
    fn own(
        &self,
        capture: CaptureId,
        feed: &FeedName,
        info: &FeedInfo,
        checkpoint: Ts,
    ) -> Result<Box<dyn OwnerTasks>, DriverError>;

    /// Prepares to run a changefeed's tables. The result is dropped once none is left.
    fn process(
        &self,
        capture: CaptureId,
        feed: &FeedName,
        info: &FeedInfo,
    ) -> Result<Box<dyn Tables>, DriverError>;
}

/// The owner's work for one changefeed. Any of it may be repeated by a later owner, or by a former
/// one. Dropping it abandons it.
pub trait OwnerTasks: Send {
    /// The catalog as of `ts`.
    fn catalog(&mut self, ts: Ts) -> Catalog;

    /// Sends the DDL of this commit ts downstream, and says whether that is done. It is called until
    /// it is.
    fn execute_ddl(&mut self, ts: Ts) -> bool;

    /// Is told of the published checkpoint, and of a resolved ts that every table has reached. Says
    /// how much of both has been recorded downstream.
    fn persist_watermarks(
        &mut self,
        _phase: Phase,
        reached: Watermarks,
    ) -> Result<Persisted, DriverError> {
        Ok(Persisted::UpTo(reached))
    }

    /// Lets go of what a removed changefeed holds, and says whether that is done. It is called until
    /// it is.
    fn erase(&mut self) -> bool {
        true
    }

    /// What keeps the work from going on, while it is being tried again. Operators are shown it.
    fn error(&self) -> Option<String> {
        None
    }

    /// An error that lasts until an operator acts. It is shown before any other, which may be long past.
    fn refusal(&self) -> Option<String> {
        None
    }
}

/// The answer of [`OwnerTasks::persist_watermarks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Persisted {
    /// No higher resolved ts is published, and the changefeed finishes only at this checkpoint.
    UpTo(Watermarks),
    /// The source no longer retains what the changefeed needs.
    Expired,
}

/// The source's tables at one ts, and what comes after.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Catalog {
    /// The physical tables.
    pub tables: BTreeSet<TableId>,
    /// The commit ts of the next DDL, if there is one yet.
    pub next_ddl: Option<Ts>,
    /// No DDL up to here is still to come.
    pub resolved: Ts,
}

/// What one changefeed's tables share on one capture.
pub trait Tables: Send {
    /// Starts replicating what a table commits after `start`.
    fn start_table(&mut self, table: TableId, start: Ts) -> Box<dyn TablePipeline>;
}

/// One running table. Dropping it abandons it.
pub trait TablePipeline: Send {
    /// Lets it write downstream up to `limit`, and gives its watermarks.
    fn advance(&mut self, limit: Ts) -> Result<Watermarks, DriverError>;

    /// Tells it to stop. Once it will issue no more writes, this gives its final checkpoint.
    fn stop(&mut self) -> Option<Ts>;

    /// How much work it is, where an idle table is 1. A new table goes to the capture whose tables
    /// have the least in total. Each change costs a write to the meta store, so it should be coarse.
    fn workload(&self) -> u32 {
        1
    }

    /// What keeps it from writing, while it is trying again. Operators are shown it.
    fn error(&self) -> Option<String> {
        None
    }
}
