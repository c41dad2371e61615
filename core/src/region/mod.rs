//! Regions: single-writer shards, each with a memtable, immutable data files and a manifest, over
//! the node's [`Wal`].
//!
//! ```no_run
//! # async fn example(env: impl crashlab_env::Env) -> Result<(), Box<dyn std::error::Error>> {
//! use std::sync::Arc;
//! use crashlab_core::RegionId;
//! use crashlab_core::region::{Mutation, RegionOptions, Regions};
//! use crashlab_core::wal::local::{LocalLog, LocalOptions};
//! use crashlab_core::wal::{Provider, Wal};
//!
//! let log = LocalLog::open(env.clone(), "wal", LocalOptions::default()).await?;
//! let wal = Wal::new(Arc::new(log));
//! let regions = Regions::open(env, "regions", wal, RegionOptions::default()).await?;
//! let region = regions.open_or_create(RegionId(1), Provider::Local).await?;
//! regions.write(&region, vec![Mutation::put("key", "value")]).await?;
//! region.flush().await?;
//! # Ok(()) }
//! ```

mod directory;
mod error;
mod manifest;
mod open_region;
mod rows;

use std::collections::BTreeMap;
use std::fmt;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crashlab_env::{Env, Fs, Probe};
use parking_lot::Mutex;
use tokio::sync::{Mutex as Turn, OwnedMutexGuard};

pub use directory::MANIFEST_RENAMED_UNSYNCED;
pub use error::RegionError;
pub use open_region::{BARRIER_SKIPPED, MARK_COVERS_UNAPPLIED_WRITE, Region, Snapshot};
pub use rows::{Mutation, Transaction};

use crate::files::{Doing, ensure_dir, names_in, unless};
use crate::wal::{History, Provider, RegionLog, Wal, WalError};
use crate::{EntryId, RegionId};
use directory::RegionDir;
use manifest::Manifest;

const TOMBSTONED: Probe = Probe::new("region-tombstoned");
const DROP_RESUMED: Probe = Probe::new("region-drop-resumed");

/// The probes of regions.
pub const PROBES: &[Probe] = &[
    DROP_RESUMED,
    TOMBSTONED,
    directory::MANIFEST_RENAMED,
    directory::ORPHAN_REMOVED,
    open_region::APPLY_DELAYED,
    open_region::COMMITTED,
    open_region::DATA_WRITTEN,
    open_region::FROZEN_DURING_WRITE,
    open_region::IN_DOUBT,
    open_region::REPLAYED,
];

/// The settings of [`Regions`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RegionOptions {
    /// A region is due for a flush once it has taken this many bytes. 64 MiB by default.
    pub memtable_size: usize,
    /// Open a region whose log has lost its history, and with it any unflushed writes, with a
    /// warning. Off by default.
    pub accept_missing_history: bool,
}

impl Default for RegionOptions {
    fn default() -> Self {
        Self { memtable_size: 64 << 20, accept_missing_history: false }
    }
}

/// Opening, closing and dropping one region take turns.
type Slot<E> = Arc<Turn<Option<Arc<Region<E>>>>>;

/// One node's regions, in one directory, which it locks.
pub struct Regions<E: Env> {
    env: E,
    dir: PathBuf,
    wal: Wal,
    options: RegionOptions,
    slots: Mutex<BTreeMap<RegionId, Slot<E>>>,
    histories_missed: AtomicU64,
    _lock: <E::Fs as Fs>::Lock,
}

impl<E: Env> fmt::Debug for Regions<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Regions").field("dir", &self.dir).finish_non_exhaustive()
    }
}

impl<E: Env> Regions<E> {
    /// Takes over `dir`, whose parent must exist. No region is open yet; open each of
    /// [`list`](Self::list), since one left unopened can keep the log from being purged.
    pub async fn open(
        env: E,
        dir: impl Into<PathBuf>,
        wal: Wal,
        options: RegionOptions,
    ) -> Result<Self, RegionError> {
        let dir = dir.into();
        ensure_dir(env.fs(), &dir).await?;
        let path = dir.join("LOCK");
        let lock = unless(ErrorKind::WouldBlock, env.fs().lock(&path).await.doing("lock", &path))?;
        let _lock = lock.ok_or_else(|| RegionError::Locked(dir.clone()))?;
        Ok(Self {
            env,
            dir,
            wal,
            options,
            slots: Mutex::default(),
            histories_missed: AtomicU64::new(0),
            _lock,
        })
    }

    /// The regions with a directory, those half created or half dropped included.
    pub async fn list(&self) -> Result<Vec<RegionId>, RegionError> {
        let names = names_in(self.env.fs(), &self.dir).await?;
        let mut ids: Vec<RegionId> =
            names.iter().filter_map(|name| name.parse().ok().map(RegionId)).collect();
        ids.sort_unstable();
        Ok(ids)
    }

    /// The region, if it exists. One that is open and usable is returned as it is; otherwise it is
    /// replayed, and every entry that it then shows is durable.
    pub async fn open_region(
        &self,
        id: RegionId,
        provider: Provider,
    ) -> Result<Option<Arc<Region<E>>>, RegionError> {
        self.open_in(&mut *self.slot(id).await, id, provider).await
    }

