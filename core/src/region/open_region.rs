//! An open region: writes, reads and flushes.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use crashlab_env::{Bug, Probe};
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::sync::{Mutex as Turn, MutexGuard};

use super::RegionError;
use super::compaction::Compaction;
use super::home::Files;
use super::manifest::Manifest;
use super::rows::{Mutation, Table, Transaction};
use super::summary::{BLOCK_SIZE, Block, Summary};
use crate::boxed;
use crate::codec::Malformed;
use crate::task::uninterrupted;
use crate::wal::{Durable, ENTRY_SIZE_MAX, Entries, Entry, RegionLog, ScanFrom, Wal, WalError};
use crate::{EntryId, RegionId};

/// Planted in the flush.
pub const BARRIER_SKIPPED: Bug =
    Bug::new("wal-barrier-skipped", "A flush commits its watermark without `wait_durable`");
/// Planted in the flush.
pub const MARK_COVERS_UNAPPLIED_WRITE: Bug = Bug::new(
    "wal-mark-covers-unapplied-write",
    "A flush takes its watermark from the log, not from the frozen memtable",
);

pub(super) const REPLAYED: Probe = Probe::new("region-replayed");
pub(super) const APPLY_DELAYED: Probe = Probe::new("region-apply-delayed");
pub(super) const FROZEN_DURING_WRITE: Probe = Probe::new("region-frozen-during-write");
pub(super) const DATA_WRITTEN: Probe = Probe::new("region-data-file-written");
pub(super) const COMMITTED: Probe = Probe::new("region-flush-committed");
pub(super) const IN_DOUBT: Probe = Probe::new("region-in-doubt");

const WHOLE: Range<u64> = 0..u64::MAX;

/// A region's rows at one point of its log.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snapshot {
    /// The last entry that the rows reflect.
    pub entry: EntryId,
    /// The last entry that the data files cover.
    pub watermark: EntryId,
    /// Every row.
    pub rows: BTreeMap<Bytes, Bytes>,
}

#[derive(Clone)]
pub(super) struct State {
    /// Why it takes no write or flush.
    refusal: Option<RegionError>,
    pub(super) manifest: Arc<Manifest>,
    /// Memtables that a flush has frozen and not yet committed, oldest first.
    pub(super) frozen: Vec<Arc<Table>>,
    pub(super) memtable: Table,
    applied: EntryId,
    next_sequence: u64,
}

/// One shard: a memtable over data files, with its log. Get one from [`Regions`](super::Regions).
pub struct Region {
    pub(super) files: Files,
    pub(super) log: RegionLog,
    pub(super) state: Mutex<State>,
    /// Held from an entry's id to its application, which makes the region a single writer.
    writing: Turn<()>,
    pub(super) flushing: Turn<()>,
    pub(super) compaction: Mutex<Option<Compaction>>,
    /// Of the data files that have been read.
    pub(super) summaries: Mutex<BTreeMap<u64, Arc<Summary>>>,
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Region").field(&self.files.region).finish()
    }
}

/// Held across a step whose failure, or cancellation, leaves the outcome unknown.
pub(super) struct Doubt<'a>(pub(super) Option<&'a Region>);

impl Doubt<'_> {
    pub(super) fn resolve(mut self) {
        self.0 = None;
    }
}

impl Drop for Doubt<'_> {
    fn drop(&mut self) {
        if let Some(region) = self.0 {
            region.state.lock().refusal.get_or_insert(RegionError::NeedsReopen(region.id()));
            region.files.env.probe(IN_DOUBT);
        }
    }
}

fn decode(entry: Entry) -> Result<(EntryId, Transaction), RegionError> {
    let Entry { region, id, payload } = entry;
    Transaction::decode(payload).map(|transaction| (id, transaction)).map_err(|malformed| {
        let reason = match malformed {
            Malformed::Damaged(reason) => reason,
            Malformed::Version(_) => "its format version is unknown",
        };
        RegionError::BadEntry { region, id, reason }
    })
}

impl Region {
    /// Rebuilds the memtable from `entries`, the log above the manifest's watermark.
    pub(super) async fn replay(
        files: Files,
        log: RegionLog,
        manifest: Manifest,
        mut entries: Entries,
    ) -> Result<Self, RegionError> {
        let floor = manifest.history.watermark;
        let (mut memtable, mut applied, mut next_sequence) =
            (Table::default(), floor, manifest.next_sequence);
        while let Some(entry) = entries.try_next().await? {
            let (id, transaction) = decode(entry)?;
            if id <= applied {
                return Err(RegionError::BadEntry {
                    region: files.region,
                    id,
                    reason: "it is out of order",
                });
            }
            (applied, next_sequence) = (id, transaction.next_sequence());
            memtable.apply(transaction);
        }
        if applied > floor {
            files.env.probe(REPLAYED);
        } else if !files.env.planted(super::HISTORY_CHECK_SKIPPED) {
            // A store that learns its contents from the replay can tell only now if they fall short.
            log.check_history(manifest.history).await?;
        }
        log.on_region_opened(floor).await?;
        tracing::debug!("region {} opened at entry {applied}, watermark {floor}", files.region);
        let manifest = Arc::new(manifest);
        let state =
            State { refusal: None, manifest, frozen: Vec::new(), memtable, applied, next_sequence };
        Ok(Self {
            files,
            log,
            state: Mutex::new(state),
            writing: Turn::default(),
            flushing: Turn::default(),
            compaction: Mutex::default(),
            summaries: Mutex::default(),
        })
    }

