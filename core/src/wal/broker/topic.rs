//! One node's way to the topic, and its copy of the ledger. Records are deleted only below a
//! snapshot of the ledger that has been saved in the object store, from which any node can go on.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use crashlab_env::shared_log::{LogError, Offset, SharedLog};
use crashlab_env::{Bug, Condition, DynEnv, ObjectKey, Probe};
use parking_lot::Mutex;
use tokio::sync::Mutex as Turn;

use super::BrokerOptions;
use super::format::Record;
use super::ledger::Ledger;
use crate::codec::Malformed;
use crate::store::{Objects, RetryingStore};
use crate::wal::WalError;
use crate::{RegionId, StoreId};

/// Planted where the topic is pruned.
pub const PRUNE_BY_UNSAVED_MARK: Bug = Bug::new(
    "wal-prune-by-unsaved-mark",
    "A shared log is trimmed to a position held only in memory",
);

pub(super) const PART_DROPPED: Probe = Probe::new("broker-part-dropped");
pub(super) const SNAPSHOT_SAVED: Probe = Probe::new("broker-snapshot-saved");
pub(super) const PRUNED: Probe = Probe::new("broker-pruned");
pub(super) const OVERTAKEN: Probe = Probe::new("broker-reader-overtaken");

/// A region that this node has opened.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub(super) epoch: u64,
    pub(super) sequence: u64,
}

pub(super) struct Topic {
    pub(super) env: DynEnv,
    pub(super) options: BrokerOptions,
    pub(super) log: Arc<dyn SharedLog>,
    pub(super) store: RetryingStore,
    pub(super) snapshot: ObjectKey,
    pub(super) ledger: Mutex<Ledger>,
    pub(super) claims: Mutex<BTreeMap<RegionId, Claim>>,
    /// Held while catching up, so that appends that wait together share their fetches.
    pub(super) reading: Turn<()>,
    /// Held while pruning. Records below it are known to be deleted.
    pub(super) pruned: Turn<u64>,
    pub(super) wants_pruning: AtomicBool,
}

fn damaged(offset: u64) -> impl Fn(Malformed) -> WalError {
    move |bad| bad.at("the topic".as_ref(), offset).into()
}

impl Topic {
    async fn call<T: Send, F>(&self, attempt: impl Fn() -> F + Send + Sync) -> Result<T, LogError>
    where
        F: Future<Output = Result<T, LogError>> + Send,
    {
        let passes = |error: &LogError| matches!(error, LogError::Unavailable(_));
        let result = self.options.retry_policy.retry(&self.env, passes, attempt).await;
        result.unwrap_or_else(|| Err(LogError::Unavailable("it did not answer in time".to_owned())))
    }

    pub(super) async fn bounds(&self) -> Result<Range<u64>, WalError> {
        let Range { start, end } = self.call(|| self.log.bounds()).await?;
        Ok(start.0..end.0)
    }

    /// Produces records in order, and gives their offsets. A retry may have left earlier copies.
    pub(super) async fn produce(
        &self,
        records: impl Iterator<Item = Record> + Send,
    ) -> Result<Vec<u64>, WalError> {
        let (mut records, mut offsets) =
            (records.map(|record| record.encode()).peekable(), Vec::new());
        while records.peek().is_some() {
            let mut room = self.log.produce_size_max();
            let mut fits = |record: &Bytes| {
                let cost = record.len() + super::format::PART_OVERHEAD / 2;
                room.checked_sub(cost).map(|left| room = left).is_some()
            };
            let batch: Vec<Bytes> = std::iter::from_fn(|| records.next_if(&mut fits)).collect();
            let read = self.ledger.lock().next;
            let first = self.call(|| self.log.produce(batch.clone())).await?.0;
            if first < read {
                return Err(WalError::Incomplete(format!("the topic now ends at offset {first}")));
            }
            offsets.extend(first..first + batch.len() as u64);
        }
        Ok(offsets)
    }

