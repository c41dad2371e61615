//! What `wal-shared` does not draw: stored formats, a log of which a part has been deleted, and a
//! node that stalls in the middle of a create or a drop.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use crashlab_core::region::{Home, Mutation, RegionError, RegionOptions, Regions};
use crashlab_core::store::RetryPolicy;
use crashlab_core::wal::broker::{BrokerLog, BrokerOptions};
use crashlab_core::wal::object::{ObjectLog, ObjectOptions};
use crashlab_core::wal::{LogStore, Provider, Wal, WalError};
use crashlab_env::shared_log::{LogError, Offset, SharedLog};
use crashlab_env::{Condition, Env, ObjectKey};
use crashlab_sim::{SimEnv, SimLog, SimStore};

use crate::{ONE, simulated};

const FIXTURE: &str = "tests/fixtures/shared-v1";

#[derive(Clone)]
struct Services(SimEnv, SimStore, SimLog);

impl Services {
    fn new(env: SimEnv) -> Self {
        Self(env.clone(), SimStore::new(env.world(), "store"), SimLog::new(env.world(), "topic"))
    }

    async fn log(&self, provider: Provider) -> Result<Arc<dyn LogStore>, WalError> {
        let (Self(env, store, topic), mut options) = (self, BrokerOptions::default());
        (options.part_size, options.prune_records) = (16, 1);
        let (env, store, topic) = (env.clone(), store.client(env), topic.client(env));
        Ok(match provider {
            Provider::Object => {
                Arc::new(ObjectLog::open(env.into(), store, "wal", ObjectOptions::default()).await?)
            }
            _ => Arc::new(BrokerLog::open(env.into(), topic, store, "snapshot", options).await?),
        })
    }

    async fn regions(&self, provider: Provider) -> Regions {
        let prefix = if provider == Provider::Object { "on-objects" } else { "on-broker" };
        let home = Home::Objects(self.1.client(&self.0), prefix.to_owned(), RetryPolicy::default());
        let wal = Wal::new(self.log(provider).await.unwrap());
        Regions::open(self.0.clone(), home, wal, RegionOptions::default()).await.unwrap()
    }

    /// Region 1 with one flushed row and two logged ones.
    async fn prepare(&self, provider: Provider) {
        let regions = self.regions(provider).await;
        let region = regions.open_or_create(ONE, provider).await.unwrap();
        for key in ["flushed", "logged", "logged too"] {
            regions.write(&region, vec![Mutation::put(key, "value")]).await.unwrap();
            if key == "flushed" {
                region.flush().await.unwrap();
            }
        }
    }
}

#[test]
fn an_object_log_with_a_hole_is_refused() {
    simulated(|env| async move {
        let services = Services::new(env);
        services.prepare(Provider::Object).await;
        let objects = services.1.objects();
        let second_newest = objects.under("wal/0").map(|(key, _)| key).collect::<Vec<_>>();
        services.1.wipe(second_newest[second_newest.len() - 2].as_str());
        let refusal = services.log(Provider::Object).await.err().unwrap();
        assert!(refusal.to_string().contains("are missing under wal/"), "{refusal}");
    });
}

#[test]
fn a_topic_that_retention_has_cut_is_refused() {
    simulated(|env| async move {
        let services = Services::new(env.clone());
        services.prepare(Provider::Broker).await;
        services.2.client(&env).delete_before(services.2.bounds().end).await.unwrap();
        let refusal = services.log(Provider::Broker).await.err().unwrap();
        assert!(refusal.to_string().contains("snapshot does not reach there"), "{refusal}");
    });
}

#[test]
fn the_snapshot_of_a_wiped_topic_is_never_taken_for_that_of_its_successor() {
    simulated(|env| async move {
        let (services, broker) = (Services::new(env.clone()), Provider::Broker);
        services.prepare(broker).await;
        services.2.wipe();
        let (regions, id) = (services.regions(broker).await, crashlab_core::RegionId(2));
        let region = regions.open_or_create(id, broker).await.unwrap();
        regions.write(&region, vec![Mutation::put("key", "value")]).await.unwrap();
        // Retention takes the record that says which store the topic is.
        services.2.client(&env).delete_before(Offset(1)).await.unwrap();
        let refusal = services.log(broker).await.err().unwrap();
        assert!(refusal.to_string().contains("snapshot does not reach there"), "{refusal}");
    });
}

/// A topic whose retention takes each record as soon as it has been produced.
struct Expiring(Arc<dyn SharedLog>);

#[async_trait]
impl SharedLog for Expiring {
    async fn produce(&self, records: Vec<Bytes>) -> Result<Offset, LogError> {
        let first = self.0.produce(records).await?;
        self.0.delete_before(self.0.bounds().await?.end).await?;
        Ok(first)
    }

    async fn fetch(&self, start: Offset, size: usize) -> Result<Vec<(Offset, Bytes)>, LogError> {
        self.0.fetch(start, size).await
    }

    async fn bounds(&self) -> Result<Range<Offset>, LogError> {
        self.0.bounds().await
    }

    async fn delete_before(&self, offset: Offset) -> Result<(), LogError> {
        self.0.delete_before(offset).await
    }
}

