//! The Local provider: every region's entries in one sequence of segment files.

mod format;
mod group;
mod index;
mod recovery;
mod scan;
mod segments;
mod writer;

use std::collections::BTreeMap;
use std::fmt;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use crashlab_env::{DynEnv, Probe};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

pub use format::NO_CHECKSUM;
pub use group::ACK_BEFORE_SYNC;
pub use recovery::APPEND_AFTER_TORN_TAIL;
pub use segments::DIR_SYNC_MISSING;
pub use writer::RETRY_AFTER_FAILED_SYNC;

use super::{Entries, Entry, History, LogStore, Provider, ScanFrom, WalError};
use crate::boxed;
use crate::files::{IoContext, ensure_dir, ignore_kind};
use crate::{EntryId, RegionId, StoreId};
use format::Record;
use group::{Command, Request};
use index::Index;
use recovery::{Recovered, recover};
use scan::Scan;
use segments::Segments;
use writer::Writer;

const BARRIER_QUEUED: Probe = Probe::new("wal-barrier-queued");
const OVER_LIMIT: Probe = Probe::new("wal-over-size-limit");

/// The probes of this provider.
pub const PROBES: &[Probe] = &[
    BARRIER_QUEUED,
    OVER_LIMIT,
    group::CUT_SHORT,
    group::GROUPED,
    recovery::FRAME_BEHIND_TEAR,
    recovery::TAIL_CUT,
    recovery::TAIL_REWRITTEN,
    segments::PREALLOCATED,
    segments::PURGED,
    segments::RECYCLED,
    segments::STAGED,
    writer::ACKED_UNSYNCED,
    writer::BACKGROUND_SYNC,
    writer::EARLY_ROTATION,
    writer::ROTATING,
    writer::STOPPED,
    writer::WRITE_UNDONE,
];

/// The most bytes in one append.
pub(crate) const BATCH_SIZE_MAX: usize = 256 << 20;

/// When an append returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Acknowledge {
    /// Once it is synced.
    Durable,
    /// Once it is written. It is durable after [`LogStore::wait_durable`], or the next background
    /// sync.
    Early {
        /// How long an append may stay unsynced; 5 s is usual.
        sync_interval: Duration,
    },
}

/// What recovery makes of a bad frame at the end of the newest segment. Damage anywhere else, or
/// below a sync that the log records, is always refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Recovery {
    /// Takes it for a write torn by a crash, and cuts it off.
    TolerateTail,
    /// Refuses to open. Files are then neither recycled nor preallocated, since what lies beyond
    /// the last frame would look the same.
    Absolute,
}

/// The settings of a [`LocalLog`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LocalOptions {
    /// When an append returns. [`Acknowledge::Durable`] by default.
    pub acknowledge: Acknowledge,
    /// [`Recovery::TolerateTail`] by default.
    pub recovery: Recovery,
    /// A segment that holds a frame is finished rather than grown past this. 128 MiB by default.
    pub segment_size: u64,
    /// Above this size the log asks regions to flush. 1 GiB by default.
    pub size_limit: u64,
    /// How many purged files are kept for reuse. 2 by default.
    pub spare_segments: usize,
    /// The most zeros that are written ahead of small commits, which then sync faster because the
    /// file's blocks and length stay as they are. 1 MiB by default, and at most 64 MiB.
    pub preallocate: u64,
    /// How many requests may wait for the writer, from 1 to 1,048,576. 1,024 by default.
    pub queue_depth: usize,
}

impl Default for LocalOptions {
    fn default() -> Self {
        Self {
            acknowledge: Acknowledge::Durable,
            recovery: Recovery::TolerateTail,
            segment_size: 128 << 20,
            size_limit: 1 << 30,
            spare_segments: 2,
            preallocate: 1 << 20,
            queue_depth: 1024,
        }
    }
}

/// A log in one directory, which it locks. Ids are the regions' own, without gaps, and a batch is
/// atomic.
pub struct LocalLog {
    env: DynEnv,
    dir: PathBuf,
    store: StoreId,
    size_limit: u64,
    index: Arc<Mutex<Index>>,
    requests: mpsc::Sender<Request>,
}

impl fmt::Debug for LocalLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LocalLog").field("dir", &self.dir).finish_non_exhaustive()
    }
}

