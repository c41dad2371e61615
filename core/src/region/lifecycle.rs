//! Creating, opening, closing and dropping regions.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crashlab_env::{Bug, DynEnv, Limit, Probe};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::sync::OwnedMutexGuard;

use super::home::{Files, OpenHome};
use super::manifest::Manifest;
use super::{Region, RegionError, RegionOptions};
use crate::RegionId;
use crate::wal::{Entries, History, Provider, RegionLog, ScanFrom, Wal, WalError};

/// Planted where a region opens.
pub const HISTORY_CHECK_SKIPPED: Bug =
    Bug::new("wal-history-check-skipped", "A region opens on a wiped log store");

pub(super) const TOMBSTONED: Probe = Probe::new("region-tombstoned");
pub(super) const DROP_RESUMED: Probe = Probe::new("region-drop-resumed");

/// How many manifests are loaded at once.
const LOADS_MAX: Limit = Limit::new("region-loads", 32, 1);

/// The region, while it is open.
pub(super) type Slot = Option<Arc<Region>>;
pub(super) type Opened = Result<Slot, RegionError>;

/// What a node's regions have in common.
pub(super) struct Shared {
    pub(super) env: DynEnv,
    pub(super) home: Arc<OpenHome>,
    pub(super) wal: Wal,
    pub(super) options: RegionOptions,
    pub(super) histories_missed: AtomicU64,
}

/// One region's turn to change.
pub(super) struct Lifecycle {
    pub(super) shared: Arc<Shared>,
    pub(super) id: RegionId,
    pub(super) slot: OwnedMutexGuard<Slot>,
}

/// What an open finds before it turns to the log.
enum Found {
    Open(Arc<Region>),
    Absent(Files),
    Closed(Files, RegionLog, Manifest),
}

impl Lifecycle {
    fn files(&self) -> Files {
        Files::new(&self.shared.env, self.id, self.shared.home.clone())
    }

    async fn find(&mut self, provider: Provider) -> Result<Found, RegionError> {
        let (id, shared) = (self.id, &self.shared);
        let agree = |wanted: Provider| match wanted == provider {
            true => Ok(()),
            false => Err(WalError::WrongProvider { region: id, wanted, found: provider }),
        };
        if let Some(region) = self.slot.as_ref().filter(|region| region.is_usable()) {
            agree(region.log.provider())?;
            return Ok(Found::Open(region.clone()));
        }
        close(&mut self.slot).await;
        let files = self.files();
        let Some(manifest) = files.load().await? else { return Ok(Found::Absent(files)) };
        if manifest.dropped {
            shared.env.probe(DROP_RESUMED);
            return self.finish_drop(&files, Some(manifest)).await.map(|()| Found::Absent(files));
        }
        agree(manifest.provider)?;
        Ok(Found::Closed(files, shared.wal.region(id, provider)?, manifest))
    }

    /// The log must have been claimed.
    async fn check_history(
        &self,
        files: &Files,
        log: &RegionLog,
        manifest: &mut Manifest,
    ) -> Result<(), RegionError> {
        let Shared { env, options, histories_missed, .. } = &*self.shared;
        match log.check_history(manifest.history).await {
            Err(_) if env.planted(HISTORY_CHECK_SKIPPED) => Ok(()),
            Err(error @ (WalError::OtherStore { .. } | WalError::HistoryShort { .. }))
                if options.accept_missing_history =>
            {
                tracing::warn!(%error, "opening a region without its log's history");
                histories_missed.fetch_add(1, Ordering::Relaxed);
                manifest.history = adopt_store(log, manifest.history).await?;
                files.commit(manifest).await
            }
            checked => Ok(checked?),
        }
    }

    async fn replay(
        &mut self,
        files: Files,
        log: RegionLog,
        manifest: Manifest,
        entries: Entries,
    ) -> Result<Arc<Region>, RegionError> {
        Ok(self.slot.insert(Arc::new(Region::replay(files, log, manifest, entries).await?)).clone())
    }

    /// Opens regions of one node, with one claim and one pass over the log for all.
    pub(super) async fn open_all(mut lives: Vec<Self>, provider: Provider) -> Vec<Opened> {
        let loads = lives.first().map_or(1, |life| life.shared.env.limit(LOADS_MAX));
        let finds: Vec<_> = lives.iter_mut().map(|life| life.find(provider)).collect();
        let found = stream::iter(finds).buffered(loads).collect().await;
        Self::finish_opening(&mut lives, found, provider).await
    }

