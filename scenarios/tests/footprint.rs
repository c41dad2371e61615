//! Memory and metrics. Both are counted for the whole process, so this file has one test.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use crashlab_core::change::{
    Column, ColumnType, RowChange, TableName, TableSchema, TableTxn, Value,
};
use crashlab_core::redo::{Changefeed, LogKind, Reader, RedoLog, RedoOptions, Storage};
use crashlab_core::sink::{Protocol, Sink, SinkOptions};
use crashlab_core::{TableId, Ts};
use crashlab_env::{Condition, ETag, Env, Object, ObjectKey, ObjectStore, Page, StoreError};
use crashlab_sim::{Objects, Script, SimStore};
use futures_util::FutureExt;
use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use peak_alloc::PeakAlloc;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

const LIMIT: usize = 4 << 20;

/// It has nothing, and never finishes the put of a data file.
struct Stalled;

#[async_trait]
impl ObjectStore for Stalled {
    async fn put(&self, key: &ObjectKey, _data: Bytes, _: Condition) -> Result<ETag, StoreError> {
        if key.as_str().contains("CDC") {
            std::future::pending().await
        } else {
            Ok(ETag(String::new()))
        }
    }

    async fn get(&self, _: &ObjectKey) -> Result<Object, StoreError> {
        Err(StoreError::NotFound)
    }

    async fn delete(&self, _: &ObjectKey) -> Result<(), StoreError> {
        Ok(())
    }

    async fn list(&self, _: &str, _: Option<&str>) -> Result<Page, StoreError> {
        Ok(Page::default())
    }
}

/// Transactions of one row, whose text has the longest escapes.
fn transactions(size: usize) -> impl Iterator<Item = TableTxn> {
    let columns = vec![Column::key("id", ColumnType::BigInt), Column::new("v", ColumnType::Json)];
    let schema = Arc::new(TableSchema::new(TableName::new("d", "t"), Ts(1), columns));
    (2..).map(move |ts| {
        let rows = vec![RowChange::Insert(vec![
            Value::Int(ts as i64),
            Value::Text("<".repeat(size).into()),
        ])];
        TableTxn {
            table: TableId(1),
            schema: schema.clone(),
            start_ts: Ts(1),
            commit_ts: Ts(ts),
            rows,
        }
    })
}

/// How far the heap grows while a stalled sink is offered ten times its limit.
fn stalled_sink_growth(protocol: Protocol, size: usize) -> usize {
    let script = Script::new(0).run(move |world| async move {
        let mut options = SinkOptions::new(protocol);
        options.memory_limit = LIMIT;
        let env = world.env();
        let sink = Sink::start(None, env.clone().into(), Arc::new(Stalled), options).unwrap();
        let (mut writer, _) = sink.add_table(TableId(1), Ts(0));
        let before = HEAP.current_usage();
        HEAP.reset_peak_usage();
        let offer = async {
            for txn in transactions(size).take(10 * LIMIT / size) {
                writer.write(txn, || ()).await.unwrap();
            }
        };
        assert!(env.timeout(Duration::from_secs(60), offer).await.is_err(), "admission must wait");
        HEAP.peak_usage() - before
    });
    script.unwrap()
}

/// `count` rows in redo files of 8 KiB, and in the sink too.
fn write_both(count: usize) -> Arc<Objects> {
    let script = Script::new(0).run(move |world| async move {
        let (env, store, last) =
            (world.env(), SimStore::new(&world, "store"), Ts(count as u64 + 1));
        let mut options = RedoOptions::default();
        options.max_log_size = 8 << 10;
        let storage = Storage::External { staging: "redo".into(), store: store.client(&env) };
        let log = RedoLog::start(env.clone().into(), storage, "c", &feed(), LogKind::Row, options)
            .await
            .unwrap();
        let sink = Sink::start(
            None,
            env.clone().into(),
            store.client(&env),
            SinkOptions::new(Protocol::Csv),
        )
        .unwrap();
        let (stream, (mut writer, control)) =
            (log.stream(Ts(0)), sink.add_table(TableId(1), Ts(0)));
        for txn in transactions(1_000).take(count) {
            stream.append(&txn).await.unwrap();
            writer.write(txn, || ()).await.unwrap();
        }
        stream.resolve(last).await.unwrap();
        stream.durable_past(Ts(0)).await.unwrap();
        control.stop().await;
        store.objects()
    });
    script.unwrap()
}

fn feed() -> Changefeed {
    Changefeed::new("default", "feed").unwrap()
}

fn reader_growth(objects: &Objects, count: usize) -> usize {
    let before = HEAP.current_usage();
    HEAP.reset_peak_usage();
    let read = async {
        let reader = Reader::open(objects, &feed(), LogKind::Row, Ts(0)..=Ts::MAX).await.unwrap();
        let mut reader = reader.with_budget(1 << 20);
        for ts in 2..count as u64 + 2 {
            assert_eq!(reader.next().await.unwrap().unwrap().commit_ts(), Ts(ts));
        }
        assert_eq!(reader.next().await.unwrap(), None);
    };
    read.now_or_never().unwrap();
    HEAP.peak_usage() - before
}

#[test]
fn memory_stays_bounded_and_metrics_count_what_is_stored() {
    for protocol in [Protocol::Csv, Protocol::CanalJson] {
        for size in [1, 1_000, 100_000] {
            let growth = stalled_sink_growth(protocol, size);
            assert!(
                (LIMIT / 10..LIMIT).contains(&growth),
                "{protocol:?}, rows of {size} B: {growth} B"
            );
        }
    }

    let recorder = DebuggingRecorder::new();
    let snapshots = recorder.snapshotter();
    recorder.install().unwrap();
    let few = write_both(1_000);
    let values = snapshots.snapshot().into_vec().into_iter().map(|(key, _, _, value)| {
        let total = match value {
            DebugValue::Counter(total) => total as usize,
            DebugValue::Histogram(samples) => samples.len(),
            DebugValue::Gauge(level) => level.0 as usize,
        };
        (key.key().name().to_owned(), total)
    });
    let metrics: BTreeMap<String, usize> = values.collect();
    let sizes = |ending| {
        few.0
            .iter()
            .filter(move |(key, _)| key.as_str().ends_with(ending))
            .map(|(_, data)| data.len())
    };
    let expected = [
        ("redo_flush_seconds", 1),
        ("redo_fsync_seconds", sizes(".log").count()),
        ("redo_open", 0),
        ("redo_written_bytes_total", sizes(".log").sum()),
        ("sink_flush_seconds", sizes(".csv").count()),
        ("sink_open", 0),
        ("sink_row_bytes", 1_000),
        ("sink_written_bytes_total", sizes(".csv").sum()),
        ("sink_written_files_total", sizes(".csv").count()),
        ("sink_written_rows_total", 1_000),
    ];
    assert_eq!(metrics, expected.map(|(name, total)| (name.to_owned(), total)).into());

    // Ten times the files add only their names.
    let (small, large) = (reader_growth(&few, 1_000), reader_growth(&write_both(10_000), 10_000));
    assert!(large < 1 << 20 && large < 2 * small, "{small} B, then {large} B");
}
