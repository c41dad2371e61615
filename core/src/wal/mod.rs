//! The write-ahead log: one [`LogStore`] per node, and each region's view of it.

pub mod broker;
mod error;
pub mod local;
mod noop;
pub mod object;
mod store;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use crashlab_env::Bug;
use parking_lot::Mutex;

pub use error::WalError;
pub use noop::NoopLog;
pub use store::{Entries, Entry, History, LogStore, Provider, ScanFrom};

use crate::boxed;
use crate::{EntryId, RegionId};

/// Planted in both shared providers, where an append is confirmed.
pub const OLD_WRITER_NOT_FENCED: Bug =
    Bug::new("wal-old-writer-not-fenced", "A replaced writer keeps acknowledging");

/// The largest payload of one entry.
pub const ENTRY_SIZE_MAX: usize = 64 << 20;

/// A node's log. A region uses either the node's store or [`Provider::Noop`].
#[derive(Clone)]
pub struct Wal(Arc<dyn LogStore>, Option<Arc<Holds>>);

/// For each region, the last entry that its readers have let go. Nothing of one not listed is trimmed.
pub(crate) type Holds = Mutex<BTreeMap<RegionId, EntryId>>;

impl fmt::Debug for Wal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Wal").field(&self.0.provider()).finish()
    }
}

impl Wal {
    /// A log over this store.
    pub fn new(store: Arc<dyn LogStore>) -> Self {
        Self(store, None)
    }

    /// A log whose every trim is capped by `holds`.
    pub(crate) fn held(store: Arc<dyn LogStore>, holds: Arc<Holds>) -> Self {
        Self(store, Some(holds))
    }

    /// The provider of the node's store.
    pub fn provider(&self) -> Provider {
        self.0.provider()
    }

    /// One region's log. Fails if the node's store is not of this provider.
    pub fn region(&self, region: RegionId, provider: Provider) -> Result<RegionLog, WalError> {
        let store = match (provider, self.0.provider()) {
            (Provider::Noop, _) => Arc::new(NoopLog),
            (wanted, found) if wanted == found => self.0.clone(),
            (wanted, found) => return Err(WalError::WrongProvider { region, wanted, found }),
        };
        Ok(RegionLog { region, store, holds: self.1.clone() })
    }

    /// The store of the regions of this provider.
    pub(crate) fn store(&self, provider: Provider) -> Arc<dyn LogStore> {
        if provider == Provider::Noop { Arc::new(NoopLog) } else { self.0.clone() }
    }

    /// Starts a batch of appends.
    pub fn batch(&self) -> BatchWriter<'_> {
        BatchWriter { wal: self, entries: Vec::new(), proposed: BTreeMap::new() }
    }

    /// The regions whose unflushed entries keep the log above its size limit.
    pub fn regions_to_flush(&self) -> Vec<RegionId> {
        self.0.regions_to_flush()
    }

    pub(crate) fn stored_size(&self) -> u64 {
        self.0.stored_size()
    }

    pub(crate) async fn shrink(&self) -> Result<(), WalError> {
        self.0.shrink().await
    }
}

/// Gathers entries of any regions into one append.
#[derive(Debug)]
#[must_use = "nothing is written until `submit`"]
pub struct BatchWriter<'a> {
    wal: &'a Wal,
    entries: Vec<Entry>,
    proposed: BTreeMap<RegionId, (Provider, EntryId)>,
}

