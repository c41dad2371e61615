//! One queue for events and resolved marks, so that a mark cannot become durable before the events
//! that it covers.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crashlab_env::{Bug, DynEnv, Instant, Probe, StoreError};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};

use super::writer::Writer;
use super::{Changefeed, Event, LogKind, RedoError, RedoOptions, RedoRow, Storage};
use crate::Ts;
use crate::boxed;
use crate::change::{Ddl, TableTxn};
use crate::task::{Stopped, uninterrupted};

/// Planted where a mark is queued.
pub const FLUSH_OVERTAKES_ROWS: Bug = Bug::new(
    "redo-flush-overtakes-rows",
    "A mark becomes durable while earlier rows are still queued",
);
/// Planted where a flush is judged.
pub const CANCELLED_FLUSH_SUCCEEDS: Bug =
    Bug::new("redo-cancelled-flush-succeeds", "A flush cancelled by an outage reads as success");

pub(super) const FLUSHED: Probe = Probe::new("redo-flushed-unpublished");
pub(super) const EARLY_FLUSH: Probe = Probe::new("redo-early-flush");

const CLOSING_DEADLINE: Duration = Duration::from_secs(15);

/// A resolved ts, and where to publish it once it is durable.
type Mark = (Arc<watch::Sender<Ts>>, Ts);

enum Command {
    Append(Vec<Event>),
    Resolve(Mark),
}

struct Shared {
    /// The marks whose events have all been appended, in order.
    pending: Mutex<Vec<Mark>>,
    stopped: Stopped<RedoError>,
    marks_jump_the_queue: bool,
}

/// One capture's row log, or the owner's DDL log. Any failure is permanent: start another.
/// Dropping it abandons what has not been flushed, and unlocks its directory soon after.
pub struct RedoLog {
    shared: Arc<Shared>,
    queue: mpsc::Sender<Command>,
    closing: watch::Sender<bool>,
    closed: oneshot::Receiver<Result<(), RedoError>>,
}

impl fmt::Debug for RedoLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedoLog").field("stopped", &self.shared.stopped.check().err()).finish()
    }
}

impl RedoLog {
    /// Deals with what a former incarnation left, and starts the log. A directory takes one log of
    /// each changefeed and kind at a time, and its parent must exist.
    #[boxed]
    pub async fn start(
        env: DynEnv,
        storage: Storage,
        capture: &str,
        changefeed: &Changefeed,
        kind: LogKind,
        options: RedoOptions,
    ) -> Result<Self, RedoError> {
        if !(1..=1 << 20).contains(&options.queue_depth) {
            return Err(RedoError::Options("queue_depth must be from 1 to 1048576".to_owned()));
        }
        let (queue, commands) = mpsc::channel(options.queue_depth);
        let interval = options.flush_interval;
        let (own, capture, changefeed) = (env.clone(), capture.to_owned(), changefeed.clone());
        // If it were cut short, a removal could land after the lock had passed to a successor.
        let start = async move {
            Writer::start(own, storage, (&capture, &changefeed, kind), options).await
        };
        let mut writer = uninterrupted(&env, start).await.ok_or(RedoError::Closed)??;
        let marks_jump_the_queue = env.planted(FLUSH_OVERTAKES_ROWS);
        let (stopped, mut running) = Stopped::new(RedoError::Closed);
        let shared = Arc::new(Shared { pending: Mutex::default(), stopped, marks_jump_the_queue });
        let ((closing, mut told), (report, closed)) = (watch::channel(false), oneshot::channel());
        let pump = Pump {
            env: env.clone(),
            shared: shared.clone(),
            commands,
            interval,
            closing: told.clone(),
        };
        let clock = env.clone();
        // Detached, so that it is not cut off in the middle of a file call that could land later.
        env.spawn(async move {
            let work = async move {
                let result = pump.run(&mut writer).await;
                running.reason = result.clone().err().unwrap_or(RedoError::Closed);
                drop(running);
                let closed = writer.close(result.is_ok()).await;
                result.and(closed)
            };
            let overdue = async {
                _ = told.changed().await;
                clock.sleep(CLOSING_DEADLINE).await;
            };
            _ = report.send(tokio::select! {
                biased;
                result = work => result,
                () = overdue => Err(RedoError::SlowToClose),
            });
        })
        .detach();
        Ok(Self { shared, queue, closing, closed })
    }

    /// A stream of one table's rows, or of the DDLs, that is durable up to `start`.
    pub fn stream(&self, start: Ts) -> RedoStream {
        let durable = Arc::new(watch::Sender::new(start));
        RedoStream { shared: self.shared.clone(), queue: self.queue.clone(), durable }
    }

    /// Fails with the reason, once the log has stopped.
    pub(crate) fn health(&self) -> Result<(), RedoError> {
        self.shared.stopped.check()
    }

    /// Waits until the log has stopped, and gives the reason.
    #[boxed]
    pub async fn stopped(&self) -> RedoError {
        self.shared.stopped.wait().await
    }