    /// As [`open_region`](Self::open_region), creating an empty region if there is none.
    pub async fn open_or_create(
        &self,
        id: RegionId,
        provider: Provider,
    ) -> Result<Arc<Region<E>>, RegionError> {
        let mut slot = self.slot(id).await;
        if let Some(region) = self.open_in(&mut slot, id, provider).await? {
            return Ok(region);
        }
        let (dir, log) = (self.region_dir(id), self.wal.region(id, provider)?);
        dir.create().await?;
        let history = log.start_history().await?;
        let manifest = Manifest {
            region: id,
            provider,
            dropped: false,
            history,
            next_sequence: 1,
            files: vec![],
        };
        dir.commit(&manifest).await?;
        Ok(slot.insert(Arc::new(Region::replay(dir, log, manifest).await?)).clone())
    }

    /// Closes a region without flushing it. Its handles refuse everything from then on.
    pub async fn close_region(&self, id: RegionId) {
        close(&mut *self.slot(id).await).await;
    }

    /// Deletes a region and its log, if it exists. After an error it is whole or gone, which the
    /// next open shows.
    pub async fn drop_region(&self, id: RegionId) -> Result<(), RegionError> {
        let mut slot = self.slot(id).await;
        close(&mut slot).await;
        let dir = self.region_dir(id);
        let Some(manifest) = dir.load().await? else { return Ok(()) };
        let log = self.wal.region(id, manifest.provider)?;
        dir.commit(&Manifest { dropped: true, ..manifest }).await?;
        self.env.probe(TOMBSTONED);
        finish_drop(&dir, &log).await
    }

    /// Logs and applies one transaction, and returns its entry's id.
    ///
    /// After a [`RegionError::Wal`] the outcome is unknown, and the region takes no write or flush
    /// until it has been opened again.
    pub async fn write(
        &self,
        region: &Region<E>,
        mutations: Vec<Mutation>,
    ) -> Result<EntryId, RegionError> {
        let ids = self.write_batch(vec![(region, mutations)]).await?;
        Ok(ids.into_values().next().unwrap_or_default())
    }

    /// As [`write`](Self::write), for one transaction in each of several regions, in one append.
    pub async fn write_batch(
        &self,
        mut writes: Vec<(&Region<E>, Vec<Mutation>)>,
    ) -> Result<BTreeMap<RegionId, EntryId>, RegionError> {
        writes.sort_by_key(|(region, _)| region.id());
        let repeated =
            writes.windows(2).find(|pair| pair[0].0.id() == pair[1].0.id()).map(|pair| &pair[0]);
        let foreign =
            || writes.iter().find(|(region, _)| region.dir.path.parent() != Some(&self.dir));
        if let Some((region, _)) = repeated.or_else(foreign) {
            return Err(RegionError::BadBatch(region.id()));
        }
        Region::write_batch(&self.wal, writes).await
    }

    /// The open regions whose memtable is full, or that keep the log above its size limit. Flush
    /// them from time to time.
    pub fn due_for_flush(&self) -> Vec<Arc<Region<E>>> {
        let pinning = self.wal.regions_to_flush();
        let slots = self.slots.lock();
        let open = slots.values().filter_map(|slot| slot.try_lock().ok()?.clone());
        open.filter(|r| {
            pinning.contains(&r.id()) || r.unflushed_size() >= self.options.memtable_size
        })
        .collect()
    }

    /// How often [`RegionOptions::accept_missing_history`] has let a region open.
    pub fn histories_missed(&self) -> u64 {
        self.histories_missed.load(Ordering::Relaxed)
    }

    async fn slot(&self, id: RegionId) -> OwnedMutexGuard<Option<Arc<Region<E>>>> {
        let slot = self.slots.lock().entry(id).or_default().clone();
        slot.lock_owned().await
    }

    fn region_dir(&self, region: RegionId) -> RegionDir<E> {
        RegionDir { env: self.env.clone(), region, path: self.dir.join(region.to_string()) }
    }

    async fn open_in(
        &self,
        slot: &mut Option<Arc<Region<E>>>,
        id: RegionId,
        provider: Provider,
    ) -> Result<Option<Arc<Region<E>>>, RegionError> {
        let agree = |wanted: Provider| match wanted == provider {
            true => Ok(()),
            false => Err(WalError::WrongProvider { region: id, wanted, found: provider }),
        };
        if let Some(region) = slot.as_ref().filter(|region| region.is_usable()) {
            agree(region.log.provider())?;
            return Ok(Some(region.clone()));
        }
        close(slot).await;
        let dir = self.region_dir(id);
        let Some(mut manifest) = dir.load().await? else { return Ok(None) };
        let log = self.wal.region(id, manifest.provider)?;
        if manifest.dropped {
            self.env.probe(DROP_RESUMED);
            return finish_drop(&dir, &log).await.map(|()| None);
        }
        agree(manifest.provider)?;
        // Settles appends that were abandoned, and makes what replay will show durable.
        log.wait_durable(EntryId::MAX).await?;
        match log.check_history(manifest.history).await {
            Err(error @ (WalError::OtherStore { .. } | WalError::HistoryShort { .. }))
                if self.options.accept_missing_history =>
            {
                tracing::warn!(%error, "opening a region without its log's history");
                self.histories_missed.fetch_add(1, Ordering::Relaxed);
                manifest.history = adopt_store(&log, manifest.history).await?;
                dir.commit(&manifest).await?;
            }
            checked => checked?,
        }
        Ok(Some(slot.insert(Arc::new(Region::replay(dir, log, manifest).await?)).clone()))
    }
}

/// Starts a region's history again on this store, above every id that either has seen.
async fn adopt_store(log: &RegionLog, old: History) -> Result<History, WalError> {
    log.obsolete(old.watermark).await?;
    log.start_history().await
}

async fn close<E: Env>(slot: &mut Option<Arc<Region<E>>>) {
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
