//! The log's directory: creating, recycling and deleting segment files.
//!
//! A segment gets its name only once its header is durable, so a bad header is always damage.

use std::path::PathBuf;

use bytes::Bytes;
use crashlab_env::{Bug, DynEnv, DynFile, OpenMode, Probe};

use super::format::{Header, SegmentId};
use crate::files::{IoContext, create_fresh, numbered, remove_if_present};
use crate::wal::WalError;

/// Planted where a segment is created.
pub const DIR_SYNC_MISSING: Bug =
    Bug::new("wal-dir-sync-missing", "A new segment's directory is not synced");

pub(super) const STAGED: Probe = Probe::new("wal-segment-staged");
pub(super) const RECYCLED: Probe = Probe::new("wal-segment-recycled");
pub(super) const PREALLOCATED: Probe = Probe::new("wal-segment-preallocated");
pub(super) const PURGED: Probe = Probe::new("wal-segment-purged");

pub(super) const LIVE: &str = "log";
pub(super) const SPARE: &str = "free";
pub(super) const STAGING: &str = "tmp";

/// The segment being appended to.
pub(super) struct Active {
    pub(super) id: SegmentId,
    pub(super) path: PathBuf,
    pub(super) file: DynFile,
    /// Where its frames start.
    pub(super) header_len: u64,
    /// How far it has been filled with zeros, or by its former use.
    pub(super) prepared: u64,
}

impl Active {
    /// Writes `zeros` at `offset`, which lies beyond every frame. `fallocate` would not do: the
    /// first write to each of its blocks still needs a journal commit.
    pub(super) async fn preallocate(&mut self, env: &DynEnv, offset: u64, zeros: Bytes) {
        env.probe(PREALLOCATED);
        self.prepared = offset + zeros.len() as u64;
        if let Err(error) = self.file.write_all_at(offset, zeros).await {
            // Only speed is lost, and the commit may still fit.
            tracing::debug!(%error, "cannot preallocate");
        }
    }
}

pub(super) struct Segments {
    pub(super) env: DynEnv,
    pub(super) dir: PathBuf,
    /// Purged files and their lengths, kept for reuse: overwriting syncs much faster than appending.
    pub(super) spares: Vec<(PathBuf, u64)>,
    pub(super) spares_max: usize,
}

impl Segments {
    pub(super) fn path(&self, number: u64, extension: &str) -> PathBuf {
        self.dir.join(numbered(number, extension))
    }

    /// Until its name is in place a failure leaves the log as it was. After that it stops the log.
    pub(super) async fn create(&mut self, header: &Header) -> Result<Active, WalError> {
        let (fs, id) = (self.env.fs(), header.segment);
        let prepared = self.spares.last().map_or(0, |(_, len)| *len);
        let (file, staging) = match self.spares.pop() {
            Some((spare, _)) => {
                self.env.probe(RECYCLED);
                (fs.open(&spare, OpenMode::Write).await.context("open", &spare)?, spare)
            }
            None => {
                let staging = self.path(id.number, STAGING);
                (create_fresh(fs, &staging).await?, staging)
            }
        };
        let header = header.encode();
        let header_len = header.len() as u64;
        file.write_and_sync(0, header).await.context("write", &staging)?;
        self.env.probe(STAGED);

        let path = self.path(id.number, LIVE);
        fs.rename(&staging, &path).await.context("rename", &staging).map_err(WalError::Stopped)?;
        if !self.env.planted(DIR_SYNC_MISSING) {
            self.sync_dir().await?;
        }
        Ok(Active { id, path, file, header_len, prepared })
    }

    /// Takes the oldest segment out of the log. Each removal is synced before the next, or a crash
    /// could leave a gap.
    pub(super) async fn retire(&mut self, number: u64, len: u64) -> Result<(), WalError> {
        let (fs, path) = (self.env.fs(), self.path(number, LIVE));
        let spare = self.path(number, SPARE);
        // A full disk can refuse the new name, and then needs the space anyway.
        let kept = self.spares.len() < self.spares_max && fs.rename(&path, &spare).await.is_ok();
        if !kept {
            remove_if_present(fs, &path).await?;
        }
        self.env.probe(PURGED);
        self.sync_dir().await?;
        self.spares.extend(kept.then_some((spare, len)));
        Ok(())
    }

    /// A spare that a crash brings back is only a spare again, so nothing is synced.
    pub(super) async fn remove_spares(&mut self) -> Result<(), WalError> {
        while let Some((spare, _)) = self.spares.pop() {
            remove_if_present(self.env.fs(), &spare).await?;
        }
        Ok(())
    }

    pub(super) async fn sync_dir(&self) -> Result<(), WalError> {
        self.env
            .fs()
            .sync_dir(&self.dir)
            .await
            .context("sync", &self.dir)
            .map_err(WalError::Stopped)
    }
}
