//! Creating, opening, closing and dropping one region.

use std::any::Any;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crashlab_env::{Env, Probe};
use tokio::sync::OwnedMutexGuard;

use super::directory::RegionDir;
use super::manifest::Manifest;
use super::{Region, RegionError, RegionOptions};
use crate::wal::{History, Provider, RegionLog, Wal, WalError};
use crate::{EntryId, RegionId};

pub(super) const TOMBSTONED: Probe = Probe::new("region-tombstoned");
pub(super) const DROP_RESUMED: Probe = Probe::new("region-drop-resumed");

/// The region, while it is open.
pub(super) type Slot<E> = Option<Arc<Region<E>>>;

/// What a node's regions have in common.
pub(super) struct Shared<E> {
    pub(super) env: E,
    pub(super) dir: PathBuf,
    pub(super) wal: Wal,
    pub(super) options: RegionOptions,
    pub(super) histories_missed: AtomicU64,
    pub(super) lock: Arc<dyn Any + Send + Sync>,
}

/// One region's turn to change.
pub(super) struct Lifecycle<E> {
    pub(super) shared: Arc<Shared<E>>,
    pub(super) id: RegionId,
    pub(super) slot: OwnedMutexGuard<Slot<E>>,
}

impl<E: Env> Lifecycle<E> {
    fn dir(&self) -> RegionDir<E> {
        let Shared { env, dir, lock, .. } = &*self.shared;
        RegionDir {
            env: env.clone(),
            region: self.id,
            path: dir.join(self.id.to_string()),
            lock: lock.clone(),
        }
    }

    pub(super) async fn open(&mut self, provider: Provider) -> Result<Slot<E>, RegionError> {
        let (id, shared) = (self.id, &self.shared);
        let agree = |wanted: Provider| match wanted == provider {
            true => Ok(()),
            false => Err(WalError::WrongProvider { region: id, wanted, found: provider }),
        };
        if let Some(region) = self.slot.as_ref().filter(|region| region.is_usable()) {
            agree(region.log.provider())?;
            return Ok(Some(region.clone()));
        }
        close(&mut self.slot).await;
        let dir = self.dir();
        let Some(mut manifest) = dir.load().await? else { return Ok(None) };
        let log = shared.wal.region(id, manifest.provider)?;
        if manifest.dropped {
            shared.env.probe(DROP_RESUMED);
            return finish_drop(&dir, &log).await.map(|()| None);
        }
        agree(manifest.provider)?;
        // Settles appends that were abandoned, and makes what replay will show durable.
        log.wait_durable(EntryId::MAX).await?;
        match log.check_history(manifest.history).await {
            Err(error @ (WalError::OtherStore { .. } | WalError::HistoryShort { .. }))
                if shared.options.accept_missing_history =>
            {
                tracing::warn!(%error, "opening a region without its log's history");
                shared.histories_missed.fetch_add(1, Ordering::Relaxed);
                manifest.history = adopt_store(&log, manifest.history).await?;
                dir.commit(&manifest).await?;
            }
            checked => checked?,
        }
        Ok(Some(self.slot.insert(Arc::new(Region::replay(dir, log, manifest).await?)).clone()))
    }

    pub(super) async fn open_or_create(
        mut self,
        provider: Provider,
    ) -> Result<Arc<Region<E>>, RegionError> {
        if let Some(region) = self.open(provider).await? {
            return Ok(region);
        }
        let (region, dir, log) = (self.id, self.dir(), self.shared.wal.region(self.id, provider)?);
        dir.create().await?;
        let history = log.start_history().await?;
        let manifest =
            Manifest { region, provider, dropped: false, history, next_sequence: 1, files: vec![] };
        dir.commit(&manifest).await?;
        Ok(self.slot.insert(Arc::new(Region::replay(dir, log, manifest).await?)).clone())
    }

    pub(super) async fn drop_region(mut self) -> Result<(), RegionError> {
        close(&mut self.slot).await;
        let (dir, wal) = (self.dir(), &self.shared.wal);
        let Some(manifest) = dir.load().await? else {
            // A create that was cut short may have left a directory and a namespace.
            return finish_drop(&dir, &wal.region(self.id, wal.provider())?).await;
        };
        let log = wal.region(self.id, manifest.provider)?;
        dir.commit(&Manifest { dropped: true, ..manifest }).await?;
        self.shared.env.probe(TOMBSTONED);
        finish_drop(&dir, &log).await
    }
}

/// Starts a region's history again on this store, above every id that either has seen.
async fn adopt_store(log: &RegionLog, old: History) -> Result<History, WalError> {
    log.obsolete(old.watermark).await?;
    log.start_history().await
}

pub(super) async fn close<E: Env>(slot: &mut Slot<E>) {
    if let Some(region) = slot {
        region.close().await;
    }
    *slot = None;
}

/// The log goes before the tombstone does, or a region that reuses the id could replay it.
async fn finish_drop<E: Env>(dir: &RegionDir<E>, log: &RegionLog) -> Result<(), RegionError> {
    log.release().await?;
    log.obsolete_all().await?;
    Ok(dir.erase().await?)
}
