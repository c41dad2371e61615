//! A capture's tables of one changefeed: each is read, logged, and held until the sink may have it.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;

use crashlab_env::{Env, Probe, Task};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use tokio::sync::watch;

use super::merge::Merge;
use super::{Job, PipelineError};
use crate::binlog::{Reader, SourceError, Start};
use crate::capture::{DriverError, TablePipeline, Tables};
use crate::change::{RowChange, TableTxn, row_size};
use crate::redo::{LogKind, RedoLog, RedoStream};
use crate::scheduler::Watermarks;
use crate::sink::{Sink, TableControl, TableWriter};
use crate::{TableId, Ts};

pub(super) const BUFFER_FULL: Probe = Probe::new("pipeline-buffer-full");
pub(super) const ADMITTED: Probe = Probe::new("pipeline-transaction-in-sink");
pub(super) const LOGGED: Probe = Probe::new("pipeline-transaction-in-redo");
pub(super) const STALLED: Probe = Probe::new("pipeline-reader-failed");

/// The sink, and the row log if there is one.
type Opened<E> = Result<Arc<(Sink<E>, Option<RedoLog>)>, PipelineError>;

/// What the tables write to. The first to start opens it for all.
pub(super) struct Outlets<E: Env> {
    job: Arc<Job<E>>,
    opened: Shared<BoxFuture<'static, Opened<E>>>,
}

impl<E: Env> Outlets<E> {
    pub(super) fn start(job: Arc<Job<E>>) -> Self {
        Self { opened: open(job.clone()).boxed().shared(), job }
    }
}

async fn open<E: Env>(job: Arc<Job<E>>) -> Opened<E> {
    let (store, options) = job.host.sink(job.capture, &job.config.sink).await?;
    let log = match &job.config.redo {
        Some(uri) => Some(job.start_log(job.host.redo(uri).await?, LogKind::Row).await?),
        None => None,
    };
    Ok(Arc::new((Sink::start(job.env().clone(), store, options)?, log)))
}

impl<E: Env> Tables for Outlets<E> {
    fn start_table(&mut self, table: TableId, start: Ts) -> Box<dyn TablePipeline> {
        let state = State {
            buffer: VecDeque::new(),
            buffered: 0,
            received: start,
            limit: start,
            stopping: false,
            outlets: None,
            failure: None,
            stopped_at: None,
        };
        let state = watch::Sender::new(state);
        let table = Arc::new(Table { job: self.job.clone(), id: table, start, state });
        let _task = self.job.env().spawn(table.clone().run(self.opened.clone()));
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
    limit: Ts,
    stopping: bool,
    outlets: Option<(TableControl<E>, Option<RedoStream>)>,
    failure: Option<PipelineError>,
    stopped_at: Option<Ts>,
}

struct Table<E: Env> {
    job: Arc<Job<E>>,
    id: TableId,
    start: Ts,
    state: watch::Sender<State<E>>,
}

struct Running<E: Env> {
    table: Arc<Table<E>>,
    _task: Task<()>,
}

impl<E: Env> TablePipeline for Running<E> {
    fn advance(&mut self, limit: Ts) -> Result<Watermarks, DriverError> {
        let Table { state, start, .. } = &*self.table;
        state.send_if_modified(|state| {
            let before = state.limit;
            state.limit = before.max(limit);
            limit > before
        });
        match &*state.borrow() {
            State { failure: Some(error), .. } => Err(error.clone().into()),
            State { outlets: Some((sink, redo)), received, .. } => Ok(Watermarks {
                checkpoint: sink.checkpoint(),
                resolved: redo.as_ref().map_or(*received, RedoStream::durable),
            }),
            _ => Ok(Watermarks::at(*start)),
        }
    }

    fn stop(&mut self) -> Option<Ts> {
        let state = &self.table.state;
        state.send_if_modified(|state| !std::mem::replace(&mut state.stopping, true));
        state.borrow().stopped_at
    }
}

impl<E: Env> Table<E> {
    async fn until(&self, holds: impl FnMut(&State<E>) -> bool) {
        // The sender is ours, so it cannot have gone.
        _ = self.state.subscribe().wait_for(holds).await;
    }

    async fn run(self: Arc<Self>, opened: impl Future<Output = Opened<E>>) {
        let replicate = async {
            let Err(error) = self.replicate(opened).await;
            let error = self.job.report(error);
            self.state.send_modify(|state| state.failure = Some(error));
            pending().await
        };
        tokio::select! {
            biased;
            () = self.until(|state| state.stopping) => {}
            () = replicate => {}
        }
        let outlets = self.state.borrow().outlets.clone();
        let last = match outlets {
            Some((sink, _)) => sink.stop().await,
            None => self.start,
        };
        self.state.send_modify(|state| state.stopped_at = Some(last));
    }

    async fn replicate(
        &self,
        opened: impl Future<Output = Opened<E>>,
    ) -> Result<Infallible, PipelineError> {
        let opened = opened.await?;
        let (sink, log) = &*opened;
        let (writer, control) = sink.add_table(self.id, self.start);
        let stream = log.as_ref().map(|log| log.stream(self.start));
        self.state.send_modify(|state| state.outlets = Some((control, stream.clone())));
        let log_stopped = async {
            match log {
                Some(log) => log.stopped().await,
                None => pending().await,
            }
        };
        tokio::select! {
            biased;
            error = sink.died() => Err(error.into()),
            error = log_stopped => Err(error.into()),
            result = self.deliver(writer) => result,
            result = self.receive(stream.as_ref()) => result,
        }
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
                for txn in &transactions {
                    redo.append(txn).await?;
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

    async fn deliver(&self, mut sink: TableWriter<E>) -> Result<Infallible, PipelineError> {
        let (mut delivered, due) = (self.start, |state: &State<E>| state.limit.min(state.received));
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
