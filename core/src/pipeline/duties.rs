//! The owner's work for one changefeed. Each record follows the one that makes it safe:
//!
//! ```text
//! tables' redo marks -> DDL log -> redo meta's resolved ts -> published resolved ts
//! published checkpoint -> sink metadata -> slot, and redo meta's checkpoint -> collection, DDL
//! ```

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use crashlab_env::{Env, Probe, StoreError, Task};
use tokio::sync::watch;

use super::{Backoff, Job, PipelineError};
use crate::Ts;
use crate::binlog::{self, SourceError};
use crate::capture::{Catalog, DriverError, Duties, Secured};
use crate::redo::{self, LogKind, Meta, MetaWriter, RedoError};
use crate::scheduler::{Phase, Watermarks};
use crate::sink::SinkOwner;
use crate::store::Patient;

pub(super) const SLOT_UNCOMMITTED: Probe = Probe::new("pipeline-checkpoint-stored-slot-behind");
pub(super) const EXPIRED: Probe = Probe::new("pipeline-slot-expired");

/// A slot whose checkpoint stands still is looked for every so many poll intervals.
const POLLS_PER_SLOT_CHECK: u32 = 10;
/// So are the redo logs that have landed after the checkpoint passed them.
const POLLS_PER_COLLECTION: u32 = 50;

const SINK: &str = "sink";
const REDO: &str = "redo";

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
    executed: Ts,
    expired: bool,
    erased: bool,
    /// The latest failure of each destination, and how far the writing had come by then.
    failures: BTreeMap<&'static str, (PipelineError, Progress, Ts)>,
}

struct Work<E: Env> {
    job: Arc<Job<E>>,
    state: watch::Sender<State>,
}

pub(super) struct Owner<E: Env> {
    work: Arc<Work<E>>,
    _task: Task<()>,
}

