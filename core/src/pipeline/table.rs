//! A capture's tables of one changefeed: each is read, logged, and held until the sink may have it.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use crashlab_env::{Limit, Probe, Task};
use tokio::sync::watch;

use super::idle::IdleTables;
use super::merge::Merge;
use super::outlets::{Opener, Outlets};
use super::{Backoff, Job, PipelineError};
use crate::binlog::{Reader, SourceError, Start};
use crate::capture::{DriverError, TablePipeline, Tables};
use crate::change::{RowChange, TableTxn, row_size};
use crate::redo::{RedoError, RedoStream};
use crate::scheduler::Watermarks;
use crate::sink::{TableControl, TableWriter};
use crate::{TableId, Ts};

pub(super) const BUFFER_FULL: Probe = Probe::new("pipeline-buffer-full");
pub(super) const ADMITTED: Probe = Probe::new("pipeline-transaction-in-sink");
pub(super) const LOGGED: Probe = Probe::new("pipeline-transaction-in-redo");
pub(super) const STALLED: Probe = Probe::new("pipeline-reader-failed");
pub(super) const WENT_IDLE: Probe = Probe::new("pipeline-table-went-idle");

/// A table goes idle once it has had no commit for this many poll intervals.
const POLLS_UNTIL_IDLE: Limit = Limit::new("pipeline-polls-until-idle", 5, 1);

/// A table's workload is 1, and 1 more for each time that it reads this many bytes a second.
const WORKLOAD_UNIT: Limit = Limit::new("pipeline-workload-unit", 256 << 10, 64);
const MEASURED_SECONDS: u64 = 2;

/// What one changefeed's tables share on a capture.
pub(super) struct FeedTables {
    opener: Arc<Opener>,
    idle: Arc<IdleTables>,
    _watching: Task<Infallible>,
}

impl FeedTables {
    pub(super) fn start(job: Arc<Job>) -> Self {
        let idle = Arc::<IdleTables>::default();
        let _watching = job.env().spawn(idle.clone().watch(job.clone()));
        Self { opener: Arc::new(Opener::new(job)), idle, _watching }
    }
}

impl Tables for FeedTables {
    fn start_table(&mut self, table: TableId, start: Ts) -> Box<dyn TablePipeline> {
        let state = State {
            buffer: VecDeque::new(),
            buffered: 0,
            bytes_read: 0,
            workload: 1,
            received: start,
            appended: start,
            newest: start,
            limit: start,
            stopping: false,
            outlets: None,
            // A snapshot is not logged, so it holds back only the checkpoint.
            reached: Watermarks {
                checkpoint: start,
                resolved: start.max(self.opener.job.origin()),
            },
            failure: None,
            stopped: false,
        };
        let (job, state) = (self.opener.job.clone(), watch::Sender::new(state));
        let table = Arc::new(Table { job, id: table, state });
        let _task =
            table.job.env().spawn(table.clone().run(self.opener.clone(), self.idle.clone()));
        Box::new(Running { table, _task })
    }
}

fn size(txn: &TableTxn) -> usize {
    size_of::<TableTxn>() + txn.rows.iter().flat_map(RowChange::rows).map(row_size).sum::<usize>()
}

struct State {
    /// Transactions that are in the redo log's queue, and not yet the sink's.
    buffer: VecDeque<TableTxn>,
    buffered: usize,
    /// All that has ever entered the buffer.
    bytes_read: u64,
    workload: u32,
    /// Every transaction up to here has entered the buffer.
    received: Ts,
    /// Every transaction up to here is in the redo log or in its queue.
    appended: Ts,
    /// The commit ts of the last transaction that has entered the buffer.
    newest: Ts,
    limit: Ts,
    stopping: bool,
    outlets: Option<(TableControl, Option<RedoStream>)>,
    /// How far the table had come when it last had no outlets.
    reached: Watermarks,
    /// Why it gave them up.
    failure: Option<PipelineError>,
    stopped: bool,
}