    /// Seals what is queued, and stops, within 15 s. After an earlier failure it seals nothing, and
    /// returns that.
    #[boxed]
    pub async fn close(self) -> Result<(), RedoError> {
        let Self { closing, closed, .. } = self;
        closing.send_replace(true);
        closed.await.unwrap_or(Err(RedoError::Closed))
    }
}

struct Pump {
    env: DynEnv,
    shared: Arc<Shared>,
    commands: mpsc::Receiver<Command>,
    interval: Duration,
    /// Turns true for a close, and loses its sender for a drop.
    closing: watch::Receiver<bool>,
}

impl Pump {
    async fn run(mut self, writer: &mut Writer) -> Result<(), RedoError> {
        let mut due: Option<Instant> = None;
        loop {
            // The clock comes first, so that a steady stream of rows cannot put the flush off.
            let command = match due {
                Some(due) if due <= self.env.now() || self.env.buggify(EARLY_FLUSH) => None,
                Some(due) => self
                    .env
                    .clone()
                    .timeout(due - self.env.now(), self.next())
                    .await
                    .ok()
                    .transpose()?,
                None => Some(self.next().await?),
            };
            match command {
                None => {
                    self.flush(writer).await?;
                    due = None;
                }
                Some(Some(Command::Append(events))) => {
                    for event in &events {
                        writer.append(event).await?;
                    }
                }
                Some(Some(Command::Resolve(mark))) => {
                    self.shared.pending.lock().push(mark);
                    due.get_or_insert(self.env.now() + self.interval);
                }
                Some(None) => return Ok(()),
            }
        }
    }

    /// `None` once a close has emptied the queue.
    async fn next(&mut self) -> Result<Option<Command>, RedoError> {
        tokio::select! {
            biased;
            told = self.closing.changed() => told.map_err(|_| RedoError::Closed)?,
            command = self.commands.recv() => return Ok(command),
        }
        self.commands.close();
        Ok(self.commands.recv().await)
    }

    async fn flush(&self, writer: &mut Writer) -> Result<(), RedoError> {
        let (began, marks) = (self.env.now(), std::mem::take(&mut *self.shared.pending.lock()));
        match writer.flush().await {
            Err(RedoError::Object(error))
                if error.source == StoreError::TimedOut
                    && self.env.planted(CANCELLED_FLUSH_SUCCEEDS) => {}
            result => result?,
        }
        writer.meters.flush_seconds.record(self.env.now() - began);
        self.env.probe(FLUSHED);
        for (durable, ts) in marks {
            durable.send_if_modified(|now| std::mem::replace(now, ts.max(*now)) < ts);
        }
        Ok(())
    }
}

/// One table's, or the DDLs', way into a [`RedoLog`]. Clones share the durable mark.
#[derive(Clone)]
pub struct RedoStream {
    shared: Arc<Shared>,
    queue: mpsc::Sender<Command>,
    durable: Arc<watch::Sender<Ts>>,
}

impl fmt::Debug for RedoStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedoStream").field("durable", &self.durable()).finish()
    }
}

impl RedoStream {
    async fn send(&self, command: Command) -> Result<(), RedoError> {
        match self.queue.send(command).await {
            Ok(()) => Ok(()),
            Err(_) => Err(self.shared.stopped.wait().await),
        }
    }

    /// Queues a transaction's rows, waiting while the queue is full.
    #[boxed]
    pub async fn append(&self, txn: &TableTxn) -> Result<(), RedoError> {
        txn.validate()?;
        let TableTxn { table, schema, start_ts, commit_ts, rows } = txn;
        let events = (0..).zip(rows).map(|(order, change)| {
            let (schema, change) = (schema.clone(), change.clone());
            Event::Row(RedoRow {
                start_ts: *start_ts,
                commit_ts: *commit_ts,
                order,
                table: *table,
                schema,
                change,
            })
        });
        self.send(Command::Append(events.collect())).await
    }

    /// Queues a DDL.
    #[boxed]
    pub async fn append_ddl(&self, ddl: &Ddl) -> Result<(), RedoError> {
        self.send(Command::Append(vec![Event::Ddl(ddl.clone())])).await
    }

    /// Says that everything up to `ts` has been appended. The mark is durable after the next flush.
    #[boxed]
    pub async fn resolve(&self, ts: Ts) -> Result<(), RedoError> {
        if self.shared.marks_jump_the_queue {
            self.shared.pending.lock().push((self.durable.clone(), ts));
        }
        self.send(Command::Resolve((self.durable.clone(), ts))).await
    }

    /// The newest mark whose events are all durable.
    pub fn durable(&self) -> Ts {
        *self.durable.borrow()
    }

    /// Waits for a durable mark above `ts`, or for the log to stop.
    #[boxed]
    pub async fn durable_past(&self, ts: Ts) -> Result<Ts, RedoError> {
        let mut durable = self.durable.subscribe();
        drop(self.shared.stopped.unless(durable.wait_for(|durable| *durable > ts)).await?);
        Ok(self.durable())
    }
}