impl<E: Env> Owner<E> {
    pub(super) fn start(job: Arc<Job<E>>, phase: Phase, checkpoint: Ts) -> Self {
        let state = watch::Sender::new(State {
            wanted: Wanted { phase, reached: Watermarks::at(checkpoint), ddl: Ts(0), erase: false },
            catalog: binlog::Catalog::default(),
            stored: Ts(0),
            secured: Watermarks::at(Ts(0)),
            executed: Ts(0),
            expired: false,
            erased: false,
            failures: BTreeMap::new(),
        });
        let work = Arc::new(Work { job, state });
        Self { _task: work.job.env().spawn(work.clone().run()), work }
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

impl<E: Env> Duties for Owner<E> {
    fn catalog(&mut self, ts: Ts) -> Catalog {
        let catalog = &self.work.state.borrow().catalog;
        Catalog {
            tables: catalog.tables(ts).map(|table| table.id).collect(),
            next_ddl: catalog.ddls(ts).next().map(|ddl| ddl.commit_ts()),
            resolved: catalog.resolved(),
        }
    }

    fn execute_ddl(&mut self, ts: Ts) -> bool {
        self.want(|wanted| wanted.ddl = ts).executed >= ts
    }

    fn secure(&mut self, phase: Phase, reached: Watermarks) -> Result<Secured, DriverError> {
        let state = self.want(|wanted| {
            let resolved = wanted.reached.resolved.max(reached.resolved);
            (wanted.phase, wanted.reached) = (phase, Watermarks { resolved, ..reached });
        });
        match &*state {
            State { expired: true, .. } => Ok(Secured::Expired),
            State { secured, .. } if self.work.job.config.redo.is_some() => {
                Ok(Secured::Through(*secured))
            }
            State { secured, .. } => {
                Ok(Secured::Through(Watermarks { resolved: Ts::MAX, ..*secured }))
            }
        }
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
}

impl<E: Env> Work<E> {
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
            let (error, reached) = (self.job.report(error), progress(&self.state.borrow()));
            let failure = (error, progress, reached);
            self.state.send_modify(|state| _ = state.failures.insert(destination, failure));
            backoff.wait(&self.job, reached).await;
        }
    }

    async fn purge(&self) -> Result<(), PipelineError> {
        let Job { host, config, .. } = &*self.job;
        let Some(uri) = &config.redo else { return Ok(()) };
        let (store, options) = host.redo(uri).await?;
        let store = Patient::new(self.job.env().clone(), store, options.patience);
        Ok(redo::purge(&store, &config.redo_name).await?)
    }

    async fn follow_catalog(&self) -> Infallible {
        loop {
            match self.job.source.catalog().await {
                Ok(catalog) => self.state.send_modify(|state| state.catalog = catalog),
                Err(error) => _ = self.job.report(error.into()),
            }
            self.job.env().sleep(self.job.options.poll_interval).await;
        }
    }

    async fn write_sink(&self) -> Result<Infallible, PipelineError> {
        let Job { host, capture, config, .. } = &*self.job;
        let (store, options) = host.sink(*capture, &config.sink).await?;
        let mut sink = SinkOwner::new(self.job.env().clone(), store, options)?;
        loop {
            // A DDL waits for the redo meta, so that recovery never replays rows from before it.
            let due = |State { wanted, stored, secured, executed, catalog, .. }: &State| {
                let runs = *executed < wanted.ddl && wanted.ddl <= secured.checkpoint;
                let ddl = runs.then(|| catalog.ddls(wanted.ddl.previous()).next()).flatten();
                let checkpoint = wanted.reached.checkpoint;
                (ddl.is_some() || checkpoint > *stored).then_some((checkpoint, ddl))
            };
            match self.until(due).await {
                (_, Some(ddl)) => {
                    sink.write_ddl(&ddl).await?;
                    self.state.send_modify(|state| state.executed = ddl.commit_ts());
                }
                (checkpoint, None) => {
                    sink.write_checkpoint(checkpoint).await?;
                    self.job.env().probe(SLOT_UNCOMMITTED);
                    self.state.send_modify(|state| state.stored = checkpoint);
                }
            }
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

    /// The next meta. Its checkpoint is the sink's own, which is where recovery finds the downstream.
    async fn next_meta(&self) -> (Watermarks, binlog::Catalog) {
        self.until(|State { wanted, stored, secured, catalog, .. }| {
            let next = Watermarks { checkpoint: *stored, ..wanted.reached };
            (next != *secured && catalog.resolved() >= next.resolved)
                .then(|| (next, catalog.clone()))
        })
        .await
    }

    async fn write_redo(&self) -> Result<Infallible, PipelineError> {
        let job @ Job { host, capture, config, start_ts, .. } = &*self.job;
        let Some(uri) = &config.redo else {
            loop {
                let (next, _) = self.next_meta().await;
                self.state.send_modify(|state| state.secured = next);
            }
        };
        let (store, options) = host.redo(uri).await?;
        let (env, capture, name) = (job.env().clone(), capture.to_string(), &config.redo_name);
        let mut metas =
            MetaWriter::start(env, store.clone(), options.patience, &capture, name, *start_ts)
                .await?;
        let log = job.start_log((store, options), LogKind::Ddl).await?;
        // The DDLs below the checkpoint were logged before it could pass them.
        let mut logged = self.state.borrow().wanted.reached.checkpoint.previous().max(*start_ts);
        let stream = log.stream(logged);
        let idle = job.options.poll_interval.saturating_mul(POLLS_PER_COLLECTION);
        let mut collected = None;
        loop {
            let checkpoint = metas.written().checkpoint;
            if collected
                .is_none_or(|(up_to, at)| up_to < checkpoint || job.env().now() - at >= idle)
            {
                // Logs that are left for now cost only space, so they must not hold up the next meta.
                metas.collect().await.unwrap_or_else(|error| _ = job.report(error.into()));
                collected = Some((checkpoint, job.env().now()));
            }
            let Ok((next, catalog)) = job.env().timeout(idle, self.next_meta()).await else {
                self.state.send_if_modified(|state| state.failures.remove(REDO).is_some());
                continue;
            };
            let ddls = catalog.ddls(logged).take_while(|ddl| ddl.commit_ts() <= next.resolved);
            for ddl in ddls.collect::<Vec<_>>() {
                logged = ddl.commit_ts();
                stream.append_ddl(&ddl).await?;
                stream.resolve(logged).await?;
            }
            stream.durable_past(logged.previous()).await?;
            metas.publish(Meta { checkpoint: next.checkpoint, resolved: next.resolved }).await?;
            self.state.send_modify(|state| {
                state.secured = next;
                state.failures.remove(REDO);
            });
        }
    }
}
