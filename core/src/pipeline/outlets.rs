//! The sink and the row log that one changefeed's tables share on a capture.

use std::future::pending;
use std::sync::Arc;

use crashlab_env::Limit;
use tokio::sync::{Mutex as Turn, Semaphore};

use super::{Job, PipelineError};
use crate::Ts;
use crate::redo::{LogKind, RedoLog};
use crate::sink::{Mark, Sink, SinkOwner};

const COPIES_MAX: Limit = Limit::new("pipeline-copies-at-once", 4, 1);

/// If either fails, both are given up.
pub(super) struct Outlets {
    pub(super) sink: Sink,
    pub(super) log: Option<RedoLog>,
    marker: SinkOwner,
    /// The last mark of rows that it has left in the sink.
    marked: Turn<Option<Ts>>,
}

impl Outlets {
    /// Call it before a row of this commit ts goes to the sink. It marks the sink up to `limit`, so that
    /// one mark serves all the tables until their limit rises.
    pub(super) async fn mark_rows(
        &self,
        job: &Job,
        commit_ts: Ts,
        limit: Ts,
    ) -> Result<(), PipelineError> {
        let mut marked = self.marked.lock().await;
        if *marked < Some(commit_ts) {
            while let Err(error) = job.source.announce(&job.config.slot, limit).await {
                job.stall(error).await;
            }
            self.marker.mark(Mark::Rows, limit, *marked).await?;
            *marked = Some(limit);
        }
        Ok(())
    }

    fn is_sound(&self) -> bool {
        self.sink.health().is_ok() && self.log.as_ref().is_none_or(|log| log.health().is_ok())
    }

    pub(super) async fn failed(&self) -> PipelineError {
        let log_stopped = async {
            match &self.log {
                Some(log) => log.stopped().await,
                None => pending().await,
            }
        };
        tokio::select! {
            biased;
            error = self.sink.died() => error.into(),
            error = log_stopped => error.into(),
        }
    }
}

/// The first table to ask opens the outlets for all, and so does the first to ask after a failure.
pub(super) struct Opener {
    pub(super) job: Arc<Job>,
    /// Each table that is being copied holds a page in memory.
    pub(super) copies: Semaphore,
    current: Turn<Option<Arc<Outlets>>>,
}

impl Opener {
    pub(super) fn new(job: Arc<Job>) -> Self {
        Self { copies: Semaphore::new(job.env().limit(COPIES_MAX)), job, current: Turn::new(None) }
    }

    pub(super) async fn open(&self) -> Result<Arc<Outlets>, PipelineError> {
        let (job, mut current) = (&self.job, self.current.lock().await);
        if let Some(outlets) = current.take().filter(|outlets| outlets.is_sound()) {
            return Ok(current.insert(outlets).clone());
        }
        let (store, options) = job.host.sink(job.capture, &job.config.sink).await?;
        let log = match &job.config.redo {
            Some(uri) => Some(job.start_log(job.host.redo(uri).await?, LogKind::Row).await?),
            None => None,
        };
        let marker = SinkOwner::new(job.env().clone(), store.clone(), options.clone())?;
        let sink = Sink::start(Some(&job.name.0), job.env().clone(), store, options)?;
        Ok(current.insert(Arc::new(Outlets { sink, log, marker, marked: Turn::default() })).clone())
    }
}
