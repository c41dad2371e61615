//! The owner's work on the sink: it checks what is there, and then writes DDLs and checkpoints.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{SLOT_UNCOMMITTED, State, Work, mismatch};
use crate::Ts;
use crate::change::{Ddl, DdlKind, TableName, TableSchema, quoted};
use crate::pipeline::{Backoff, Mismatch, PipelineError};
use crate::sink::{Mark, SinkError, SinkOwner};

/// How many new tables' schema files are written at once, and how many in one step.
const CREATIONS_AT_ONCE: usize = 16;
const CREATIONS_PER_STEP: usize = 256;

enum Step {
    Creations(Vec<Ddl>),
    Barrier(Ddl),
    Checkpoint(Ts),
}

impl State {
    /// What the sink needs next. A checkpoint waits for its interval, unless a barrier waits for it.
    /// None comes before the changefeed's `origin`, where a consumer would take the tables for empty.
    fn sink_step(&self, is_checkpoint_due: bool, origin: Ts) -> Option<Step> {
        let Self { wanted, stored, secured, executed, created, catalog, .. } = self;
        if catalog.next_creation(*created).is_some_and(|ts| ts <= secured.resolved) {
            let logged =
                catalog.ddls(*created).take_while(|ddl| ddl.commit_ts() <= secured.resolved);
            let creations = logged.filter(|ddl| ddl.kind == DdlKind::CreateTable);
            return Some(Step::Creations(creations.take(CREATIONS_PER_STEP).collect()));
        }
        let is_at_barrier = *executed < wanted.ddl;
        // A barrier waits for the redo meta, so that recovery never replays rows from before it.
        if is_at_barrier && wanted.ddl <= secured.checkpoint {
            return catalog.ddls(wanted.ddl.previous()).next().map(Step::Barrier);
        }
        let checkpoint = wanted.reached.checkpoint;
        let is_ready = checkpoint > *stored && checkpoint >= origin;
        (is_ready && (is_checkpoint_due || is_at_barrier)).then_some(Step::Checkpoint(checkpoint))
    }
}

/// The source has no statement for a database, and TiCDC's consumer needs one before its first table.
/// Its version is below every table's, and the same for each owner.
fn creation_of_database(name: &str) -> Ddl {
    let schema = TableSchema::new(TableName::new(name, ""), Ts(1), Vec::new()).into();
    let query = format!("CREATE DATABASE IF NOT EXISTS {}", quoted(name));
    Ddl { kind: DdlKind::CreateDatabase, query, start_ts: Ts(0), schema }
}

impl Work {
    pub(super) async fn write_sink(&self) -> Result<Infallible, PipelineError> {
        let Err(error) = self.keep_writing_sink().await;
        if matches!(
            error,
            PipelineError::Mismatch { .. } | PipelineError::Sink(SinkError::Unconditional)
        ) {
            self.state.send_modify(|state| state.is_sink_sound = false);
        }
        Err(error)
    }

    async fn keep_writing_sink(&self) -> Result<Infallible, PipelineError> {
        let opened = self.open_sink().await;
        self.state.send_modify(|state| match &opened {
            Ok(_) => state.is_sink_sound = true,
            // A sink that is there and cannot be understood must take no more rows either.
            Err(PipelineError::Sink(SinkError::Malformed { .. })) => state.is_sink_sound = false,
            Err(_) => {}
        });
        let ((mut sink, interval), env) = (opened?, self.job.env());
        let (mut due, mut databases) = (env.now(), BTreeSet::new());
        if !self.state.borrow().is_prepared {
            self.prepare_snapshot(&sink, &mut databases).await?;
        }
        let origin = self.job.origin();
        loop {
            let now = env.now();
            let step = self.until(|state| state.sink_step(due <= now, origin));
            let step = if due <= now { Ok(step.await) } else { env.timeout(due - now, step).await };
            match step {
                Ok(Step::Creations(ddls)) => {
                    let last = ddls.last().map_or(Ts(0), Ddl::commit_ts);
                    // Any other DDL comes after the mark of its own checkpoint.
                    self.job.source.announce(&self.job.config.slot, last).await?;
                    sink.mark(Mark::Rows, last, None).await?;
                    create_tables(&sink, &mut databases, ddls).await?;
                    self.state.send_modify(|state| state.created = last);
                }
                Ok(Step::Barrier(ddl)) => {
                    if ddl.kind == DdlKind::RenameTable {
                        sink.write_ddl(&creation_of_database(&ddl.schema.name.schema)).await?;
                    }
                    sink.write_ddl(&ddl).await?;
                    self.state.send_modify(|state| state.executed = ddl.commit_ts());
                }
                Ok(Step::Checkpoint(checkpoint)) => {
                    self.check_later_claims(&sink).await?;
                    sink.raise_checkpoint(checkpoint).await?;
                    due = env.now() + interval;
                    env.probe(SLOT_UNCOMMITTED);
                    self.state.send_modify(|state| state.stored = checkpoint);
                    // No row depends on the purge, so one that fails waits for the next checkpoint.
                    if let Err(error) = sink.purge_if_due(checkpoint).await {
                        self.job.report(error.into());
                    }
                }
                Err(_) => {}
            }
        }
    }

