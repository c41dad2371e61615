//! A data node whose log's service is slower than its clients' deadline.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use crashlab_core::binlog::{
    DataNode, Edit, NodeOptions, Reader, ReaderOptions, SlotName, Source, SourceError,
    SourceOptions, Start, Statement,
};
use crashlab_core::change::{Column, ColumnType, TableName, Value};
use crashlab_core::wal::broker::{BrokerLog, BrokerOptions};
use crashlab_core::wal::object::{ObjectLog, ObjectOptions};
use crashlab_core::wal::{LogStore, Provider};
use crashlab_core::{NodeId, TableId, Ts};
use crashlab_env::shared_log::{LogError, Offset, SharedLog};
use crashlab_env::{Condition, ETag, Env, Object, ObjectKey, ObjectStore, Page, StoreError};
use crashlab_sim::{RestLimits, SimEnv, SimLog, SimMeta, SimStore, Violation};
use parking_lot::Mutex;

use crate::simulated;

const HANG: Duration = Duration::from_secs(1_000);
/// The tries take less time together than the deadline of the log's own calls.
const TRIES: usize = 10;
/// A node at rest has fewer, and one with a task for each try has more.
const TASKS_MAX: usize = 10;

#[derive(Clone, Copy, Default)]
struct Delays {
    read: Duration,
    produce: Duration,
}

/// A service whose calls are held up.
struct Slow<S: ?Sized> {
    env: SimEnv,
    delays: Arc<Mutex<Delays>>,
    service: Arc<S>,
}

impl<S: ?Sized> Slow<S> {
    async fn hold_up(&self, delay: fn(Delays) -> Duration) {
        let delay = delay(*self.delays.lock());
        self.env.sleep(delay).await;
    }
}

#[async_trait]
impl ObjectStore for Slow<dyn ObjectStore> {
    async fn put(&self, key: &ObjectKey, data: Bytes, when: Condition) -> Result<ETag, StoreError> {
        self.service.put(key, data, when).await
    }

    async fn get(&self, key: &ObjectKey) -> Result<Object, StoreError> {
        self.hold_up(|delays| delays.read).await;
        self.service.get(key).await
    }

    async fn delete(&self, key: &ObjectKey) -> Result<(), StoreError> {
        self.service.delete(key).await
    }

    async fn list(&self, prefix: &str, page: Option<&str>) -> Result<Page, StoreError> {
        self.service.list(prefix, page).await
    }
}

#[async_trait]
impl SharedLog for Slow<dyn SharedLog> {
    async fn produce(&self, records: Vec<Bytes>) -> Result<Offset, LogError> {
        self.hold_up(|delays| delays.produce).await;
        self.service.produce(records).await
    }

    async fn fetch(&self, from: Offset, size: usize) -> Result<Vec<(Offset, Bytes)>, LogError> {
        self.hold_up(|delays| delays.read).await;
        self.service.fetch(from, size).await
    }

    async fn bounds(&self) -> Result<Range<Offset>, LogError> {
        self.service.bounds().await
    }

    async fn delete_before(&self, offset: Offset) -> Result<(), LogError> {
        self.service.delete_before(offset).await
    }
}

/// The client of a data node that has one table, with one commit after `before`.
struct Client {
    env: SimEnv,
    source: Source,
    before: Ts,
}

fn name() -> TableName {
    TableName::new("depot", "parts")
}