    async fn finish_opening(
        lives: &mut [Self],
        mut found: Vec<Result<Found, RegionError>>,
        provider: Provider,
    ) -> Vec<Opened> {
        let closed = |found: &Result<Found, RegionError>| match found {
            Ok(Found::Closed(files, _, manifest)) => {
                Some((files.region, ScanFrom::Id(manifest.history.watermark.next())))
            }
            _ => None,
        };
        let ids: Vec<RegionId> = found.iter().filter_map(closed).map(|(id, _)| id).collect();
        let mut scans = Vec::new().into_iter();
        if let Some(life) = lives.first().filter(|_| !ids.is_empty()) {
            let store = life.shared.wal.store(provider);
            let claimed = store.claim_regions(&ids).await;
            for (life, found) in lives.iter().zip(&mut found) {
                let Ok(Found::Closed(files, log, manifest)) = found else { continue };
                let checked = async {
                    claimed.clone()?;
                    life.check_history(files, log, manifest).await
                };
                if let Err(error) = checked.await {
                    *found = Err(error);
                }
            }
            let starts: Vec<_> = found.iter().filter_map(closed).collect();
            scans = store.scan_regions(&starts).await.into_iter();
        }
        let mut replays = Vec::new();
        for (life, found) in lives.iter_mut().zip(found) {
            let scan = closed(&found).and_then(|_| scans.next()).unwrap_or(Err(WalError::Closed));
            replays.push(async move {
                Ok(match found? {
                    Found::Open(region) => Some(region),
                    Found::Absent(_) => None,
                    Found::Closed(files, log, manifest) => {
                        Some(life.replay(files, log, manifest, scan?).await?)
                    }
                })
            });
        }
        join_all(replays).await
    }

    pub(super) async fn open_or_create(
        mut self,
        provider: Provider,
    ) -> Result<Arc<Region>, RegionError> {
        let region = self.id;
        let files = match self.find(provider).await? {
            Found::Absent(files) => files,
            found => {
                let opened =
                    Self::finish_opening(&mut [self], vec![Ok(found)], provider).await.pop();
                return opened.transpose()?.flatten().ok_or(RegionError::NeedsReopen(region));
            }
        };
        let log = self.shared.wal.region(region, provider)?;
        files.create().await?;
        let history = log.start_history().await?;
        let manifest =
            Manifest { region, provider, dropped: false, history, next_sequence: 1, files: vec![] };
        files.commit(&manifest).await?;
        self.replay(files, log, manifest, stream::empty().boxed()).await
    }

    pub(super) async fn drop_region(mut self) -> Result<(), RegionError> {
        close(&mut self.slot).await;
        let files = self.files();
        let Some(manifest) = files.load().await? else {
            // A create that was cut short may have left a directory and a namespace.
            return self.finish_drop(&files, None).await;
        };
        self.shared.wal.region(self.id, manifest.provider)?;
        let tombstone = Manifest { dropped: true, ..manifest };
        files.commit(&tombstone).await?;
        self.shared.env.probe(TOMBSTONED);
        self.finish_drop(&files, Some(tombstone)).await
    }

    /// The log goes before the tombstone does, or a region that reuses the id could replay it.
    async fn finish_drop(
        &self,
        files: &Files,
        tombstone: Option<Manifest>,
    ) -> Result<(), RegionError> {
        let wal = &self.shared.wal;
        let provider = tombstone.as_ref().map_or(wal.provider(), |manifest| manifest.provider);
        let log = wal.region(self.id, provider)?;
        if let Some(objects) = files.in_objects() {
            // Another node may have finished this drop and created the region again. If the
            // manifest is still ours after the claim, any such node's entries come after it.
            wal.store(provider).claim_regions(&[self.id]).await?;
            objects.commit(tombstone.as_ref()).await?;
        }
        log.release().await?;
        log.obsolete_all().await?;
        files.erase().await
    }
}

/// Starts a region's history again on this store. Where ids are the region's own, that is above
/// every one that either has seen.
async fn adopt_store(log: &RegionLog, old: History) -> Result<History, WalError> {
    log.obsolete(old.watermark).await?;
    log.start_history().await
}

pub(super) async fn close(slot: &mut Slot) {
    if let Some(region) = slot {
        region.close().await;
    }
    *slot = None;
}