    /// Fetches records, of which there are none only at the end of the topic. A new leader can
    /// answer with none before that, while its high watermark lags.
    async fn fetch_raw(&self, from: Offset, size: usize) -> Result<Vec<(Offset, Bytes)>, LogError> {
        self.call(|| async {
            let fetched = self.log.fetch(from, size).await?;
            match fetched.is_empty() && self.log.bounds().await?.end > from {
                true => Err(LogError::Unavailable(format!("its leader lacks offset {}", from.0))),
                false => Ok(fetched),
            }
        })
        .await
    }

    /// Some records from `from`, which must be below the end and no further than the ledger. The
    /// ledger takes those that are new to it.
    pub(super) async fn fetch(&self, from: u64) -> Result<Vec<(u64, Record)>, WalError> {
        let fetched = self.fetch_raw(Offset(from), self.options.fetch_size).await?;
        if fetched.is_empty() {
            return Err(WalError::Incomplete(format!("the topic now ends at offset {from}")));
        }
        let mut records = Vec::with_capacity(fetched.len());
        for (Offset(offset), record) in fetched {
            let record = Record::decode(record).map_err(damaged(offset))?;
            let mut ledger = self.ledger.lock();
            let dropped = offset >= ledger.next
                && !ledger.absorb(offset, &record).map_err(damaged(offset))?;
            drop(ledger);
            if dropped {
                self.env.probe(PART_DROPPED);
            }
            records.push((offset, record));
        }
        Ok(records)
    }

    /// Brings the ledger past `offset`.
    pub(super) async fn catch_up(&self, offset: u64) -> Result<(), WalError> {
        let _turn = self.reading.lock().await;
        while let Some(next) = { Some(self.ledger.lock().next).filter(|next| *next <= offset) } {
            match self.fetch(next).await {
                Err(WalError::Topic(LogError::OutOfRange(_))) => self.skip_deleted(next).await?,
                result => drop(result?),
            }
        }
        Ok(())
    }

    async fn saved(&self) -> Result<(Option<Ledger>, Condition), WalError> {
        let (object, unchanged) = Objects(&self.store).current(&self.snapshot).await?;
        let ledger = object.as_ref().map(Ledger::decode).transpose();
        Ok((ledger.map_err(|bad| bad.at(self.snapshot.as_str().as_ref(), 0))?, unchanged))
    }

    /// Goes on from the snapshot, now that the record at `gone` has been deleted.
    pub(super) async fn skip_deleted(&self, gone: u64) -> Result<(), WalError> {
        self.env.probe(OVERTAKEN);
        let (saved, _) = self.saved().await?;
        let mut ledger = self.ledger.lock();
        match saved.filter(|saved| saved.store == ledger.store && saved.oldest_needed() > gone) {
            Some(saved) if saved.next > ledger.next => *ledger = saved,
            Some(_) => {}
            None => {
                let key = &self.snapshot;
                return Err(WalError::Incomplete(format!(
                    "offset {gone} of the topic is gone, and {key} does not cover it"
                )));
            }
        }
        Ok(())
    }

    /// The record at offset 0, unless that has been deleted.
    async fn first_record(&self) -> Result<Option<Record>, WalError> {
        let first = match self.fetch_raw(Offset(0), 1).await {
            Err(LogError::OutOfRange(_)) => None,
            result => result?.into_iter().next(),
        };
        first.map(|(_, record)| Record::decode(record)).transpose().map_err(damaged(0))
    }

    /// The snapshot of this store, which is saved now if there is none. Once offset 0 is gone, only the
    /// snapshot says which store the topic is. So that of a topic that was wiped must not stay, or arrive late.
    async fn own_snapshot(&self, store: StoreId) -> Result<Ledger, WalError> {
        loop {
            let (saved, unchanged) = self.saved().await?;
            if let Some(saved) = saved.filter(|saved| saved.store == store) {
                return Ok(saved);
            }
            if self.first_record().await? != Some(Record::Filler(store)) {
                // Another node may have saved a snapshot meanwhile, and pruned.
                let saved = self.saved().await?.0.filter(|saved| saved.store == store);
                let lost =
                    || WalError::Incomplete("the topic has lost its first record".to_owned());
                return saved.ok_or_else(lost);
            }
            let empty = Ledger { store, next: 1, ..Ledger::default() };
            if Objects(&self.store).swap(&self.snapshot, empty.encode(), unchanged).await?.is_some()
            {
                return Ok(empty);
            }
        }
    }

