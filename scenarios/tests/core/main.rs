//! The core's behaviour that no scenario draws: misuse, operators' mistakes and stored formats.
#![allow(clippy::unwrap_used)]

mod barrier;
mod capture;
mod formats;
mod hung_calls;
mod local_log;
mod local_meta;
mod log_store;
mod object_stores;
mod redo;
mod regions;
mod shared_logs;
mod sink;
mod source;

use std::path::Path;
use std::sync::Arc;

use crashlab_core::change::{
    Column, ColumnType, RowChange, TableName, TableSchema, TableTxn, Value,
};
use crashlab_core::region::{RegionOptions, Regions};
use crashlab_core::wal::local::{LocalLog, LocalOptions};
use crashlab_core::wal::{Entry, LogStore, ScanFrom, Wal};
use crashlab_core::{EntryId, RegionId, TableId, Ts};
use crashlab_env::Env;
use crashlab_sim::{Script, SimEnv};
use futures_util::TryStreamExt;

const ONE: RegionId = RegionId(1);
const TWO: RegionId = RegionId(2);

/// Runs a test in one simulated process.
fn simulated<F: Future<Output = ()> + Send + 'static>(
    test: impl FnOnce(SimEnv) -> F + Send + 'static,
) {
    Script::new(0).run(|world| test(world.env())).unwrap();
}

fn small_segments() -> LocalOptions {
    let mut options = LocalOptions::default();
    options.segment_size = 512;
    options
}

fn entry(region: RegionId, id: u64) -> Entry {
    Entry { region, id: EntryId(id), payload: format!("{region}:{id};").repeat(20).into() }
}

/// The ids that a scan gives, each with the payload that [`entry`] gave it.
async fn scanned(log: &dyn LogStore, region: RegionId, from: ScanFrom) -> Vec<u64> {
    let entries: Vec<Entry> = log.scan(region, from).await.unwrap().try_collect().await.unwrap();
    assert!(entries.iter().all(|found| *found == entry(region, found.id.0)));
    entries.iter().map(|entry| entry.id.0).collect()
}

async fn open_node<E: Env>(
    env: &E,
    dir: &Path,
    options: RegionOptions,
) -> (Arc<LocalLog>, Regions) {
    let log =
        Arc::new(LocalLog::open(env.clone(), dir.join("wal"), small_segments()).await.unwrap());
    let regions = Regions::open(env.clone(), dir.join("regions"), Wal::new(log.clone()), options);
    (log, regions.await.unwrap())
}

/// A transaction that inserts one row into a table of `(id INT PRIMARY KEY, tag VARCHAR(40))`.
fn insert(table: &str, commit_ts: Ts, id: i64, tag: &str) -> TableTxn {
    let columns =
        vec![Column::key("id", ColumnType::Int), Column::new("tag", ColumnType::Varchar(40))];
    let schema = TableSchema::new(TableName::new("depot", table), Ts(1), columns).into();
    let rows = vec![RowChange::Insert(vec![Value::Int(id), Value::Text(tag.into())])];
    TableTxn { table: TableId(1), schema, start_ts: commit_ts.previous(), commit_ts, rows }
}

/// A scratch copy of a fixture.
fn fixture(name: &str) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    formats::copy_tree(&Path::new("tests/fixtures").join(name), dir.path());
    dir
}