    /// Which region this is.
    pub fn id(&self) -> RegionId {
        self.files.region
    }

    /// The last entry that the data files cover.
    pub fn watermark(&self) -> EntryId {
        self.state.lock().manifest.history.watermark
    }

    /// Whether it takes writes: it is neither closed nor waiting to be reopened.
    pub fn is_usable(&self) -> bool {
        self.state.lock().refusal.is_none()
    }

    pub(crate) fn unflushed_size(&self) -> usize {
        let state = self.state.lock();
        state.memtable.size + state.frozen.iter().map(|table| table.size).sum::<usize>()
    }

    /// The bytes of the rows in those data files that have been read. Each look for a compaction reads all.
    pub(crate) fn known_data_size(&self) -> usize {
        let summaries = self.summaries.lock();
        summaries.values().flat_map(|summary| &summary.blocks).map(Block::size).sum()
    }

    pub(super) fn check_usable(&self) -> Result<(), RegionError> {
        self.state.lock().refusal.clone().map_or(Ok(()), Err)
    }

    /// Logs and applies one transaction for each region. The regions are distinct and in
    /// ascending order, so two batches cannot wait for each other.
    pub(super) async fn write_batch(
        wal: &Wal,
        writes: Vec<(&Self, Vec<Mutation>)>,
    ) -> Result<BTreeMap<RegionId, EntryId>, RegionError> {
        let mut batch = wal.batch();
        let mut pending: Vec<(&Self, Transaction, MutexGuard<'_, ()>)> = Vec::new();
        for (region, mutations) in writes {
            let size = mutations.iter().map(Mutation::size).sum();
            if size > ENTRY_SIZE_MAX {
                return Err(
                    WalError::TooLarge { what: "entry", size, limit: ENTRY_SIZE_MAX }.into()
                );
            }
            let turn = region.writing.lock().await;
            region.check_usable()?;
            let (id, first_sequence) = {
                let state = region.state.lock();
                (state.applied.next(), state.next_sequence)
            };
            let transaction = Transaction { first_sequence, mutations };
            batch.add_entry(region.id(), id, transaction.encode(), region.log.provider())?;
            pending.push((region, transaction, turn));
        }

        // Declared after the turns, so that doubt is recorded before another writer gets one.
        let doubts: Vec<Doubt<'_>> =
            pending.iter().map(|(region, ..)| Doubt(Some(region))).collect();
        let ids = batch.submit().await?;
        if let Some((region, ..)) = pending.first()
            && region.files.env.buggify(APPLY_DELAYED)
        {
            region.files.env.sleep(Duration::from_millis(1)).await;
        }
        doubts.into_iter().for_each(Doubt::resolve);
        for (region, transaction, _turn) in pending {
            let mut state = region.state.lock();
            let id = ids.get(&region.id()).copied().unwrap_or_default();
            assert!(id > state.applied, "entry {id} follows entry {}", state.applied);
            assert_eq!(transaction.first_sequence, state.next_sequence, "a region has one writer");
            state.applied = id;
            state.next_sequence = transaction.next_sequence();
            state.memtable.apply(transaction);
        }
        Ok(ids)
    }

    /// The durability barrier: succeeds once every entry up to `id` would survive a crash. With
    /// the Noop provider only a flush promises that.
    #[boxed]
    pub async fn wait_durable(&self, id: EntryId) -> Result<(), RegionError> {
        self.log.wait_durable(id).await?;
        Ok(())
    }

    /// Moves the memtable into a data file, and lets the log go. Returns the new watermark.
    /// Writes go on meanwhile. Once started, it finishes even if this future is dropped.
    pub fn flush(self: &Arc<Self>) -> BoxFuture<'_, Result<EntryId, RegionError>> {
        let region = self.clone();
        let flushed = uninterrupted(&self.files.env, async move { region.flush_now().await });
        Box::pin(async { flushed.await.unwrap_or(Err(RegionError::NeedsReopen(self.id()))) })
    }