    /// Gives a sink of an earlier version its record.
    pub(super) async fn record_old_files(&self) -> Infallible {
        let (job, config) = (&self.job, &self.job.config);
        if !config.is_recorded {
            self.until(|state| state.is_sink_sound.then_some(())).await;
            let record = || async {
                let (store, options) = job.host.sink(job.capture, &config.sink).await?;
                let sink = SinkOwner::new(job.env().clone(), store, options)?;
                Ok::<_, PipelineError>(sink.record_old_files(self.inherited).await?)
            };
            let mut backoff = Backoff::default();
            while let Err(error) = record().await {
                job.report(error);
                backoff.wait(job, Ts(0)).await;
            }
        }
        std::future::pending().await
    }

    /// Drops the tables that a former changefeed has left in the sink, and creates those of the snapshot.
    async fn prepare_snapshot(
        &self,
        sink: &SinkOwner,
        databases: &mut BTreeSet<String>,
    ) -> Result<(), PipelineError> {
        let (start_ts, ts) = (self.job.start_ts, self.job.origin());
        let former = sink.versions().await?.into_iter().filter(|(_, version)| *version < start_ts);
        for name in BTreeSet::from_iter(former.map(|(name, _)| name)) {
            let query = format!("DROP TABLE IF EXISTS {}", name.quoted());
            let schema = TableSchema::new(name, start_ts, Vec::new()).into();
            sink.write_ddl(&Ddl { kind: DdlKind::DropTable, query, start_ts, schema }).await?;
        }
        let creations = self.until(|State { catalog, .. }| {
            (catalog.resolved() >= ts)
                .then(|| catalog.tables(ts).map(|it| it.creation_at(ts)).collect())
        });
        create_tables(sink, databases, creations.await).await?;
        self.state.send_modify(|state| state.is_prepared = true);
        Ok(())
    }

    /// The sink, once it has been checked, and the interval between its checkpoints.
    async fn open_sink(&self) -> Result<(SinkOwner, Duration), PipelineError> {
        let (job, config) = (&self.job, &self.job.config);
        let (store, mut options) = job.host.sink(job.capture, &config.sink).await?;
        let interval = std::mem::take(&mut options.checkpoint_interval);
        let sink = SinkOwner::new(job.env().clone(), store, options)?;
        let sink = sink.of_changefeed(&config.id, config.snapshot_ts, config.is_recorded);

        // The sink's checkpoint follows the published one, and the slot follows the sink's.
        let is_first_look = !self.state.borrow().is_sink_sound;
        let stored = self.state.borrow().stored;
        let recorded = match is_first_look {
            true => job.source.slot(&config.slot).await?.checkpoint,
            false => stored,
        };
        let recorded = Some(recorded).filter(|ts| *ts > job.start_ts);
        let metadata = sink.metadata().await?;
        let found = metadata.as_ref().map(|metadata| metadata.checkpoint_ts);
        let reason = match (recorded, found) {
            _ if metadata.is_some_and(|it| config.is_foreign(&it, job.start_ts)) => {
                Mismatch::Foreign
            }
            (Some(recorded), _) if found < Some(recorded) => Mismatch::Behind(recorded),
            (_, Some(found)) if is_first_look && found > self.inherited => Mismatch::Ahead(found),
            _ if !is_first_look => return Ok((sink, interval)),
            _ => {
                self.check_marks(&sink).await?;
                let claim = self.claim_sink(&sink).await?;
                self.state.send_modify(|state| state.claim = Some(claim));
                return Ok((sink, interval));
            }
        };
        Err(mismatch(&config.sink, reason))
    }
}

/// `databases` are those that the sink is known to have.
async fn create_tables(
    sink: &SinkOwner,
    databases: &mut BTreeSet<String>,
    ddls: Vec<Ddl>,
) -> Result<(), SinkError> {
    for ddl in &ddls {
        if databases.insert(ddl.schema.name.schema.clone()) {
            sink.write_ddl(&creation_of_database(&ddl.schema.name.schema)).await?;
        }
    }
    let create = |ddl: Ddl| async move { sink.write_ddl(&ddl).await };
    stream::iter(ddls).map(Ok).try_for_each_concurrent(CREATIONS_AT_ONCE, create).await
}