#[test]
fn the_snapshot_of_a_wiped_topic_is_replaced_even_if_nobody_reads_the_new_first_record() {
    simulated(|env| async move {
        let services = Services::new(env.clone());
        services.prepare(Provider::Broker).await;
        services.2.wipe();
        let (topic, store) = (Arc::new(Expiring(services.2.client(&env))), services.1.client(&env));
        let opened =
            BrokerLog::open(env.into(), topic, store, "snapshot", BrokerOptions::default()).await;
        let refusal = opened.err().unwrap();
        assert!(refusal.to_string().contains("snapshot does not reach there"), "{refusal}");
    });
}

#[test]
fn shared_logs_of_version_1_open() {
    simulated(|env| async move {
        let services = Services::new(env.clone());
        let (store, topic) = (services.1.client(&env), services.2.client(&env));
        let mut files: Vec<_> =
            std::fs::read_dir(FIXTURE).unwrap().map(|file| file.unwrap().path()).collect();
        files.sort();
        for path in files {
            let (name, data) =
                (path.file_name().unwrap().to_str().unwrap(), std::fs::read(&path).unwrap());
            if let Some(offset) = name.strip_prefix("record-") {
                // Deleted records stand in for those that had been pruned.
                let (offset, end) = (Offset(offset.parse().unwrap()), services.2.bounds().end);
                if end < offset {
                    topic.produce(vec!["".into(); (offset.0 - end.0) as usize]).await.unwrap();
                    topic.delete_before(offset).await.unwrap();
                }
                topic.produce(vec![data.into()]).await.unwrap();
            } else {
                let key = ObjectKey::new(&name.replace('+', "/")).unwrap();
                store.put(&key, data.into(), Condition::Absent).await.unwrap();
            }
        }
        for provider in [Provider::Object, Provider::Broker] {
            let region =
                services.regions(provider).await.open_region(ONE, provider).await.unwrap().unwrap();
            let rows = region.snapshot().await.unwrap().rows;
            assert_eq!(Vec::from_iter(rows.into_keys()), ["flushed", "logged", "logged too"]);
        }
    });
}

/// Holds one produce back for a second.
struct Stalling(SimEnv, Arc<dyn SharedLog>, AtomicI32);

#[async_trait]
impl SharedLog for Stalling {
    async fn produce(&self, records: Vec<Bytes>) -> Result<Offset, LogError> {
        if self.2.fetch_sub(1, Ordering::Relaxed) == 0 {
            self.0.sleep(Duration::from_secs(1)).await;
        }
        self.1.produce(records).await
    }

    async fn fetch(&self, start: Offset, size: usize) -> Result<Vec<(Offset, Bytes)>, LogError> {
        self.1.fetch(start, size).await
    }

    async fn bounds(&self) -> Result<Range<Offset>, LogError> {
        self.1.bounds().await
    }

    async fn delete_before(&self, offset: Offset) -> Result<(), LogError> {
        self.1.delete_before(offset).await
    }
}

#[test]
fn a_stalled_create_or_drop_leaves_its_successor_whole() {
    for (exists, drops, produces_before) in
        [(true, true, 0), (true, true, 1), (false, true, 0), (false, true, 1), (false, false, 0)]
    {
        simulated(move |env| async move {
            let (services, broker) = (Services::new(env.clone()), Provider::Broker);
            services.log(broker).await.unwrap();
            if exists {
                services.prepare(broker).await;
            }
            let store = services.1.client(&env);
            let topic = Stalling(env.clone(), services.2.client(&env), produces_before.into());
            let options = BrokerOptions::default();
            let log = BrokerLog::open(
                env.clone().into(),
                Arc::new(topic),
                store.clone(),
                "snapshot",
                options,
            );
            let home = Home::Objects(store, "on-broker".to_owned(), RetryPolicy::default());
            let wal = Wal::new(Arc::new(log.await.unwrap()));
            let slow =
                Regions::open(env.clone(), home, wal, RegionOptions::default()).await.unwrap();
            let stalled = env.spawn(async move {
                match drops {
                    true => slow.drop_region(ONE).await,
                    false => slow.open_or_create(ONE, broker).await.map(drop),
                }
            });

            env.sleep(Duration::from_millis(300)).await;
            let successor = services.regions(broker).await;
            let region = successor.open_or_create(ONE, broker).await.unwrap();
            successor.write(&region, vec![Mutation::put("new", "value")]).await.unwrap();
            assert!(stalled.await.unwrap().is_err());

            let reopened = services.regions(broker).await.open_region(ONE, broker).await;
            let rows = reopened.unwrap().unwrap().snapshot().await.unwrap().rows;
            assert_eq!(Vec::from_iter(rows.into_keys()), ["new"]);
        });
    }
}

#[test]
fn a_topic_that_has_lost_its_end_is_refused_however_often_it_is_opened() {
    simulated(|env| async move {
        let (services, broker) = (Services::new(env.clone()), Provider::Broker);
        let (regions, topic) = (services.regions(broker).await, services.2.client(&env));
        let region = regions.open_or_create(ONE, broker).await.unwrap();
        let backup = topic.fetch(Offset(0), 1 << 20).await.unwrap();
        regions.write(&region, vec![Mutation::put("key", "value")]).await.unwrap();
        region.flush().await.unwrap();
        services.1.wipe("snapshot");
        services.2.wipe();
        topic.produce(backup.into_iter().map(|(_, record)| record).collect()).await.unwrap();
        for _ in 0..10 {
            let refusal =
                services.regions(broker).await.open_region(ONE, broker).await.unwrap_err();
            assert!(
                matches!(refusal, RegionError::Wal(WalError::HistoryShort { .. })),
                "{refusal}"
            );
        }
    });
}
