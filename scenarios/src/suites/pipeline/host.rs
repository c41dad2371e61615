//! What a capture's pipeline gets from its process: a part of the object store for each changefeed,
//! and a place to report errors. Each data file is checked against `single-writer` as it is issued.

use async_trait::async_trait;
use crashlab_core::capture::FeedName;
use crashlab_core::pipeline::{Host, PipelineError};
use crashlab_env::{Condition, ETag, Object, Page};

use super::plan::Settings;
use crate::checkers::single_writer;
use crate::fixtures::cluster::{FORMER_WRITER, has_lease};
use crate::fixtures::replication::Replication;
use crate::prelude::*;

#[derive(Clone)]
pub struct CaptureHost {
    pub run: Replication,
    pub meta: SimMeta,
    pub env: SimEnv,
    pub store: Arc<dyn ObjectStore>,
    pub settings: Arc<Settings>,
}

impl CaptureHost {
    fn part(&self, uri: &str, capture: Option<CaptureId>) -> Arc<dyn ObjectStore> {
        let (store, prefix) = (self.store.clone(), format!("{uri}/"));
        Arc::new(PrefixedStore {
            process: self.clone(),
            store,
            uri: uri.to_owned(),
            prefix,
            capture,
        })
    }

    /// The table that a data file belongs to, and its changefeed. Other files have none.
    fn table_of(&self, uri: &str, key: &ObjectKey) -> Option<(TableId, String)> {
        let segments: Vec<_> = key.as_str().split('/').collect();
        let [schema, table, version, ..] = segments[..] else { return None };
        let version = Ts(version.parse().ok()?);
        let table = self.run.source.model.lock().named(&TableName::new(schema, table), version)?;
        Some((table, self.run.monitor.lock().outputs.get(uri)?.feed.clone()))
    }

    fn observe_write(&self, uri: &str, capture: CaptureId, key: &ObjectKey) {
        let Some((table, feed)) = self.table_of(uri, key) else { return };
        let holder = self.run.monitor.lock().schedule.holding(&feed, table).next();
        if holder == Some(capture) {
            return;
        } else if has_lease(&self.meta, capture) {
            let what = format!("{key} of {feed}");
            let violation =
                self.meta.inspect(|meta| single_writer::second_writer(meta, what, capture, holder));
            self.env.world().fail(violation.about(self.run.source.model.lock().subject(table)));
        }
        if holder.is_some() {
            self.env.probe(FORMER_WRITER);
        }
    }
}

#[async_trait]
impl Host for CaptureHost {
    async fn sink(
        &self,
        capture: CaptureId,
        uri: &str,
    ) -> Result<(Arc<dyn ObjectStore>, SinkOptions), PipelineError> {
        Ok((self.part(uri, Some(capture)), self.settings.sink()))
    }

    async fn redo(&self, uri: &str) -> Result<(Arc<dyn ObjectStore>, RedoOptions), PipelineError> {
        Ok((self.part(uri, None), self.settings.redo()))
    }

    fn report(&self, feed: &FeedName, error: &PipelineError) {
        self.run.report(&self.env, feed, error);
    }
}

/// The objects under one prefix.
struct PrefixedStore {
    process: CaptureHost,
    store: Arc<dyn ObjectStore>,
    uri: String,
    prefix: String,
    /// Present for a sink.
    capture: Option<CaptureId>,
}

impl PrefixedStore {
    fn key(&self, key: &ObjectKey) -> Result<ObjectKey, StoreError> {
        ObjectKey::new(&[&self.prefix, key.as_str()].concat())
            .map_err(|bad| StoreError::Refused(bad.to_string()))
    }
}

#[async_trait]
impl ObjectStore for PrefixedStore {
    async fn put(
        &self,
        key: &ObjectKey,
        data: Bytes,
        condition: Condition,
    ) -> Result<ETag, StoreError> {
        if let Some(capture) = self.capture {
            self.process.observe_write(&self.uri, capture, key);
        }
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
