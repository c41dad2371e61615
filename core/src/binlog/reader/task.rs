//! One task of a reader. Each round it gets a window, consumes it on its nodes, and commits the
//! read position.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;

use super::{
    CONFIRMS_BEFORE_DURABLE, Mode, NODE_LIST_CACHED, QUEUE_FULL, REDISTRIBUTED, RETRIED,
    ReaderOptions,
};
use crate::binlog::link::unexpected;
use crate::binlog::wire::{Call, Fetch, Reply};
use crate::binlog::{Batch, Catalog, SlotName, Source, SourceError};
use crate::{NodeId, TableId, Ts};

const IDLE_SLEEPS_MAX: u32 = 20;

/// What a reader's tasks share.
pub(super) struct Plan {
    pub(super) source: Source,
    pub(super) table: TableId,
    pub(super) slot: Option<SlotName>,
    /// Fixed once for all tasks.
    pub(super) nodes: Vec<NodeId>,
    pub(super) columns: Vec<u32>,
    pub(super) options: ReaderOptions,
    pub(super) output: mpsc::Sender<Result<Batch, SourceError>>,
}

impl Plan {
    pub(super) async fn run(self: Arc<Self>, cursors: BTreeMap<NodeId, Ts>) {
        let Err(error) = self.rounds(cursors).await;
        self.enqueue(Err(error)).await;
    }

    /// The cursors are the task's own, and never jump to a stored position.
    async fn rounds(&self, mut cursors: BTreeMap<NodeId, Ts>) -> Result<Infallible, SourceError> {
        let (source, env) = (&self.source, self.source.env());
        let workers = if let Mode::Coordinated(workers) = self.options.mode { workers } else { 1 };
        let mut empty_rounds = 0;
        loop {
            let catalog = self.window().await?;
            let (before, mut records) = (cursors.clone(), 0);
            // Only the nodes that are furthest behind go on, which bounds what a merge must hold.
            while let Some(after) =
                cursors.values().copied().min().filter(|ts| *ts < catalog.resolved())
            {
                let behind = cursors.iter().filter(|(_, ts)| **ts == after).map(|(node, _)| *node);
                let fetches = stream::iter(behind.collect::<Vec<_>>());
                let mut batches =
                    fetches.map(|node| self.fetch(node, after, &catalog)).buffered(workers);
                while let Some(batch) = batches.try_next().await? {
                    let (node, through) = (batch.node, batch.through);
                    records += batch.records.len();
                    self.enqueue(Ok(batch)).await;
                    cursors.insert(node, through);
                }
            }
            if let Some(slot) = self.slot.as_ref().filter(|_| cursors != before) {
                let checkpoint = env.planted(CONFIRMS_BEFORE_DURABLE);
                self.twice(|| source.commit_positions(slot, &cursors, checkpoint)).await?;
            }
            empty_rounds = if records > 0 { 0 } else { IDLE_SLEEPS_MAX.min(empty_rounds + 1) };
            env.sleep(self.options.idle_sleep.saturating_mul(empty_rounds)).await;
        }
    }

    /// The catalog, whose resolved ts ends the window on every node.
    async fn window(&self) -> Result<Catalog, SourceError> {
        let (catalog, env) = (self.twice(|| self.source.catalog()).await?, self.source.env());
        let mut nodes =
            catalog.table(self.table, catalog.resolved()).into_iter().flat_map(|t| &t.nodes);
        if nodes.any(|(node, _)| !self.nodes.contains(node)) && !env.planted(NODE_LIST_CACHED) {
            env.probe(REDISTRIBUTED);
            return Err(SourceError::Redistributed(self.table));
        }
        drop(nodes);
        Ok(catalog)
    }

    async fn fetch(
        &self,
        node: NodeId,
        after: Ts,
        catalog: &Catalog,
    ) -> Result<Batch, SourceError> {
        let ReaderOptions { batch_records: records_max, before_images, .. } = self.options;
        let (through, columns) = (catalog.resolved(), self.columns.clone());
        let call = Call::Fetch(Fetch { after, through, records_max, before_images, columns });
        match self.twice(|| self.source.call((node, self.table), catalog, call.clone())).await? {
            Reply::Records(records, through) if through > after => {
                Ok(Batch { node, records, through })
            }
            _ => Err(unexpected(node)),
        }
    }

    async fn enqueue(&self, item: Result<Batch, SourceError>) {
        if self.output.capacity() == 0 {
            self.source.env().probe(QUEUE_FULL);
        }
        // It fails only once the reader has been dropped, which aborts this task.
        _ = self.output.send(item).await;
    }

    async fn twice<T, F>(&self, call: impl Fn() -> F) -> Result<T, SourceError>
    where
        F: Future<Output = Result<T, SourceError>>,
    {
        let (env, delay) = (self.source.env(), self.options.retry_delay);
        match call().await {
            Err(error) if error.is_outage() => tracing::debug!(%error, "trying once more"),
            result => return result,
        }
        env.probe(RETRIED);
        env.sleep(delay.saturating_add(delay / 256 * u32::from(env.random() as u8))).await;
        call().await
    }
}
