//! What the `sink` scenario does not draw: a real directory, misuse, expiry and stored files.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use crashlab_core::change::{RowChange, TableName, TableTxn, Value};
use crashlab_core::sink::{Consumer, Protocol, Sink, SinkError, SinkOptions, SinkOwner};
use crashlab_core::store::DirStore;
use crashlab_core::{TableId, Ts};
use crashlab_env::{Condition, Env, ObjectKey, ObjectStore};
use crashlab_real::RealEnv;
use crashlab_sim::SimStore;

use crate::{fixture, insert, simulated};

const DAY: u64 = 24 * 60 * 60 * 1000;

fn options(protocol: Protocol) -> SinkOptions {
    let mut options = SinkOptions::new(protocol);
    (options.csv.include_commit_ts, options.canal.tidb_extension) = (true, true);
    (options.flush_interval, options.file_index_digits) = (Duration::from_millis(1), 6);
    options
}

/// Stores the transactions and the checkpoint of the last.
async fn store_all(
    env: &impl Env,
    store: Arc<dyn ObjectStore>,
    options: &SinkOptions,
    txns: Vec<TableTxn>,
) -> Result<(), SinkError> {
    let sink = Sink::start(None, env.clone().into(), store.clone(), options.clone())?;
    let (mut writer, control) = sink.add_table(TableId(1), Ts(0));
    let last = txns.last().unwrap().commit_ts;
    for txn in txns {
        writer.write(txn, || ()).await?;
    }
    writer.resolve(last);
    control.checkpoint_past(last.previous()).await?;
    sink.close().await;
    SinkOwner::new(env.clone().into(), store, options.clone())?.write_checkpoint(last).await
}

