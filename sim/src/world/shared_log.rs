//! A simulated shared log: one topic of one partition, behind a [`Service`].

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use crashlab_env::shared_log::{LogError, Offset, PRODUCE_SIZE_MAX, SharedLog};
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::service::Service;
use super::{SimEnv, World};

#[derive(Default)]
struct Topic {
    first: u64,
    records: VecDeque<Bytes>,
    fetched: u64,
}

impl Topic {
    fn bounds(&self) -> Range<Offset> {
        Offset(self.first)..Offset(self.first + self.records.len() as u64)
    }
}

/// A shared log in the simulated world. Faults whose target has its name strike it.
#[derive(Clone)]
pub struct SimLog {
    service: Service,
    topic: Arc<Mutex<Topic>>,
}

impl fmt::Debug for SimLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SimLog").field(&self.bounds()).finish()
    }
}

impl SimLog {
    /// An empty log.
    pub fn new(world: &World, name: &str) -> Self {
        Self { service: Service::new(world, name), topic: Arc::default() }
    }

    /// The log as the process of `env` reaches it.
    pub fn client(&self, env: &SimEnv) -> Arc<dyn SharedLog> {
        Arc::new(Client { log: self.clone(), env: env.clone() })
    }

    /// From its oldest record to where the next will go.
    pub fn bounds(&self) -> Range<Offset> {
        self.topic.lock().bounds()
    }

    /// How many records its fetches have returned.
    pub fn records_fetched(&self) -> u64 {
        self.topic.lock().fetched
    }

    /// Deletes the topic and creates it again, so that offsets start at 0.
    pub fn wipe(&self) {
        self.service.log(format_args!("the topic is deleted and created again"));
        *self.topic.lock() = Topic::default();
    }
}

struct Client {
    log: SimLog,
    env: SimEnv,
}

impl Client {
    async fn call<T: Send + 'static>(
        &self,
        writes: bool,
        effect: impl FnOnce(&Service, &mut Topic, &str) -> Result<T, LogError> + Send + 'static,
    ) -> Result<T, LogError> {
        let log = self.log.clone();
        let effect = move |from: &str| effect(&log.service, &mut log.topic.lock(), from);
        self.log.service.call(&self.env, writes, effect).await.map_err(LogError::Unavailable)?
    }
}

#[async_trait]
impl SharedLog for Client {
    async fn produce(&self, records: Vec<Bytes>) -> Result<Offset, LogError> {
        self.call(true, move |service, topic, from| {
            let size: usize = records.iter().map(Bytes::len).sum();
            if size > PRODUCE_SIZE_MAX {
                return Err(LogError::Refused(format!("{size} bytes is too large a message")));
            }
            let (first, count) = (topic.bounds().end, records.len() as u64);
            let hash = records.iter().fold(0, |hash, record| xxh3_64_with_seed(record, hash)) >> 32;
            let offsets = first.0..first.0 + count;
            service.log(format_args!("{from}: produce {offsets:?}, {size} B, hash {hash:08x}"));
            topic.records.extend(records);
            Ok(first)
        })
        .await
    }

    async fn fetch(&self, start: Offset, size: usize) -> Result<Vec<(Offset, Bytes)>, LogError> {
        self.call(false, move |service, topic, from| {
            service.log(format_args!("{from}: fetch from {}", start.0));
            if !(topic.first..=topic.bounds().end.0).contains(&start.0) {
                return Err(LogError::OutOfRange(start));
            }
            let (mut batch, mut taken) = (Vec::new(), 0);
            for (offset, record) in
                (start.0..).zip(topic.records.range((start.0 - topic.first) as usize..))
            {
                taken += record.len();
                if taken > size && !batch.is_empty() {
                    break;
                }
                // Copied, so that what a reader keeps shows in its memory.
                batch.push((Offset(offset), Bytes::copy_from_slice(record)));
            }
            topic.fetched += batch.len() as u64;
            Ok(batch)
        })
        .await
    }

    async fn bounds(&self) -> Result<Range<Offset>, LogError> {
        self.call(false, |_, topic, _| Ok(topic.bounds())).await
    }

    async fn delete_before(&self, offset: Offset) -> Result<(), LogError> {
        self.call(true, move |service, topic, from| {
            service.log(format_args!("{from}: delete before {}", offset.0));
            if offset > topic.bounds().end {
                return Err(LogError::OutOfRange(offset));
            }
            topic.records.drain(..offset.0.saturating_sub(topic.first) as usize);
            topic.first = topic.first.max(offset.0);
            Ok(())
        })
        .await
    }
}
