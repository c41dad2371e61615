//! The owner's work for one changefeed. Each record follows the one that makes it safe:
//!
//! ```text
//! tables' redo marks -> DDL log -> redo meta's resolved ts -> new tables' DDLs -> published resolved ts
//! published checkpoint -> sink metadata -> slot, and redo meta's checkpoint -> collection, other DDLs
//! ```
//!
//! A table's creation need not wait for the rows before it, so many go through at once. Every other
//! DDL is a barrier.

mod fence;
mod redo;
mod sink;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use crashlab_env::{Probe, StoreError, Task};
use tokio::sync::watch;

use super::{Backoff, Job, Mismatch, PipelineError};
use crate::Ts;
use crate::binlog::{self, SourceError};
use crate::capture::{Catalog, DriverError, OwnerTasks, Persisted};
use crate::redo::RedoError;
use crate::scheduler::{Phase, Watermarks};

pub(super) const SLOT_UNCOMMITTED: Probe = Probe::new("pipeline-checkpoint-stored-slot-behind");
pub(super) const EXPIRED: Probe = Probe::new("pipeline-slot-expired");

/// A slot whose checkpoint stands still is looked for every so many poll intervals.
const POLLS_PER_SLOT_CHECK: u32 = 10;

const SINK: &str = "sink";
const REDO: &str = "redo";
const CATALOG: &str = "catalog";

/// What the tick asks for.
#[derive(Clone, Copy, PartialEq)]
struct Wanted {
    phase: Phase,
    reached: Watermarks,
    ddl: Ts,
    erase: bool,
}

/// How far the writing to one destination has come.
type Progress = fn(&State) -> Ts;

struct State {
    wanted: Wanted,
    catalog: binlog::Catalog,
    /// The checkpoint in the sink's metadata.
    stored: Ts,
    /// The redo meta. With no redo log, what it would be.
    secured: Watermarks,
    /// The last barrier that has been sent to the sink.
    executed: Ts,
    /// Every creation of a table up to here has been sent there.
    created: Ts,
    /// The sink has the schema files of the snapshot's tables, if there is a snapshot.
    is_prepared: bool,
    /// The newest claim to the sink that is known to be this changefeed's, once this owner has laid one.
    claim: Option<u64>,
    /// The sink has been checked, and is as the changefeed left it.
    is_sink_sound: bool,
    expired: bool,
    erased: bool,
    /// The latest failure of each destination, and how far the writing had come by then.
    failures: BTreeMap<&'static str, (PipelineError, Progress, Ts)>,
}

struct Work {
    job: Arc<Job>,
    /// The published checkpoint when this owner started.
    inherited: Ts,
    state: watch::Sender<State>,
}

pub(super) struct Owner {
    work: Arc<Work>,
    /// The tables that were created up to here have been handed to the scheduler.
    admitted: Ts,
    _task: Task<()>,
}

impl Owner {
    pub(super) fn start(job: Arc<Job>, phase: Phase, checkpoint: Ts) -> Self {
        let state = watch::Sender::new(State {
            wanted: Wanted { phase, reached: Watermarks::at(checkpoint), ddl: Ts(0), erase: false },
            catalog: binlog::Catalog::default(),
            stored: Ts(0),
            secured: Watermarks::at(Ts(0)),
            executed: Ts(0),
            created: checkpoint.previous().max(job.origin()),
            is_prepared: checkpoint >= job.origin(),
            claim: None,
            is_sink_sound: false,
            expired: false,
            erased: false,
            failures: BTreeMap::new(),
        });
        let work = Arc::new(Work { job, inherited: checkpoint, state });
        Self { _task: work.job.env().spawn(work.clone().run()), work, admitted: Ts(0) }
    }

    fn want(&self, change: impl FnOnce(&mut Wanted)) -> watch::Ref<'_, State> {
        self.work.state.send_if_modified(|State { wanted, .. }| {
            let before = *wanted;
            change(wanted);
            *wanted != before
        });
        self.work.state.borrow()
    }
}

impl OwnerTasks for Owner {
    fn catalog(&mut self, ts: Ts) -> Catalog {
        let State { catalog, wanted, .. } = &*self.work.state.borrow();
        // Adding tables holds the watermarks, so the next ones wait until they have passed the last.
        if catalog.next_creation(wanted.reached.checkpoint).is_none_or(|ts| ts > self.admitted) {
            self.admitted = catalog.resolved();
        }
        let resolved =
            catalog.next_creation(self.admitted).map_or(catalog.resolved(), Ts::previous);
        let next_ddl = catalog.next_alteration(ts).filter(|ddl| *ddl <= resolved);
        let tables = catalog.tables(next_ddl.map_or(resolved, Ts::previous).max(ts));
        Catalog { tables: tables.map(|table| table.id).collect(), next_ddl, resolved }
    }

    fn execute_ddl(&mut self, ts: Ts) -> bool {
        self.want(|wanted| wanted.ddl = ts).executed >= ts
    }

    fn persist_watermarks(
        &mut self,
        phase: Phase,
        reached: Watermarks,
    ) -> Result<Persisted, DriverError> {
        let state = self.want(|wanted| {
            let resolved = wanted.reached.resolved.max(reached.resolved);
            (wanted.phase, wanted.reached) = (phase, Watermarks { resolved, ..reached });
        });
        if state.expired {
            return Ok(Persisted::Expired);
        }
        let job = &self.work.job;
        let logged = match job.config.redo {
            Some(_) => state.secured.resolved.max(job.config.snapshot_ts.unwrap_or_default()),
            None => Ts::MAX,
        };
        // A table's rows must not reach the sink before its creation does.
        let created = state.catalog.next_creation(state.created).map_or(Ts::MAX, Ts::previous);
        // Until the sink has been checked, new rows and watermarks could cover the signs of a restore.
        let is_open = state.is_sink_sound && state.is_prepared;
        let resolved = if is_open { logged.min(created) } else { Ts(0) };
        Ok(Persisted::UpTo(Watermarks { resolved, ..state.secured }))
    }