impl BatchWriter<'_> {
    /// Buffers one entry. An error leaves the rest of the batch as it was.
    pub fn add_entry(
        &mut self,
        region: RegionId,
        id: EntryId,
        payload: Bytes,
        provider: Provider,
    ) -> Result<(), WalError> {
        if payload.len() > ENTRY_SIZE_MAX {
            return Err(WalError::TooLarge {
                what: "entry",
                size: payload.len(),
                limit: ENTRY_SIZE_MAX,
            });
        }
        let found = match self.proposed.get(&region) {
            Some((earlier, _)) => *earlier,
            None if provider == Provider::Noop => provider,
            None => self.wal.0.provider(),
        };
        if found != provider {
            return Err(WalError::WrongProvider { region, wanted: provider, found });
        }
        self.proposed.insert(region, (provider, id));
        if provider != Provider::Noop {
            self.entries.push(Entry { region, id, payload });
        }
        Ok(())
    }

    /// Appends the batch, and returns each region's last assigned id. After an error the entries
    /// may still replay.
    pub async fn submit(self) -> Result<BTreeMap<RegionId, EntryId>, WalError> {
        let mut ids = match self.entries.is_empty() {
            true => BTreeMap::new(),
            false => self.wal.0.append_batch(self.entries).await?,
        };
        for (region, (_, id)) in self.proposed {
            ids.entry(region).or_insert(id);
        }
        Ok(ids)
    }
}

/// Proof that a region's log is durable up to an id. A watermark cannot be committed without one.
#[derive(Clone, Copy, Debug)]
pub struct Durable(pub(crate) EntryId);

impl Durable {
    /// The id up to which the log is durable.
    pub fn through(self) -> EntryId {
        self.0
    }
}

/// One region's log. [`LogStore`] gives the contract of each operation.
#[derive(Clone)]
pub struct RegionLog {
    region: RegionId,
    store: Arc<dyn LogStore>,
    holds: Option<Arc<Holds>>,
}

impl fmt::Debug for RegionLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RegionLog").field(&self.region).field(&self.provider()).finish()
    }
}

impl RegionLog {
    /// Where the log is kept.
    pub fn provider(&self) -> Provider {
        self.store.provider()
    }

    /// The entries from `from` to the present tail.
    #[boxed]
    pub async fn scan(&self, from: ScanFrom) -> Result<Entries, WalError> {
        self.store.scan(self.region, from).await
    }

    /// The newest id, or 0.
    #[boxed]
    pub async fn last_id(&self) -> Result<EntryId, WalError> {
        self.store.last_id(self.region).await
    }

    /// The durability barrier.
    #[boxed]
    pub async fn wait_durable(&self, id: EntryId) -> Result<Durable, WalError> {
        self.store.wait_durable(self.region, id).await.map(|()| Durable(id))
    }

    /// Permits the deletion of ids up to `id`.
    #[boxed]
    pub async fn obsolete(&self, id: EntryId) -> Result<(), WalError> {
        let let_go =
            |holds: &Arc<Holds>| holds.lock().get(&self.region).copied().unwrap_or_default();
        self.store.obsolete(self.region, self.holds.as_ref().map_or(id, let_go).min(id)).await
    }

    /// Whether its readers have let go of an entry after this one.
    pub(crate) fn is_let_go_after(&self, id: EntryId) -> bool {
        let is_later = |let_go: &EntryId| *let_go > id;
        self.holds.as_ref().is_none_or(|holds| holds.lock().get(&self.region).is_some_and(is_later))
    }

    /// Restores the mark that a crash may have forgotten. `floor` is where replay began, never
    /// where it ended: the replayed entries are still in no data file.
    pub(crate) async fn on_region_opened(&self, floor: EntryId) -> Result<(), WalError> {
        self.obsolete(floor).await
    }

    /// Lets go of a dropped region's entries.
    #[boxed]
    pub async fn release(&self) -> Result<(), WalError> {
        self.store.release_region(self.region).await
    }

    /// Forgets a closed region altogether.
    #[boxed]
    pub async fn obsolete_all(&self) -> Result<(), WalError> {
        self.store.obsolete_all(self.region).await
    }

    /// Unregisters the region, and frees none of its entries.
    #[boxed]
    pub async fn delete_namespace(&self) -> Result<(), WalError> {
        self.store.delete_namespace(self.region).await
    }

    /// Records that the region begins on this store.
    pub(crate) async fn start_history(&self) -> Result<History, WalError> {
        self.store.start_region_history(self.region).await
    }

    /// Fails if this store cannot be the one that produced `history`.
    pub(crate) async fn check_history(&self, history: History) -> Result<(), WalError> {
        self.store.check_region_history(self.region, history).await
    }
}