impl State {
    fn watermarks(&self) -> Watermarks {
        let Some((sink, redo)) = &self.outlets else { return self.reached };
        let resolved = redo.as_ref().map_or(self.received, RedoStream::durable);
        Watermarks {
            checkpoint: sink.checkpoint().max(self.reached.checkpoint),
            resolved: resolved.max(self.reached.resolved),
        }
    }
}

struct Table {
    job: Arc<Job>,
    id: TableId,
    state: watch::Sender<State>,
}

struct Running {
    table: Arc<Table>,
    _task: Task<()>,
}

impl TablePipeline for Running {
    fn advance(&mut self, limit: Ts) -> Result<Watermarks, DriverError> {
        let state = &self.table.state;
        state.send_if_modified(|state| {
            let before = state.limit;
            state.limit = before.max(limit);
            if state.outlets.is_none() {
                // Then it has no commit between its checkpoint and what it has received.
                let checkpoint = state.received.min(state.limit);
                state.reached.checkpoint = state.reached.checkpoint.max(checkpoint);
            }
            state.outlets.is_some() && limit > before
        });
        Ok(state.borrow().watermarks())
    }

    fn stop(&mut self) -> Option<Ts> {
        let state = &self.table.state;
        state.send_if_modified(|state| !std::mem::replace(&mut state.stopping, true));
        let state = state.borrow();
        state.stopped.then_some(state.reached.checkpoint)
    }

    fn workload(&self) -> u32 {
        self.table.state.borrow().workload
    }

    /// A failure counts until the table has got further than it was then.
    fn error(&self) -> Option<String> {
        let state = self.table.state.borrow();
        let is_stuck = state.watermarks().checkpoint == state.reached.checkpoint;
        state.failure.as_ref().filter(|_| is_stuck).map(ToString::to_string)
    }
}

impl Table {
    async fn until(&self, holds: impl FnMut(&State) -> bool) {
        // The sender is ours, so it cannot have gone.
        _ = self.state.subscribe().wait_for(holds).await;
    }

    /// Says why the table stands where it is now, or that nothing holds it up. No task waits for that.
    fn show(&self, failure: Option<PipelineError>) {
        self.state.send_if_modified(|state| {
            state.reached.checkpoint = state.watermarks().checkpoint;
            state.failure = failure;
            false
        });
    }