async fn check_sink(env: &RealEnv, dir: &Path, protocol: Protocol) {
    let mut consumer = Consumer::new(options(protocol)).unwrap();
    assert_eq!(
        consumer
            .catch_up(&DirStore::open(env.clone().into(), dir.into()).await.unwrap())
            .await
            .unwrap(),
        Some(Ts(7))
    );
    let rows = consumer.replica().tables()[&TableName::new("depot", "../x")].rows.values();
    assert_eq!(Vec::from_iter(rows.cloned()), [[Value::Int(31), Value::Text("6\" bolt".into())]]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_named_dot_dot_stays_in_the_root_and_reads_like_the_fixture() {
    for (protocol, ending) in [(Protocol::Csv, "csv"), (Protocol::CanalJson, "json")] {
        let (env, outer) = (RealEnv::new().unwrap(), tempfile::tempdir().unwrap());
        let root = outer.path().join("root");
        let store = Arc::new(DirStore::open(env.clone().into(), root.clone()).await.unwrap());
        store_all(&env, store, &options(protocol), vec![insert("../x", Ts(7), 31, "6\" bolt")])
            .await
            .unwrap();
        assert_eq!(std::fs::read_dir(outer.path()).unwrap().count(), 1);
        let index =
            std::fs::read_to_string(root.join("depot/%2E.%2Fx/1/1970-01-01/meta/CDC.index"))
                .unwrap();
        assert_eq!(index, format!("CDC000001.{ending}\n"));
        assert_eq!(
            std::fs::read_to_string(root.join("metadata")).unwrap(),
            r#"{"checkpoint-ts":7}"#
        );
        check_sink(&env, &root, protocol).await;
        check_sink(&env, fixture(&format!("sink-{ending}-v1")).path(), protocol).await;
    }
}

#[test]
fn a_bad_transaction_stops_its_table_and_not_the_sink() {
    simulated(|env| async move {
        let sink = Sink::start(
            None,
            env.clone().into(),
            SimStore::new(env.world(), "store").client(&env),
            options(Protocol::Csv),
        )
        .unwrap();
        let mistyped = TableTxn {
            rows: vec![RowChange::Insert(vec![Value::Text("1".into()), Value::Null])],
            ..insert("t", Ts(9), 0, "")
        };
        for (txn, cause) in [
            (mistyped, "the value of id is not of type INT"),
            (insert("t", Ts(5), 1, ""), "not after ts 5"),
            (insert(&"t".repeat(300), Ts(9), 1, ""), "is not an object key"),
        ] {
            let (mut writer, control) = sink.add_table(TableId(1), Ts(5));
            let error =
                writer.write(txn, || panic!("it was never stored")).await.unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
            writer.resolve(Ts(10));
            assert_eq!(control.checkpoint(), Ts(5));
        }
        let (mut writer, control) = sink.add_table(TableId(1), Ts(5));
        drop(writer.write(insert("t", Ts(9), 1, ""), || ()));
        writer.resolve(Ts(10));
        assert_eq!(control.checkpoint(), Ts(5), "a write that was never polled is a cancelled one");
        sink.health().unwrap();
    });
}

#[test]
fn a_bad_index_kills_the_sink_and_is_named() {
    simulated(|env| async move {
        let store = SimStore::new(env.world(), "store").client(&env);
        let index = ObjectKey::new("depot/t/1/1970-01-01/meta/CDC.index").unwrap();
        store.put(&index, "CDC1.csv\n".into(), Condition::Always).await.unwrap();
        let error =
            store_all(&env, store, &options(Protocol::Csv), vec![insert("t", Ts(9), 1, "")])
                .await
                .unwrap_err();
        assert!(error.to_string().starts_with(index.as_str()), "{error}");
    });
}

#[test]
fn expired_days_are_purged_at_two() {
    simulated(|env| async move {
        let (store, mut options) = (SimStore::new(env.world(), "store"), options(Protocol::Csv));
        options.file_expiration_days = 2;
        let txns = (1..=4).map(|day| insert("t", Ts::from_millis(day * DAY), 1, "")).collect();
        store_all(&env, store.client(&env), &options, txns).await.unwrap();
        let days = || store.objects().0.keys().filter(|key| key.as_str().ends_with(".csv")).count();

        // The run begins at midnight, and may last an hour, so this clock runs ahead.
        let mut owner =
            SinkOwner::new(Ahead(env.clone()).into(), store.client(&env), options).unwrap();
        owner.write_checkpoint(Ts::from_millis(4 * DAY + 1)).await.unwrap();
        assert_eq!(days(), 4);
        env.sleep(Duration::from_secs(120)).await;
        owner.write_checkpoint(Ts::from_millis(4 * DAY + 2)).await.unwrap();
        assert_eq!(days(), 3);
    });
}

#[test]
fn a_consumer_that_an_expiry_has_overtaken_fails_and_a_new_one_reads_the_kept_days() {
    simulated(|env| async move {
        let store = SimStore::new(env.world(), "store").client(&env);
        let options = options(Protocol::Csv);
        let txn = |day: u64| insert("t", Ts::from_millis(day * DAY), day as i64, "");
        store_all(&env, store.clone(), &options, Vec::from_iter((1..=4).map(txn))).await.unwrap();
        let key = ObjectKey::new("metadata").unwrap();
        let announce = async |day: u64, oldest: &str| {
            let ts = Ts::from_millis(day * DAY).0;
            let metadata = format!(r#"{{"checkpoint-ts":{ts},"oldest-kept":"{oldest}"}}"#);
            store.put(&key, metadata.into(), Condition::Always).await.unwrap();
        };
        let mut follower = Consumer::new(options.clone()).unwrap();
        announce(1, "1970-01-01").await;
        follower.catch_up(&*store).await.unwrap();

        announce(4, "1970-01-04").await;
        let error = follower.catch_up(&*store).await.unwrap_err();
        assert!(error.to_string().contains("before 1970-01-04, which have expired"), "{error}");
        let mut new = Consumer::new(options).unwrap();
        new.catch_up(&*store).await.unwrap();
        let rows = new.replica().tables()[&TableName::new("depot", "t")].rows.values();
        assert_eq!(Vec::from_iter(rows.map(|row| row[0].clone())), [Value::Int(3), Value::Int(4)]);
    });
}

/// An environment whose calendar starts at 01:59.
#[derive(Clone)]
struct Ahead<E>(E);

impl<E: Env> Env for Ahead<E> {
    type Fs = E::Fs;
    type Net = E::Net;

    fn net(&self) -> &E::Net {
        self.0.net()
    }

    fn fs(&self) -> &E::Fs {
        self.0.fs()
    }

    fn now(&self) -> crashlab_env::Instant {
        self.0.now()
    }

    fn wall_clock(&self) -> std::time::SystemTime {
        self.0.wall_clock() + Duration::from_secs(119 * 60)
    }

    fn sleep_until(
        &self,
        deadline: crashlab_env::Instant,
    ) -> impl Future<Output = ()> + Send + use<E> {
        self.0.sleep_until(deadline)
    }

    fn launch<F: Future<Output = ()> + Send + 'static>(&self, future: F) -> crashlab_env::Abort {
        self.0.launch(future)
    }

    fn random(&self) -> u64 {
        self.0.random()
    }
}

#[test]
fn without_commit_timestamps_the_same_bytes_are_another_file() {
    simulated(|env| async move {
        let (store, mut options) = (SimStore::new(env.world(), "store"), options(Protocol::Csv));
        options.csv.include_commit_ts = false;
        for ts in [8, 9] {
            store_all(&env, store.client(&env), &options, vec![insert("t", Ts(ts), 1, "")])
                .await
                .unwrap();
            store
                .client(&env)
                .delete(&ObjectKey::new("depot/t/1/1970-01-01/meta/CDC.index").unwrap())
                .await
                .unwrap();
        }
        assert_eq!(store.objects().under("depot/t/1/").count(), 2);
    });
}
