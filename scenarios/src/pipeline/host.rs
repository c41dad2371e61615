//! What a capture's pipeline gets from its process: a part of the object store for each changefeed,
//! and a judge of its errors. Each data file is checked against `single-writer` as it is issued.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use crashlab_core::binlog::SourceError;
use crashlab_core::capture::FeedName;
use crashlab_core::change::TableName;
use crashlab_core::pipeline::{Host, PipelineError};
use crashlab_core::redo::{RedoError, RedoOptions};
use crashlab_core::sink::{SinkError, SinkOptions};
use crashlab_core::{CaptureId, FileError, Ts};
use crashlab_env::meta_store::LeaseId;
use crashlab_env::{Condition, ETag, Env, Object, ObjectKey, ObjectStore, Page, StoreError};
use crashlab_sim::SimEnv;
use crashlab_sim::disk::is_injected;

use super::Run;
use crate::cluster::{FORMER_WRITER, node_name};
use crate::invariants::{SINGLE_WRITER, SLOT_SAFE, unexplained};

#[derive(Clone)]
pub(super) struct Process {
    pub(super) run: Run,
    pub(super) env: SimEnv,
    pub(super) node: u8,
}

impl Process {
    fn part(&self, uri: &str, kind: &str, capture: Option<CaptureId>) -> Arc<dyn ObjectStore> {
        let (store, prefix) = (self.run.store.client(&self.env), format!("{uri}/{kind}/"));
        Arc::new(Part { process: self.clone(), store, uri: uri.to_owned(), prefix, capture })
    }

    fn check_writer(&self, uri: &str, capture: CaptureId, key: &ObjectKey) -> Option<()> {
        let [schema, table, version, ..] = key.as_str().split('/').collect::<Vec<_>>()[..] else {
            return None;
        };
        let version = Ts(version.parse().ok()?);
        let table = self.run.shards.model.lock().named(&TableName::new(schema, table), version)?;
        let (feed, holder) = {
            let state = self.run.state.lock();
            let output = state.outputs.get(uri)?;
            (output.feed.clone(), state.watcher.holder(&output.feed, table))
        };
        if holder == Some(capture) {
            return None;
        } else if self.run.meta.inspect(|meta| meta.due(LeaseId(capture.0)).is_some()) {
            let message = format!(
                "capture {capture} has a live lease, and issued {key} without holding table {table} of {feed}"
            );
            self.env
                .world()
                .fail(SINGLE_WRITER.broken(message).about(format_args!("table {table}")));
        }
        holder.map(|_| self.env.probe(FORMER_WRITER))
    }
}

#[async_trait]
impl Host for Process {
    async fn sink(
        &self,
        capture: CaptureId,
        uri: &str,
    ) -> Result<(Arc<dyn ObjectStore>, SinkOptions), PipelineError> {
        Ok((self.part(uri, "sink", Some(capture)), self.run.settings.sink()))
    }

    async fn redo(&self, uri: &str) -> Result<(Arc<dyn ObjectStore>, RedoOptions), PipelineError> {
        Ok((self.part(uri, "redo", None), self.run.settings.redo()))
    }

    fn report(&self, feed: &FeedName, error: &PipelineError) {
        let world = self.env.world();
        world.note(format_args!("{feed} meets an error: {error}"));
        self.run.state.lock().latest_error = Some(format!("{} met: {error}", node_name(self.node)));
        let model = self.run.shards.model.lock();
        let explained = match error {
            PipelineError::Sink(SinkError::Object(cause))
            | PipelineError::Redo(RedoError::Object(cause)) => {
                matches!(cause.source, StoreError::Unavailable(_) | StoreError::TimedOut)
            }
            PipelineError::Redo(RedoError::File(FileError::Io { source, .. })) => {
                is_injected(source)
            }
            // A staged file is only a copy, so starting again mends it.
            PipelineError::Redo(RedoError::File(FileError::Damaged { .. })) => {
                self.env.disk().was_damaged()
            }
            // The floor is checked against the slots, so only a reader that no slot covers is below it.
            PipelineError::Source(SourceError::NotRetained { after, .. })
                if *after >= model.floor =>
            {
                return world.fail(
                    SLOT_SAFE.broken(format!("the floor is at {}, and yet {error}", model.floor)),
                );
            }
            PipelineError::Source(SourceError::NotRetained { .. }) => true,
            PipelineError::Source(SourceError::NoSlot(slot)) => {
                !model.slots.contains_key(&slot.to_string())
            }
            PipelineError::Source(error) => error.is_outage(),
            _ => false,
        };
        if !explained {
            world.fail(unexplained(error));
        }
    }
}

/// The objects under one prefix.
struct Part {
    process: Process,
    store: Arc<dyn ObjectStore>,
    uri: String,
    prefix: String,
    /// Present for a sink.
    capture: Option<CaptureId>,
}

impl Part {
    fn key(&self, key: &ObjectKey) -> Result<ObjectKey, StoreError> {
        ObjectKey::new(&[&self.prefix, key.as_str()].concat())
            .map_err(|bad| StoreError::Refused(bad.to_string()))
    }
}

#[async_trait]
impl ObjectStore for Part {
    async fn put(
        &self,
        key: &ObjectKey,
        data: Bytes,
        condition: Condition,
    ) -> Result<ETag, StoreError> {
        self.capture.and_then(|capture| self.process.check_writer(&self.uri, capture, key));
        self.store.put(&self.key(key)?, data, condition).await
    }

    async fn get(&self, key: &ObjectKey) -> Result<Object, StoreError> {
        self.store.get(&self.key(key)?).await
    }

    async fn delete(&self, key: &ObjectKey) -> Result<(), StoreError> {
        self.store.delete(&self.key(key)?).await
    }

    async fn list(&self, prefix: &str, page: Option<&str>) -> Result<Page, StoreError> {
        let Page { keys, next } = self.store.list(&[&self.prefix, prefix].concat(), page).await?;
        let keys =
            keys.iter().filter_map(|key| ObjectKey::new(&key.as_str()[self.prefix.len()..]).ok());
        Ok(Page { keys: keys.collect(), next })
    }
}