    fn erase(&mut self) -> bool {
        self.want(|wanted| wanted.erase = true).erased
    }

    /// A failure counts until the writing has got further than it was then. One of the redo log also
    /// ends once that has nothing left to write, since a failing sink can hold its checkpoint back.
    fn error(&self) -> Option<String> {
        let state = self.work.state.borrow();
        let mut failures = state.failures.values();
        let stuck = failures.find(|(_, progress, reached)| progress(&state) == *reached);
        stuck.map(|(error, ..)| error.to_string())
    }

    fn refusal(&self) -> Option<String> {
        let state = self.work.state.borrow();
        let mut errors = state.failures.values().map(|(error, ..)| error);
        errors
            .find(|error| matches!(error, PipelineError::Mismatch { .. }))
            .map(ToString::to_string)
    }
}

fn mismatch(uri: &str, reason: Mismatch) -> PipelineError {
    PipelineError::Mismatch { uri: uri.to_owned(), reason }
}

impl Work {
    /// Waits until `look` finds something.
    async fn until<T>(&self, look: impl Fn(&State) -> Option<T>) -> T {
        let mut changes = self.state.subscribe();
        loop {
            if let Some(found) = look(&changes.borrow_and_update()) {
                return found;
            }
            // The sender is ours, so it cannot have gone.
            _ = changes.changed().await;
        }
    }

    async fn run(self: Arc<Self>) {
        let Job { source, config, .. } = &*self.job;
        let may_run = |state: &State| matches!(state.wanted.phase, Phase::Running | Phase::Paused);
        let (of_sink, of_redo): (Progress, Progress) = (|s| s.stored, |s| s.secured.checkpoint);
        tokio::select! {
            biased;
            () = self.until(|state| (!may_run(state)).then_some(())) => {}
            never = self.follow_catalog() => match never {},
            never = self.persist(SINK, of_sink, || self.write_sink()) => match never {},
            never = self.persist(REDO, of_redo, || self.write_redo()) => match never {},
            never = self.record_old_files() => match never {},
            never = self.commit_slot() => match never {},
        }
        self.state.send_modify(|state| state.failures.clear());
        while let Err(error) = source.drop_slot(&config.slot).await {
            self.job.stall(error).await;
        }
        self.until(|state| state.wanted.erase.then_some(())).await;
        while let Err(error) = self.purge().await {
            let passes = matches!(&error, PipelineError::Redo(RedoError::Object(cause))
                if matches!(cause.source, StoreError::Unavailable(_) | StoreError::TimedOut));
            self.job.stall(error).await;
            if !passes {
                // Or a mistyped URI could never be removed.
                break;
            }
        }
        self.state.send_modify(|state| state.erased = true);
    }

    /// Starts a duty again whenever it fails, so that one bad destination disturbs no other.
    async fn persist<F>(
        &self,
        destination: &'static str,
        progress: Progress,
        duty: impl Fn() -> F,
    ) -> Infallible
    where
        F: Future<Output = Result<Infallible, PipelineError>>,
    {
        let mut backoff = Backoff::default();
        loop {
            let Err(error) = duty().await;
            let is_final = matches!(error, PipelineError::Mismatch { .. });
            let (error, reached) = (self.job.report(error), progress(&self.state.borrow()));
            let failure = (error, progress, reached);
            self.state.send_modify(|state| _ = state.failures.insert(destination, failure));
            if is_final {
                return std::future::pending().await;
            }
            backoff.wait(&self.job, reached).await;
        }
    }

    async fn follow_catalog(&self) -> Infallible {
        loop {
            match self.job.source.catalog().await {
                Ok(catalog) => self.state.send_modify(|state| self.take_catalog(state, catalog)),
                Err(error) => _ = self.job.report(error.into()),
            }
            self.job.env().sleep(self.job.options.poll_interval).await;
        }
    }

    fn take_catalog(&self, state: &mut State, catalog: binlog::Catalog) {
        // If its slot has expired, the catalog can have lost DDLs that this changefeed has yet to run.
        if catalog.check_retained(state.wanted.reached.checkpoint.previous()).is_err() {
            return;
        }
        let Some(filter) = self.job.config.filter.clone() else { return state.catalog = catalog };
        let (catalog, renamed) = catalog.filtered(filter, self.job.start_ts);
        state.catalog = catalog;
        if let Some(name) = renamed {
            let reason = format!(
                "the rename to {name} crosses its filter; use `changefeed resume --rebuild`"
            );
            state.failures.insert(CATALOG, (PipelineError::Config(reason), |_| Ts(0), Ts(0)));
        }
    }

    async fn commit_slot(&self) -> Infallible {
        let Job { source, config, options, .. } = &*self.job;
        loop {
            let stored = self.state.borrow().stored;
            match source.commit_slot(&config.slot, stored).await {
                Ok(()) => {
                    let moved = self.until(|state| (state.stored > stored).then_some(()));
                    _ = source
                        .env()
                        .timeout(options.poll_interval.saturating_mul(POLLS_PER_SLOT_CHECK), moved)
                        .await;
                }
                Err(error) => {
                    if matches!(error, SourceError::NoSlot(_)) {
                        source.env().probe(EXPIRED);
                        self.state.send_modify(|state| state.expired = true);
                    }
                    self.job.stall(error).await;
                }
            }
        }
    }
}
