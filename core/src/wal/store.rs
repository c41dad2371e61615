//! What a provider of log storage must do.

use std::collections::BTreeMap;
use std::fmt;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;

use super::WalError;
use crate::{EntryId, RegionId, StoreId};

/// Where a region keeps its log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Provider {
    /// Files on the node's own disk.
    Local,
    /// Immutable objects in an object store.
    Object,
    /// One partition of a Kafka-like broker.
    Broker,
    /// Nowhere: unflushed writes die with the process.
    Noop,
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Local => "local",
            Self::Object => "object store",
            Self::Broker => "broker",
            Self::Noop => "noop",
        })
    }
}

/// One record of a region's log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Whose it is.
    pub region: RegionId,
    /// Its position. On an append this is a proposal, which a store may replace.
    pub id: EntryId,
    /// Opaque to the log.
    pub payload: Bytes,
}

/// Where a scan starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScanFrom {
    /// At this id. If entries from there on have been trimmed, the scan fails.
    Id(EntryId),
    /// At whatever survives.
    Oldest,
}

/// Entries in ascending order. An error ends it.
pub type Entries = BoxStream<'static, Result<Entry, WalError>>;

/// A point in one store's history: how a manifest refers to the log behind it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct History {
    /// The store.
    pub store: StoreId,
    /// Entries up to here are no longer needed from it.
    pub watermark: EntryId,
}

impl History {
    /// Fails unless it is a point of this store, whose log of the region ends at `last`.
    pub(super) fn check(
        self,
        region: RegionId,
        found: StoreId,
        last: EntryId,
    ) -> Result<(), WalError> {
        let Self { store: began_on, watermark } = self;
        if began_on != found {
            Err(WalError::OtherStore { region, began_on, found })
        } else if last < watermark {
            Err(WalError::HistoryShort { region, watermark, last })
        } else {
            Ok(())
        }
    }
}

/// One node's log storage, shared by its regions. Each region has one writer.
#[async_trait]
pub trait LogStore: Send + Sync + 'static {
    /// Which provider this is.
    fn provider(&self) -> Provider;

    /// Appends, and returns each region's last assigned id. After an error, or if the future is
    /// dropped, the entries may or may not be in the log.
    async fn append_batch(
        &self,
        entries: Vec<Entry>,
    ) -> Result<BTreeMap<RegionId, EntryId>, WalError>;

    /// One region's entries, up to its tail at the time of the call.
    async fn scan(&self, region: RegionId, from: ScanFrom) -> Result<Entries, WalError>;

    /// The region's newest id, or 0.
    async fn last_id(&self, region: RegionId) -> Result<EntryId, WalError>;

    /// Permits the deletion of ids up to `id`. A crash may forget it. A store that takes the
    /// proposed ids also refuses any up to there; one that assigns them never goes back anyway.
    async fn obsolete(&self, region: RegionId, id: EntryId) -> Result<(), WalError>;

    /// Durably lets go of a dropped region's entries, where no later open will restore its mark.
    async fn release_region(&self, _region: RegionId) -> Result<(), WalError> {
        Ok(())
    }

    /// Durably forgets a closed region: its entries, its ids and its namespace.
    async fn obsolete_all(&self, region: RegionId) -> Result<(), WalError>;

    /// Durably unregisters a region, and frees none of its entries.
    async fn delete_namespace(&self, region: RegionId) -> Result<(), WalError>;

    /// The durability barrier. Succeeds once every append of the region with an id up to `id`,
    /// acknowledged or abandoned, is durable or certainly absent.
    async fn wait_durable(&self, region: RegionId, id: EntryId) -> Result<(), WalError>;

    /// Becomes the writer of regions that are being opened. Every earlier append of theirs, by any
    /// node, is then durable or certainly absent, and their former writers acknowledge no more.
    async fn claim_regions(&self, regions: &[RegionId]) -> Result<(), WalError> {
        for region in regions {
            self.wait_durable(*region, EntryId::MAX).await?;
        }
        Ok(())
    }

    /// A [`scan`](Self::scan) of each of several distinct regions. They may share one pass over the
    /// log, so read them all at once or drop them.
    async fn scan_regions(
        &self,
        starts: &[(RegionId, ScanFrom)],
    ) -> Vec<Result<Entries, WalError>> {
        let mut scans = Vec::new();
        for (region, from) in starts {
            scans.push(self.scan(*region, *from).await);
        }
        scans
    }

    /// Records that a new region begins on this store, and gives the point where it does.
    async fn start_region_history(&self, region: RegionId) -> Result<History, WalError>;

    /// Fails if this store cannot be the one that produced `history`.
    async fn check_region_history(
        &self,
        region: RegionId,
        history: History,
    ) -> Result<(), WalError>;

    /// The regions whose unflushed entries keep the log above its size limit.
    fn regions_to_flush(&self) -> Vec<RegionId> {
        Vec::new()
    }

    /// How many bytes of entries it stores, needed or not. It is 0 for a store that cannot [`shrink`](Self::shrink).
    fn stored_size(&self) -> u64 {
        0
    }

    /// Gives back all the room that it can, if every entry is obsolete. The next appends may be slower.
    async fn shrink(&self) -> Result<(), WalError> {
        Ok(())
    }

    /// Why the store takes nothing more until it is reopened, if that is so.
    fn stopped(&self) -> Option<WalError> {
        None
    }

    /// Makes every acknowledged append durable, and lets go of what the store holds. Do not use it
    /// afterwards.
    async fn close(&self) -> Result<(), WalError> {
        Ok(())
    }
}