    /// Gives an empty topic its first record. The snapshot of a wiped topic is replaced before that,
    /// because the record may be deleted before anyone reads it.
    async fn begin(&self, store: StoreId) -> Result<(), WalError> {
        while let (Some(saved), unchanged) = self.saved().await?
            && saved.next > 1
        {
            // The snapshot is known to be stale only if the topic is still empty after it was read.
            if self.bounds().await?.end > 0 {
                return Ok(());
            }
            let empty = Ledger { store, next: 1, ..Ledger::default() };
            Objects(&self.store).swap(&self.snapshot, empty.encode(), unchanged).await?;
        }
        self.produce([Record::Filler(store)].into_iter()).await.map(drop)
    }

    /// Finds the store's id and where to read from, without reading on.
    pub(super) async fn start(&self) -> Result<(), WalError> {
        let mut bounds = self.bounds().await?;
        if bounds.end == 0 {
            self.begin(StoreId(self.env.random())).await?;
        }
        let first = self.first_record().await?;
        let ledger = match first {
            Some(Record::Filler(store)) => self.own_snapshot(store).await?,
            Some(_) => {
                return Err(WalError::Incomplete(
                    "the topic does not begin as a log does".to_owned(),
                ));
            }
            None => {
                bounds.start = bounds.start.max(1);
                // A node never prunes below an empty snapshot, so that one may be of a wiped topic.
                let covers =
                    |saved: &Ledger| saved.next > 1 && saved.oldest_needed() >= bounds.start;
                self.saved().await?.0.filter(covers).ok_or_else(|| {
                    let (first, key) = (bounds.start, &self.snapshot);
                    WalError::Incomplete(format!(
                        "the topic starts at offset {first}, and {key} does not reach there"
                    ))
                })?
            }
        };
        *self.ledger.lock() = ledger;
        *self.pruned.lock().await = bounds.start;
        Ok(())
    }

    /// Deletes what no region needs, if that is worth a snapshot and nobody here is doing so.
    /// Whoever is doing so looks once more, since no later call may come.
    pub(super) async fn prune(&self) -> Result<(), WalError> {
        self.wants_pruning.store(true, Ordering::SeqCst);
        while self.wants_pruning.load(Ordering::SeqCst)
            && let Ok(mut pruned) = self.pruned.try_lock()
        {
            self.wants_pruning.store(false, Ordering::SeqCst);
            self.prune_once(&mut pruned).await?;
        }
        Ok(())
    }

    async fn prune_once(&self, pruned: &mut u64) -> Result<(), WalError> {
        if self.ledger.lock().oldest_needed()
            < pruned.saturating_add(self.options.prune_records.max(1))
        {
            return Ok(());
        }
        let (saved, unchanged) = self.saved().await?;
        let (store, next, needed, snapshot) = {
            let ledger = self.ledger.lock();
            (ledger.store, ledger.next, ledger.oldest_needed(), ledger.encode())
        };
        if saved.as_ref().is_some_and(|saved| saved.store != store)
            && self.first_record().await? != Some(Record::Filler(store))
        {
            return Err(WalError::Incomplete("the topic has been created anew".to_owned()));
        }
        // A later snapshot needs no more than this one.
        let covered = saved.is_some_and(|saved| saved.store == store && saved.next >= next)
            || self.env.planted(PRUNE_BY_UNSAVED_MARK)
            || Objects(&self.store).swap(&self.snapshot, snapshot, unchanged).await?.is_some();
        if covered {
            self.env.probe(SNAPSHOT_SAVED);
            self.call(|| self.log.delete_before(Offset(needed))).await?;
            self.env.probe(PRUNED);
            *pruned = needed;
        }
        Ok(())
    }
}