    async fn flush_now(&self) -> Result<EntryId, RegionError> {
        let env = &self.files.env;
        let _turn = self.flushing.lock().await;
        self.check_usable()?;
        let mut at_freeze = {
            let mut state = self.state.lock();
            let memtable = std::mem::take(&mut state.memtable);
            state.frozen.extend((memtable.size > 0).then(|| Arc::new(memtable)));
            state.clone()
        };
        if self.writing.try_lock().is_err() {
            env.probe(FROZEN_DURING_WRITE);
        }
        if env.planted(MARK_COVERS_UNAPPLIED_WRITE) {
            at_freeze.applied = at_freeze.applied.max(self.log.last_id().await?);
        }
        let State { manifest, frozen, applied: last, next_sequence, .. } = at_freeze;

        if last > manifest.history.watermark {
            let mut table = Table::default();
            frozen.iter().for_each(|memtable| table.merge(memtable));
            let file = self.files.write_data(&manifest, &table).await?;
            env.probe(DATA_WRITTEN);
            let durable = match env.planted(BARRIER_SKIPPED) {
                false => self.log.wait_durable(last).await?,
                true => Durable(last),
            };
            let manifest = manifest.with_file(file, durable, next_sequence);
            let doubt = Doubt(Some(self));
            self.files.commit(&manifest).await?;
            doubt.resolve();
            env.probe(COMMITTED);
            let mut state = self.state.lock();
            assert_eq!(state.frozen.len(), frozen.len(), "only one flush at a time freezes");
            state.manifest = Arc::new(manifest);
            state.frozen.clear();
        }
        self.log.obsolete(last).await?;
        Ok(last)
    }

    /// One row's value. The first call after an open reads the data files whole, and later ones a block.
    #[boxed]
    pub async fn get(&self, key: &[u8]) -> Result<Option<Bytes>, RegionError> {
        self.despite_compaction(|| self.try_get(key)).await
    }

    async fn try_get(&self, key: &[u8]) -> Result<Option<Bytes>, RegionError> {
        let manifest = {
            let state = self.readable()?;
            let mut memtables =
                [&state.memtable].into_iter().chain(state.frozen.iter().rev().map(Arc::as_ref));
            if let Some(value) = memtables.find_map(|table| table.get(key)) {
                return Ok(value);
            }
            state.manifest.clone()
        };
        for file in manifest.files.iter().rev() {
            let summary = self.summary(*file).await?;
            let Some(block) = summary.block_of(key) else { continue };
            let find = |bytes| block.find(bytes, key);
            if let Some(version) = self.read_data(*file, block.range.clone(), find).await? {
                // Copied, or it would keep the whole block alive.
                return Ok(version.value.as_deref().map(Bytes::copy_from_slice));
            }
        }
        Ok(None)
    }

    /// Every row, as of one entry.
    #[boxed]
    pub async fn snapshot(&self) -> Result<Snapshot, RegionError> {
        self.despite_compaction(|| self.try_snapshot()).await
    }

    async fn try_snapshot(&self) -> Result<Snapshot, RegionError> {
        let State { manifest, frozen, memtable: mut table, applied, .. } = self.readable()?.clone();
        frozen.iter().for_each(|memtable| table.merge(memtable));
        for file in &manifest.files {
            let decode = |bytes| Table::decode(&bytes, self.id(), *file);
            table.merge(&self.read_data(*file, WHOLE, decode).await?);
        }
        Ok(Snapshot {
            entry: applied,
            watermark: manifest.history.watermark,
            rows: table.into_rows(),
        })
    }

    /// The transactions that the log still holds, from `from` to its present tail.
    #[boxed]
    pub async fn transactions(
        &self,
        from: ScanFrom,
    ) -> Result<BoxStream<'static, Result<(EntryId, Transaction), RegionError>>, RegionError> {
        drop(self.readable()?);
        Ok(self.log.scan(from).await?.map(|entry| decode(entry?)).boxed())
    }

    pub(super) fn readable(&self) -> Result<parking_lot::MutexGuard<'_, State>, RegionError> {
        let state = self.state.lock();
        match &state.refusal {
            Some(closed @ RegionError::Closed(_)) => Err(closed.clone()),
            _ => Ok(state),
        }
    }

    pub(super) async fn summary(&self, file: u64) -> Result<Arc<Summary>, RegionError> {
        if let Some(known) = self.summaries.lock().get(&file) {
            return Ok(known.clone());
        }
        let block_size = self.files.env.limit(BLOCK_SIZE);
        let summarise = |bytes| Summary::of(&bytes, self.id(), file, block_size);
        let summary = self.read_data(file, WHOLE, summarise).await?;
        Ok(self.summaries.lock().entry(file).or_insert(summary.into()).clone())
    }

    pub(super) async fn read_data<T>(
        &self,
        file: u64,
        range: Range<u64>,
        decode: impl FnOnce(Bytes) -> Result<T, Malformed>,
    ) -> Result<T, RegionError> {
        let decoded = self.files.read_data(file, range, decode).await;
        // Once the region is closed, the file may be gone or belong to a successor.
        drop(self.readable()?);
        decoded
    }

    /// Waits for the write and the flush in progress, and refuses all later ones.
    pub(super) async fn close(&self) {
        let _turns = (self.flushing.lock().await, self.writing.lock().await);
        self.state.lock().refusal = Some(RegionError::Closed(self.id()));
    }
}