impl LocalLog {
    /// Opens or creates the log in `dir`, whose parent must exist. Everything that it then holds
    /// is durable.
    ///
    /// Let this finish: a call that it has begun could otherwise land after the lock is released.
    pub fn open(
        env: impl Into<DynEnv>,
        dir: impl Into<PathBuf>,
        options: LocalOptions,
    ) -> BoxFuture<'static, Result<Self, WalError>> {
        Self::start(env.into(), dir.into(), options)
    }

    #[boxed]
    async fn start(env: DynEnv, dir: PathBuf, mut options: LocalOptions) -> Result<Self, WalError> {
        if !(1..=1 << 20).contains(&options.queue_depth) {
            return Err(WalError::Options("queue_depth must be from 1 to 1048576"));
        }
        if options.preallocate > 64 << 20 {
            return Err(WalError::Options("preallocate must be at most 64 MiB"));
        }
        ensure_dir(env.fs(), &dir).await?;
        let lock_path = dir.join("LOCK");
        let lock = ignore_kind(
            ErrorKind::WouldBlock,
            env.fs().lock(&lock_path).await.context("lock", &lock_path),
        )?;
        let lock = lock.ok_or_else(|| WalError::Locked(dir.clone()))?;

        if options.recovery == Recovery::Absolute {
            (options.spare_segments, options.preallocate) = (0, 0);
        }
        let spares_max = options.spare_segments;
        let mut segments =
            Segments { env: env.clone(), dir: dir.clone(), spares: Vec::new(), spares_max };
        let Recovered { store, index, active } = recover(&mut segments, options.recovery).await?;
        let (index, size_limit) = (Arc::new(Mutex::new(index)), options.size_limit);
        let (requests, queue) = mpsc::channel(options.queue_depth);
        let writer = Writer {
            env: env.clone(),
            zeros: vec![0; options.preallocate as usize].into(),
            options,
            store,
            segments,
            active,
            index: index.clone(),
            sync_due: None,
            purge_due: None,
            lock,
        };
        // It ends by itself, and never in the middle of a commit.
        env.spawn(writer.run(queue)).detach();
        Ok(Self { env, dir, store, size_limit, index, requests })
    }

    /// The registered regions.
    pub fn namespaces(&self) -> Vec<RegionId> {
        self.index.lock().namespaces()
    }

    async fn ask(&self, command: Command) -> Result<(), WalError> {
        let (reply, answer) = oneshot::channel();
        self.requests.send(Request { command, reply }).await.map_err(|_| WalError::Closed)?;
        answer.await.map_err(|_| WalError::Closed)?
    }
}

#[async_trait]
impl LogStore for LocalLog {
    fn provider(&self) -> Provider {
        Provider::Local
    }

    async fn append_batch(
        &self,
        entries: Vec<Entry>,
    ) -> Result<BTreeMap<RegionId, EntryId>, WalError> {
        let mut ids = BTreeMap::new();
        ids.extend(entries.iter().map(|entry| (entry.region, entry.id)));
        let records: Vec<Record> = entries.into_iter().map(Record::Entry).collect();
        match records.iter().map(Record::size).sum() {
            0 => {}
            size @ BATCH_SIZE_MAX.. => {
                return Err(WalError::TooLarge { what: "batch", size, limit: BATCH_SIZE_MAX });
            }
            _ => self.ask(Command::Append(records)).await?,
        }
        Ok(ids)
    }

    async fn scan(&self, region: RegionId, from: ScanFrom) -> Result<Entries, WalError> {
        let bounds =
            self.index.lock().streams.get(&region).map(|stream| (stream.floor(), stream.last));
        let (floor, last) = bounds.unwrap_or_default();
        let next = match from {
            ScanFrom::Id(id) => id.max(EntryId(1)),
            ScanFrom::Oldest => floor.next(),
        };
        let (env, dir, index) = (self.env.clone(), self.dir.clone(), self.index.clone());
        let scan = Scan { env, dir, index, region, next, last };
        scan.window()?;
        Ok(scan.into_stream())
    }

    async fn last_id(&self, region: RegionId) -> Result<EntryId, WalError> {
        Ok(self.index.lock().last(region))
    }

    async fn obsolete(&self, region: RegionId, id: EntryId) -> Result<(), WalError> {
        self.ask(Command::Obsolete(region, id)).await
    }

    async fn obsolete_all(&self, region: RegionId) -> Result<(), WalError> {
        self.ask(Command::Control(Record::Forget(region))).await
    }

    async fn delete_namespace(&self, region: RegionId) -> Result<(), WalError> {
        self.ask(Command::Control(Record::Unregister(region))).await
    }

    async fn wait_durable(&self, region: RegionId, id: EntryId) -> Result<(), WalError> {
        if self.index.lock().is_durable(region, id) {
            return Ok(());
        }
        self.env.probe(BARRIER_QUEUED);
        self.ask(Command::Sync).await
    }

    async fn start_region_history(&self, region: RegionId) -> Result<History, WalError> {
        // Entries that a former region of this id left are below the new one's watermark.
        let watermark = self.index.lock().last(region);
        self.ask(Command::Control(Record::Register(region, watermark))).await?;
        Ok(History { store: self.store, watermark })
    }

    async fn check_region_history(
        &self,
        region: RegionId,
        history: History,
    ) -> Result<(), WalError> {
        history.check(region, self.store, self.index.lock().last(region))
    }

    fn stored_size(&self) -> u64 {
        self.index.lock().size()
    }

    async fn shrink(&self) -> Result<(), WalError> {
        self.ask(Command::Shrink).await
    }

    fn stopped(&self) -> Option<WalError> {
        self.index.lock().stopped.clone()
    }

    /// Syncs and unlocks the directory. Dropping the log does the same in the background.
    async fn close(&self) -> Result<(), WalError> {
        self.ask(Command::Close).await
    }

    fn regions_to_flush(&self) -> Vec<RegionId> {
        let index = self.index.lock();
        if index.size() <= self.size_limit {
            return Vec::new();
        }
        self.env.probe(OVER_LIMIT);
        index.pinning_oldest().collect()
    }
}
