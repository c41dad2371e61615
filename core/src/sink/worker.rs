//! A worker is two tasks. One gathers its tables' transactions into batches; the other writes each
//! batch as a file, one at a time and in order.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use crashlab_env::{Bug, DynEnv, Instant, Probe};
use tokio::sync::mpsc;

use super::index::Index;
use super::layout::file_name;
use super::meters::Meters;
use super::pipeline::{Admission, Encoded};
use super::{SinkError, SinkOptions, record, schema_file};
use crate::TableId;
use crate::change::DdlKind;
use crate::store::{Created, Objects, RetryingStore};

/// Planted in the upload.
pub const UPLOAD_HAS_NO_DEADLINE: Bug = Bug::new(
    "sink-upload-has-no-deadline",
    "One storage call that never returns stalls a worker for good",
);
/// Planted in the upload.
pub const OVERWRITES_DATA_FILE: Bug =
    Bug::new("sink-overwrites-data-file", "Data files are put unconditionally");

pub(super) const BATCH_FULL: Probe = Probe::new("sink-batch-full");
pub(super) const TICK_SKIPPED: Probe = Probe::new("sink-tick-skipped");
pub(super) const STORED: Probe = Probe::new("sink-file-stored-unindexed");
pub(super) const ALREADY_STORED: Probe = Probe::new("sink-file-already-stored");
pub(super) const INDEX_BEHIND: Probe = Probe::new("sink-file-name-taken");

/// Transactions of one assignment of one table, for one directory.
#[derive(Default)]
pub(super) struct Batch {
    transactions: Vec<Encoded>,
    size: usize,
    /// Its share of the memory limit.
    units: usize,
}

/// `gathered` is the share of the memory limit that the open batches of all workers hold.
pub(super) async fn batch(
    env: DynEnv,
    options: Arc<SinkOptions>,
    gathered: Arc<AtomicUsize>,
    mut input: mpsc::Receiver<Encoded>,
    flushes: mpsc::Sender<Vec<Batch>>,
) -> Result<(), SinkError> {
    let mut open: BTreeMap<TableId, Batch> = BTreeMap::new();
    let mut tick: Option<Instant> = None;
    let closed = |batches: Vec<Batch>| {
        gathered.fetch_sub(batches.iter().map(|batch| batch.units).sum(), Ordering::Relaxed);
        batches
    };
    loop {
        let next = match tick {
            Some(tick) if tick <= env.now() => None,
            Some(tick) => env.timeout(tick - env.now(), input.recv()).await.ok(),
            None => Some(input.recv().await),
        };
        let Some(next) = next else {
            tick = None;
            match flushes.try_reserve() {
                Ok(place) => place.send(closed(std::mem::take(&mut open).into_values().collect())),
                Err(_) => {
                    env.probe(TICK_SKIPPED);
                    tick = Some(env.now() + options.flush_interval.max(Duration::from_millis(1)));
                }
            }
            continue;
        };
        let Some(encoded) = next else { return Ok(()) };

        let (table, mut due) = (encoded.table, Vec::new());
        let belongs = |last: &Encoded| {
            last.directory == encoded.directory
                && Arc::ptr_eq(&last.receipt.assignment, &encoded.receipt.assignment)
        };
        let mut batch = open.remove(&table).unwrap_or_default();
        if !batch.transactions.last().is_none_or(belongs) {
            due.push(std::mem::take(&mut batch));
        }
        batch.size += encoded.data.len();
        let units = encoded.grant.units();
        batch.units += units;
        batch.transactions.push(encoded);
        // Otherwise the next transaction could wait for memory until the interval ends.
        let is_crowded =
            gathered.fetch_add(units, Ordering::Relaxed) + units > Admission::units(&options) / 2;
        if is_crowded {
            due.extend(std::mem::take(&mut open).into_values());
        }
        if batch.size >= options.file_size || is_crowded {
            env.probe(BATCH_FULL);
            due.push(batch);
        } else {
            open.insert(table, batch);
            tick.get_or_insert(env.now() + options.flush_interval);
        }
        if !due.is_empty() && flushes.send(closed(due)).await.is_err() {
            return Ok(());
        }
    }
}

pub(super) async fn upload(
    env: DynEnv,
    options: Arc<SinkOptions>,
    store: RetryingStore,
    meters: Arc<Meters>,
    mut flushes: mpsc::Receiver<Vec<Batch>>,
) -> Result<(), SinkError> {
    let store =
        if env.planted(UPLOAD_HAS_NO_DEADLINE) { store.within(Duration::MAX) } else { store };
    while let Some(batches) = flushes.recv().await {
        for batch in batches {
            write_file(&env, &options, Objects(&store), &meters, batch).await?;
        }
    }
    Ok(())
}

/// The schema file if it is missing, then the data file, its record and the index, and only then the receipts.
async fn write_file(
    env: &DynEnv,
    options: &SinkOptions,
    store: Objects<'_>,
    meters: &Meters,
    batch: Batch,
) -> Result<(), SinkError> {
    let began = env.now();
    let Some(first) = batch.transactions.first() else { return Ok(()) };
    let (directory, schema, assignment) =
        (first.directory.clone(), first.schema.clone(), first.receipt.assignment.clone());
    let rows: usize = batch.transactions.iter().map(|encoded| encoded.rows).sum();
    let data = Bytes::from(
        batch.transactions.iter().map(|encoded| &encoded.data[..]).collect::<Vec<_>>().concat(),
    );

    let cursor = assignment.cursor.lock().clone();
    let is_new_version = cursor
        .as_ref()
        .is_none_or(|(last, _)| (&last.name, last.version) != (&directory.name, directory.version));
    let mut index = match cursor {
        Some((last, index)) if last == directory => index,
        _ => Index::read(store, &directory, options).await?,
    };
    if is_new_version {
        let (key, content) = schema_file::encode(&schema, DdlKind::None, "")?;
        // One that is taken is the owner's, which records it.
        let created = store.create(&key, &content).await?;
        if created == Created::New || created == Created::Same && index.number == 0 {
            record::write(store, &key, &content, created, true).await?;
        }
    }
    // A crash, or a put that lands late, can leave files beyond the index.
    let mut number = index.number;
    loop {
        number += 1;
        let key = directory.key(&file_name(number, options))?;
        let created = match env.planted(OVERWRITES_DATA_FILE) {
            false => store.create(&key, &data).await?,
            true => store.put(&key, data.clone()).await.map(|()| Created::New)?,
        };
        if created == Created::Taken {
            // If another writer has gone on meanwhile, it has recorded the files that its index covers.
            index = Index::read(store, &directory, options).await?;
            if index.number >= number {
                number = index.number;
                continue;
            }
        }
        record::write(store, &key, &data, created, number == 1).await?;
        match created {
            Created::New => break,
            // Without commit timestamps another transaction can have the same bytes.
            Created::Same if options.has_commit_ts() => {
                env.probe(ALREADY_STORED);
                break;
            }
            Created::Same | Created::Taken => env.probe(INDEX_BEHIND),
        }
    }
    env.probe(STORED);
    let index = index.raise(store, (&directory, number), options).await?;
    *assignment.cursor.lock() = Some((directory, index));

    meters.rows.increment(rows as u64);
    meters.bytes.increment(data.len() as u64);
    meters.files.increment(1);
    meters.flush_seconds.record(env.now() - began);
    drop(data);
    batch.transactions.into_iter().for_each(|encoded| encoded.receipt.sign());
    Ok(())
}
