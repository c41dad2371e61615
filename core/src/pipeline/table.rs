//! A capture's tables of one changefeed: each is read, logged, and held until the sink may have it.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;

use crashlab_env::{Env, Probe, Task};
use tokio::sync::watch;

use super::merge::Merge;
use super::outlets::Opener;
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

impl<E: Env> Tables for Arc<Opener<E>> {
    fn start_table(&mut self, table: TableId, start: Ts) -> Box<dyn TablePipeline> {
        let state = State {
            buffer: VecDeque::new(),
            buffered: 0,
            received: start,
            appended: start,
            limit: start,
            stopping: false,
            outlets: None,
            reached: Watermarks::at(start),
            failure: None,
            stopped: false,
        };
        let (job, state) = (self.job.clone(), watch::Sender::new(state));
        let table = Arc::new(Table { job, id: table, state });
        let _task = self.job.env().spawn(table.clone().run(self.clone()));
        Box::new(Running { table, _task })
    }
}

fn size(txn: &TableTxn) -> usize {
    size_of::<TableTxn>() + txn.rows.iter().flat_map(RowChange::rows).map(row_size).sum::<usize>()
}

struct State<E> {
    /// Transactions that are in the redo log's queue, and not yet the sink's.
    buffer: VecDeque<TableTxn>,
    buffered: usize,
    /// Every transaction up to here has entered the buffer.
    received: Ts,
    /// Every transaction up to here is in the redo log or in its queue.
    appended: Ts,
    limit: Ts,
    stopping: bool,
    outlets: Option<(TableControl<E>, Option<RedoStream>)>,
    /// How far the table had come when it started, or when it last gave up its outlets.
    reached: Watermarks,
    /// Why it gave them up.
    failure: Option<PipelineError>,
    stopped: bool,
}

impl<E: Env> State<E> {
    fn watermarks(&self) -> Watermarks {
        let Some((sink, redo)) = &self.outlets else { return self.reached };
        let resolved = redo.as_ref().map_or(self.received, RedoStream::durable);
        Watermarks { checkpoint: sink.checkpoint(), resolved: resolved.max(self.reached.resolved) }
    }
}

struct Table<E: Env> {
    job: Arc<Job<E>>,
    id: TableId,
    state: watch::Sender<State<E>>,
}

struct Running<E: Env> {
    table: Arc<Table<E>>,
    _task: Task<()>,
}

impl<E: Env> TablePipeline for Running<E> {
    fn advance(&mut self, limit: Ts) -> Result<Watermarks, DriverError> {
        let state = &self.table.state;
        state.send_if_modified(|state| {
            let before = state.limit;
            state.limit = before.max(limit);
            limit > before
        });
        Ok(state.borrow().watermarks())
    }

    fn stop(&mut self) -> Option<Ts> {
        let state = &self.table.state;
        state.send_if_modified(|state| !std::mem::replace(&mut state.stopping, true));
        let state = state.borrow();
        state.stopped.then_some(state.reached.checkpoint)
    }

    /// A failure counts until the table has got further than it was then.
    fn error(&self) -> Option<String> {
        let state = self.table.state.borrow();
        let is_stuck = state.watermarks().checkpoint == state.reached.checkpoint;
        state.failure.as_ref().filter(|_| is_stuck).map(ToString::to_string)
    }
}

impl<E: Env> Table<E> {
    async fn until(&self, holds: impl FnMut(&State<E>) -> bool) {
        // The sender is ours, so it cannot have gone.
        _ = self.state.subscribe().wait_for(holds).await;
    }

    /// Runs `work`, unless the table is told to stop first.
    async fn unless_stopping<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.until(|state| state.stopping) => None,
            output = work => Some(output),
        }
    }

    /// After a failure the table starts again from its checkpoint, and disturbs no other changefeed.
    async fn run(self: Arc<Self>, opener: Arc<Opener<E>>) {
        let mut backoff = Backoff::default();
        while let Some(error) = self.attempt(&opener).await {
            let checkpoint = self.state.borrow().reached.checkpoint;
            self.state.send_modify(|state| state.failure = Some(error));
            self.unless_stopping(backoff.wait(&self.job, checkpoint)).await;
        }
        self.state.send_modify(|state| state.stopped = true);
    }

    /// Replicates until a failure, or until the table is told to stop. Either way it returns only
    /// once the sink will issue no more of its writes.
    async fn attempt(&self, opener: &Opener<E>) -> Option<PipelineError> {
        let outlets = match self.unless_stopping(opener.open()).await? {
            Ok(outlets) => outlets,
            Err(error) => return Some(self.job.report(error)),
        };
        let start = self.state.borrow().reached.checkpoint;
        let (writer, control) = outlets.sink.add_table(self.id, start);
        let stream = outlets.log.as_ref().map(|log| log.stream(start));
        self.state.send_modify(|state| state.outlets = Some((control.clone(), stream.clone())));
        let replicate = async {
            self.job.report(tokio::select! {
                biased;
                error = outlets.failed() => error,
                Err(error) = self.deliver(writer, start) => error,
                Err(error) = self.receive(stream.as_ref()) => error,
            })
        };
        let failure = self.unless_stopping(replicate).await;
        let checkpoint = control.stop().await;
        if let Some(stream) = &stream {
            // If the log has failed as well, the next attempt logs these transactions again.
            _ = self.unless_stopping(self.finish_logging(stream)).await;
        }
        self.state.send_modify(|state| {
            state.reached = Watermarks { checkpoint, ..state.watermarks() };
            (state.outlets, state.received, state.appended) = (None, checkpoint, checkpoint);
            (state.buffer, state.buffered) = Default::default();
        });
        failure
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
        let mut reader =
            Reader::start(source.clone(), self.id, start, options.reader.clone()).await?;
        loop {
            // It waits only once all that it holds has been resolved, so the limit can still rise.
            let has_room = |state: &State<E>| state.buffered < options.buffer_size.max(1);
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
                let schema = catalog.table(table, commit_ts).ok_or_else(unknown)?.schema.clone();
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
                state.buffered += transactions.iter().map(size).sum::<usize>();
                state.buffer.extend(transactions);
                state.received = received;
            });
        }
    }

    async fn deliver(
        &self,
        mut sink: TableWriter<E>,
        mut delivered: Ts,
    ) -> Result<Infallible, PipelineError> {
        let due = |state: &State<E>| state.limit.min(state.received);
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
                sink.write(txn, || {}).await?;
                self.job.env().probe(ADMITTED);
            }
            sink.resolve(delivered);
        }
    }
}