    /// Runs `work`, unless the table is told to stop first.
    async fn unless_stopping<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.until(|state| state.stopping) => None,
            output = work => Some(output),
        }
    }

    /// The table is idle until it has a commit. After a failure it starts again from its checkpoint,
    /// and disturbs no other changefeed.
    async fn run(self: Arc<Self>, opener: Arc<Opener>, idle: Arc<IdleTables>) {
        let mut backoff = Backoff::default();
        while let Some(changed) = self.unless_stopping(self.clone().stay_idle(&idle)).await {
            let failure = self.attempt(&opener, changed).await.err();
            let (checkpoint, has_failed) =
                (self.state.borrow().reached.checkpoint, failure.is_some());
            self.state.send_modify(|state| state.failure = failure);
            if has_failed {
                self.unless_stopping(backoff.wait(&self.job, checkpoint)).await;
            }
        }
        self.state.send_modify(|state| state.stopped = true);
    }

    /// Gives a ts up to which the table may have a commit that is not in the sink.
    async fn stay_idle(self: Arc<Self>, idle: &IdleTables) -> Ts {
        let (id, position) = (self.id, self.state.borrow().received);
        if position < self.job.origin() {
            return self.job.origin();
        }
        let advance = move |position: Ts| {
            // No task waits for this, and waking one for each idle table is the cost to avoid.
            self.state.send_if_modified(|state| {
                if !state.stopping {
                    (state.received, state.failure) = (position, None);
                    state.reached.resolved = state.reached.resolved.max(position);
                }
                false
            });
        };
        idle.wait(id, position, advance).await
    }

    /// Completes once the table has read up to `changed`, has stored all of that, and has then had no
    /// commit for a while.
    async fn has_gone_idle(&self, changed: Ts) {
        let (env, poll_interval) = (self.job.env(), self.job.options.poll_interval);
        loop {
            let newest = self.state.borrow().newest;
            env.sleep(poll_interval.saturating_mul(env.limit(POLLS_UNTIL_IDLE) as u32)).await;
            let state = self.state.borrow();
            let is_stored = state.watermarks().checkpoint >= newest.max(changed);
            if is_stored && state.newest == newest {
                return env.probe(WENT_IDLE);
            }
        }
    }

    /// Keeps the workload in step with what the table reads.
    async fn measure(&self) -> Infallible {
        let env = self.job.env();
        loop {
            let before = self.state.borrow().bytes_read;
            env.sleep(Duration::from_secs(MEASURED_SECONDS)).await;
            self.state.send_if_modified(|state| {
                let units = (state.bytes_read - before)
                    / MEASURED_SECONDS
                    / env.limit(WORKLOAD_UNIT) as u64;
                state.workload = u32::try_from(units + 1).unwrap_or(u32::MAX);
                false
            });
        }
    }

    /// Replicates until the table goes idle, fails, or is told to stop. In each case it returns only
    /// once the sink will issue no more of its writes.
    async fn attempt(&self, opener: &Opener, changed: Ts) -> Result<(), PipelineError> {
        let Some(opened) = self.unless_stopping(opener.open()).await else { return Ok(()) };
        let outlets = opened.map_err(|error| self.job.report(error))?;
        let start = self.state.borrow().reached.checkpoint;
        let (writer, control) = outlets.sink.add_table(self.id, start);
        let read_from = start.max(self.job.origin());
        let stream = outlets.log.as_ref().map(|log| log.stream(read_from));
        self.state.send_modify(|state| {
            state.outlets = Some((control.clone(), stream.clone()));
            state.received = state.received.max(read_from);
        });
        let replicate = async {
            Err(self.job.report(tokio::select! {
                biased;
                error = outlets.failed() => error,
                Err(error) = self.deliver(opener, &outlets, writer, start) => error,
                Err(error) = self.receive(stream.as_ref()) => error,
                () = self.has_gone_idle(changed) => return Ok(()),
                never = self.measure() => match never {},
            }))
        };
        let ended = self.unless_stopping(replicate).await;
        if let Some(Err(error)) = &ended {
            // Stopping can take as long as the sink's interval.
            self.show(Some(error.clone()));
        }
        control.stop().await;
        if let Some(stream) = &stream {
            // If the log has failed as well, the next attempt logs these transactions again.
            _ = self.unless_stopping(self.finish_logging(stream)).await;
        }
        self.state.send_modify(|state| {
            state.reached = state.watermarks();
            let checkpoint = state.reached.checkpoint;
            (state.outlets, state.received, state.appended) = (None, checkpoint, checkpoint);
            (state.buffer, state.buffered, state.workload) = (VecDeque::new(), 0, 1);
        });
        ended.unwrap_or(Ok(()))
    }

    /// Waits until what has been appended is durable. Without this, a sink that always dies before
    /// the log's next flush would have every attempt log the same transactions.
    async fn finish_logging(&self, redo: &RedoStream) -> Result<(), RedoError> {
        let appended = self.state.borrow().appended;
        if appended > redo.durable() {
            redo.resolve(appended).await?;
            redo.durable_past(appended.previous()).await?;
        }
        Ok(())
    }

    /// A data node that is down stalls only the tables that it has a part of.
    async fn receive(&self, redo: Option<&RedoStream>) -> Result<Infallible, PipelineError> {
        loop {
            match self.read(redo).await {
                Err(PipelineError::Source(SourceError::Redistributed(_))) => {}
                Err(PipelineError::Source(error)) => {
                    self.job.env().probe(STALLED);
                    self.job.stall(error).await;
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn read(&self, redo: Option<&RedoStream>) -> Result<Infallible, PipelineError> {
        let Job { source, options, .. } = &*self.job;
        let (mut received, mut merge) = (self.state.borrow().received, Merge::default());
        let start = Start::After(received);
        // A table's first version in the sink is that of the snapshot.
        let mut copied = None;
        let mut reader =
            Reader::start(source.clone(), self.id, start, options.reader.clone()).await?;
        loop {
            // It waits only once all that it holds has been resolved, so the limit can still rise.
            let has_room = |state: &State| state.buffered < options.buffer_size.max(1);
            if !has_room(&self.state.borrow()) {
                self.job.env().probe(BUFFER_FULL);
                self.until(has_room).await;
            }
            merge.push(reader.next().await?.records);
            if reader.complete() <= received {
                continue;
            }
            received = reader.complete();
            let (catalog, mut transactions) = (source.known_catalog(), Vec::new());
            while let Some((commit_ts, rows)) = merge.pop(received) {
                let (table, start_ts) = (self.id, commit_ts.previous());
                assert!(commit_ts <= received, "only complete transactions leave the merge");
                let unknown =
                    || PipelineError::Config(format!("table {table} is not in the catalog"));
                catalog.check_retained(commit_ts)?;
                let state = catalog.table(table, commit_ts).ok_or_else(unknown)?;
                let schema = match self.job.config.snapshot_ts {
                    Some(ts) if state.schema.version < ts => {
                        copied.get_or_insert_with(|| state.schema_at(ts)).clone()
                    }
                    _ => state.schema.clone(),
                };
                transactions.push(TableTxn { table, schema, start_ts, commit_ts, rows });
            }
            if let Some(redo) = redo {
                // A table that starts again reads from its checkpoint, and much of that is logged.
                let logged = self.state.borrow().reached.resolved;
                for txn in transactions.iter().filter(|txn| txn.commit_ts > logged) {
                    redo.append(txn).await?;
                    self.state.send_modify(|state| state.appended = txn.commit_ts);
                    self.job.env().probe(LOGGED);
                }
                redo.resolve(received).await?;
            }
            self.state.send_modify(|state| {
                let bytes = transactions.iter().map(size).sum::<usize>();
                state.buffered += bytes;
                state.bytes_read += bytes as u64;
                state.newest = transactions.last().map_or(state.newest, |txn| txn.commit_ts);
                state.buffer.extend(transactions);
                state.received = received;
            });
        }
    }

    async fn deliver(
        &self,
        opener: &Opener,
        outlets: &Outlets,
        mut sink: TableWriter,
        mut delivered: Ts,
    ) -> Result<Infallible, PipelineError> {
        let due = |state: &State| state.limit.min(state.received);
        if let Some(ts) = self.job.config.snapshot_ts.filter(|ts| delivered < *ts) {
            // The owner publishes that once the sink has the tables' schema files.
            self.until(|state| state.limit >= ts).await;
            let _turn = opener.copies.acquire().await;
            self.job.copy(self.id, ts, &mut sink, |failure| self.show(failure)).await?;
            self.show(None);
        }
        loop {
            self.until(|state| due(state) > delivered).await;
            let mut next = None;
            self.state.send_if_modified(|state| {
                let due = due(state);
                next = state.buffer.pop_front_if(|txn| txn.commit_ts <= due);
                delivered = next.as_ref().map_or(due, |txn| txn.commit_ts);
                state.buffered -= next.as_ref().map_or(0, size);
                next.is_some()
            });
            if let Some(txn) = next {
                let limit = self.state.borrow().limit;
                outlets.mark_rows(&self.job, txn.commit_ts, limit).await?;
                sink.write(txn, || {}).await?;
                self.job.env().probe(ADMITTED);
            }
            sink.resolve(delivered);
        }
    }
}
