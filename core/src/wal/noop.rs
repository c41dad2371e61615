use std::collections::BTreeMap;

use async_trait::async_trait;
use futures_util::{StreamExt, stream};

use super::{Entries, Entry, History, LogStore, Provider, ScanFrom, WalError};
use crate::{EntryId, RegionId};

/// Stores nothing: reads are empty, and everything else succeeds.
#[derive(Clone, Copy, Debug, Default)]
pub struct NoopLog;

#[async_trait]
impl LogStore for NoopLog {
    fn provider(&self) -> Provider {
        Provider::Noop
    }

    async fn append_batch(
        &self,
        entries: Vec<Entry>,
    ) -> Result<BTreeMap<RegionId, EntryId>, WalError> {
        Ok(entries.iter().map(|entry| (entry.region, entry.id)).collect())
    }

    async fn scan(&self, _: RegionId, _: ScanFrom) -> Result<Entries, WalError> {
        Ok(stream::empty().boxed())
    }

    async fn last_id(&self, _: RegionId) -> Result<EntryId, WalError> {
        Ok(EntryId(0))
    }

    async fn obsolete(&self, _: RegionId, _: EntryId) -> Result<(), WalError> {
        Ok(())
    }

    async fn obsolete_all(&self, _: RegionId) -> Result<(), WalError> {
        Ok(())
    }

    async fn delete_namespace(&self, _: RegionId) -> Result<(), WalError> {
        Ok(())
    }

    async fn wait_durable(&self, _: RegionId, _: EntryId) -> Result<(), WalError> {
        Ok(())
    }

    async fn start_region_history(&self, _: RegionId) -> Result<History, WalError> {
        Ok(History::default())
    }

    async fn check_region_history(&self, _: RegionId, _: History) -> Result<(), WalError> {
        Ok(())
    }
}