impl Client {
    /// The delays begin after that commit.
    async fn new(env: SimEnv, provider: Provider, delays: Delays) -> Self {
        let (world, node) = (env.world().clone(), NodeId(1));
        let (meta, store) = (SimMeta::new(&world, "meta"), SimStore::new(&world, "store"));
        let (topic, in_force) = (SimLog::new(&world, "topic"), Arc::<Mutex<Delays>>::default());
        let source = Source::new(env.clone().into(), meta.client(&env), &SourceOptions::default());
        let shared = in_force.clone();
        world.node("data").host(move |env: SimEnv| {
            let source =
                Source::new(env.clone().into(), meta.client(&env), &SourceOptions::default());
            let (store, topic, delays) = (store.client(&env), topic.client(&env), shared.clone());
            async move {
                let log: Arc<dyn LogStore> = if provider == Provider::Object {
                    let store = Arc::new(Slow { env: env.clone(), delays, service: store });
                    let log = ObjectLog::open(env.into(), store, "wal", ObjectOptions::default());
                    Arc::new(log.await.unwrap())
                } else {
                    let topic = Arc::new(Slow { env: env.clone(), delays, service: topic });
                    let log =
                        BrokerLog::open(env.into(), topic, store, "wal", BrokerOptions::default());
                    Arc::new(log.await.unwrap())
                };
                let report = |error: &SourceError| panic!("{error}");
                let node = DataNode::open(
                    source,
                    node,
                    log,
                    "data".into(),
                    NodeOptions::default(),
                    Box::new(report),
                );
                let error = node.await.unwrap().serve().await;
                Err::<(), Violation>(crashlab_sim::Invariant::CONVERGES.broken(error.to_string()))
            }
        });
        env.sleep(Duration::from_secs(5)).await;
        let columns = vec![Column::key("id", ColumnType::Int)];
        source.alter(&Statement::CreateTable(name(), columns, vec![node])).await.unwrap();
        let slot = SlotName::new("slot").unwrap();
        source.register_slot(&slot, Some(TableId(1)), None).await.unwrap();
        let mut client = Self { env, source, before: Ts(0) };
        client.before = client.commit().await.unwrap().previous();
        *in_force.lock() = delays;
        client
    }

    async fn commit(&self) -> Result<Ts, SourceError> {
        let edits = vec![Edit::Put(vec![Value::Int(1)])];
        let placed = self.source.split(&name(), edits).await?.remove(0);
        Ok(self.source.commit(placed).await?.ts)
    }

    /// Gives the number of records in a new reader's first batch.
    async fn read(&self) -> Result<usize, SourceError> {
        let (source, start) = (self.source.clone(), Start::After(self.before));
        let mut reader = Reader::start(source, TableId(1), start, ReaderOptions::default()).await?;
        Ok(reader.next().await?.records.len())
    }

    async fn assert_few_tasks_remain(&self) {
        let (node, limits) =
            (self.env.world().node("data"), RestLimits::default().tasks(TASKS_MAX));
        node.check_at_rest(2 * SourceOptions::default().deadline, limits).await.unwrap();
    }
}

#[test]
fn tries_do_not_pile_up_behind_a_read_that_hangs() {
    for provider in [Provider::Object, Provider::Broker] {
        simulated(move |env| async move {
            let client =
                Client::new(env, provider, Delays { read: HANG, ..Delays::default() }).await;
            for _ in 0..TRIES {
                assert!(matches!(client.read().await, Err(SourceError::Unavailable { .. })));
            }
            client.assert_few_tasks_remain().await;
        });
    }
}

#[test]
fn tries_do_not_pile_up_behind_a_commit_that_hangs() {
    simulated(|env| async move {
        let delays = Delays { produce: HANG, ..Delays::default() };
        let client = Client::new(env, Provider::Broker, delays).await;
        for _ in 0..TRIES {
            assert!(matches!(client.commit().await, Err(SourceError::Unavailable { .. })));
        }
        client.assert_few_tasks_remain().await;
    });
}

#[test]
fn an_object_that_takes_several_deadlines_to_get_is_read_in_the_end() {
    simulated(|env| async move {
        let delays =
            Delays { read: SourceOptions::default().deadline * 7 / 2, ..Delays::default() };
        let client = Client::new(env, Provider::Object, delays).await;
        assert!(client.read().await.is_err());
        assert_eq!(client.read().await.unwrap(), 1);
    });
}
