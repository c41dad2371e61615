//! The one task that changes the log. Whatever queued up during a commit forms the next, so many
//! writers share one sync.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use crashlab_env::{Bug, CommitError, DynEnv, DynLock, Instant, Probe};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::format::{FRAME_HEAD, Header, Record, SegmentId};
use super::group::{Command, Group, Request};
use super::index::{Index, Position};
use super::segments::{Active, Segments};
use super::{Acknowledge, LocalOptions};
use crate::StoreId;
use crate::files::IoContext;
use crate::wal::WalError;

/// Planted where a sync's result is judged.
pub const RETRY_AFTER_FAILED_SYNC: Bug =
    Bug::new("wal-retry-after-failed-sync", "A failed fsync is repeated, and its success believed");

pub(super) const ACKED_UNSYNCED: Probe = Probe::new("wal-acked-unsynced");
pub(super) const BACKGROUND_SYNC: Probe = Probe::new("wal-background-sync");
pub(super) const WRITE_UNDONE: Probe = Probe::new("wal-write-undone");
pub(super) const STOPPED: Probe = Probe::new("wal-stopped");
pub(super) const ROTATING: Probe = Probe::new("wal-rotating");
pub(super) const EARLY_ROTATION: Probe = Probe::new("wal-early-rotation");

/// Zeros are written ahead only where at least this many such commits would fit in them.
const COMMITS_PER_PREALLOCATION: usize = 8;
/// A segment is first filled only up to this size, so that a log with few entries stays small.
const FIRST_PREALLOCATION: u64 = 64 << 10;
const PURGE_RETRY_DELAY: Duration = Duration::from_secs(1);

pub(super) struct Writer {
    pub(super) env: DynEnv,
    pub(super) options: LocalOptions,
    pub(super) store: StoreId,
    pub(super) segments: Segments,
    pub(super) active: Active,
    pub(super) index: Arc<Mutex<Index>>,
    /// When the oldest unsynced append must be synced.
    pub(super) sync_due: Option<Instant>,
    /// When a purge that has failed is tried again. An idle log would otherwise keep those segments.
    pub(super) purge_due: Option<Instant>,
    /// A buffer of zeros, as long as the largest preallocation.
    pub(super) zeros: Bytes,
    pub(super) lock: DynLock,
}

impl Writer {
    pub(super) async fn run(mut self, mut requests: mpsc::Receiver<Request>) {
        // A crash may have fallen between a rotation and its purge. A failure that stops the log
        // reaches every caller.
        _ = self.purge_if_possible().await;
        let (mut held, mut group) = (None, Group::default());
        let closer = loop {
            let request = match held.take() {
                Some(request) => Some(request),
                None => self.next_request(&mut requests).await,
            };
            let Some(Request { command, reply }) = request else { break None };
            let result = match command {
                Command::Close => break Some(reply),
                Command::Control(record) => self.control(record).await,
                Command::Obsolete(region, id) => {
                    self.index.lock().streams.entry(region).or_default().trim(id);
                    self.purge().await
                }
                Command::Shrink => self.shrink().await,
                Command::Append(_) | Command::Sync => {
                    held = self.gather(&mut group, Request { command, reply }, &mut requests).await;
                    let result = self.commit(&group.frames(&self.env), group.sync).await;
                    group.answer(&result);
                    continue;
                }
            };
            // A caller that has gone needs no answer.
            _ = reply.send(result);
        };
        let result = self.seal().await;
        self.index.lock().stopped.get_or_insert(WalError::Closed);
        drop(self.lock);
        match (closer, result) {
            (Some(reply), result) => _ = reply.send(result),
            (None, Err(error)) => {
                tracing::warn!(%error, "the log was dropped, and its last sync failed")
            }
            (None, Ok(())) => {}
        }
    }

    /// Waits for a request, syncing or purging in the meantime if that falls due.
    async fn next_request(&mut self, requests: &mut mpsc::Receiver<Request>) -> Option<Request> {
        while let Some(due) = self.sync_due.into_iter().chain(self.purge_due).min() {
            // Checked first, so that a steady stream of appends cannot put the sync off.
            if self.env.now() < due {
                tokio::select! {
                    biased;
                    request = requests.recv() => return request,
                    () = self.env.sleep_until(due) => {}
                }
            }
            // A failure that stops the log reaches every later caller.
            if self.sync_due == Some(due) {
                self.env.probe(BACKGROUND_SYNC);
                self.sync_due = None;
                _ = self.commit(&[], true).await;
            } else {
                _ = self.purge_if_possible().await;
            }
        }
        requests.recv().await
    }

    async fn control(&mut self, record: Record) -> Result<(), WalError> {
        let forgets = matches!(record, Record::Forget(_));
        self.commit(&[&[record]], true).await?;
        if forgets {
            // If rot took this record for a torn tail, a region that reuses the id would replay
            // its predecessor's entries. Damage to a finished segment is always refused.
            let written = self.index.lock().written;
            let result = self.rotate(written).await;
            self.stop_if_fatal(result)?;
        }
        Ok(())
    }

    /// Leaves one new, empty segment, unless a region still needs an entry.
    async fn shrink(&mut self) -> Result<(), WalError> {
        self.check_running()?;
        if self.index.lock().holds_entries() {
            return Ok(());
        }
        // The new segment would otherwise be a spare, with its old length.
        self.segments.remove_spares().await?;
        let written = self.index.lock().written;
        if written > self.active.header_len {
            let result = self.rotate(written).await;
            self.stop_if_fatal(result)?;
        }
        self.segments.remove_spares().await
    }

    /// Syncs, and records that sync in the log, so that damage before it cannot pass for a torn
    /// tail.
    async fn seal(&mut self) -> Result<(), WalError> {
        self.commit(&[], true).await?;
        self.commit(&[&[]], true).await?;
        let written = self.index.lock().written;
        if self.active.prepared > written {
            // A closed log has no unused tail, so it opens under either kind of recovery.
            self.cut_and_sync(written).await?;
        }
        Ok(())
    }

    /// Writes `frames`, and syncs if asked to.
    async fn commit(&mut self, frames: &[&[Record]], sync: bool) -> Result<(), WalError> {
        self.check_running()?;
        let result = self.try_commit(frames, sync).await;
        self.stop_if_fatal(result)
    }

    async fn try_commit(&mut self, frames: &[&[Record]], sync: bool) -> Result<(), WalError> {
        let size = frames
            .iter()
            .map(|records| FRAME_HEAD + records.iter().map(Record::size).sum::<usize>())
            .sum();
        let written = self.index.lock().written;
        if size > 0 && written > self.active.header_len {
            let full = written + size as u64 > self.options.segment_size;
            if full || self.env.buggify(EARLY_ROTATION) {
                self.rotate(written).await?;
            }
        }
        let (start, synced) = {
            let index = self.index.lock();
            (index.written, index.synced)
        };
        assert!(synced <= start, "{synced} bytes are synced, and only {start} are written");
        if size == 0 && (!sync || synced == start) {
            return Ok(());
        }

        let segment = self.active.id;
        let mut buffer = Vec::with_capacity(size);
        let mut positions = Vec::with_capacity(frames.len());
        for records in frames {
            let offset = start + buffer.len() as u64;
            segment.put_frame(&mut buffer, offset, synced, records);
            positions.push(Position { segment, offset, len: start + buffer.len() as u64 - offset });
        }
        let end = start + buffer.len() as u64;
        let step = if end < FIRST_PREALLOCATION { FIRST_PREALLOCATION - end } else { u64::MAX };
        let step = step.min(self.zeros.len() as u64);
        let room = self.options.segment_size.saturating_sub(end).min(step);
        let small = (1..=self.zeros.len() / COMMITS_PER_PREALLOCATION).contains(&size);
        if sync && small && end > self.active.prepared && room > 0 {
            self.active.preallocate(&self.env, end, self.zeros.slice(..room as usize)).await;
        }
        let result = match sync {
            true => self.active.file.write_and_sync(start, buffer.into()).await,
            false => self
                .active
                .file
                .write_all_at(start, buffer.into())
                .await
                .map_err(CommitError::Write),
        };
        match result {
            Ok(()) => {}
            Err(CommitError::Sync(error)) => self.judge_sync(Err(error)).await?,
            Err(CommitError::Write(error)) => {
                self.env.probe(WRITE_UNDONE);
                // Synced, or a crash could bring the refused frames back after they were seen
                // to be absent.
                self.cut_and_sync(start).await?;
                return Ok(Err(error).context("write", &self.active.path)?);
            }
        }

        let mut index = self.index.lock();
        for (records, position) in frames.iter().zip(positions) {
            let ascends = records.iter().all(|record| index.apply(record, position));
            assert!(ascends, "the ids of a region's entries ascend");
        }
        index.written = end;
        if sync {
            (index.synced, self.sync_due) = (end, None);
        } else {
            let interval = match self.options.acknowledge {
                Acknowledge::Early { sync_interval } => sync_interval,
                Acknowledge::Durable => Duration::ZERO,
            };
            self.sync_due.get_or_insert(self.env.now() + interval);
            self.env.probe(ACKED_UNSYNCED);
        }
        Ok(())
    }

    /// A failed sync is final: the kernel may have dropped the pages, and a second would succeed.
    async fn judge_sync(&self, mut result: io::Result<()>) -> Result<(), WalError> {
        if result.is_err() && self.env.planted(RETRY_AFTER_FAILED_SYNC) {
            result = self.active.file.sync().await;
        }
        result.context("sync", &self.active.path).map_err(WalError::Stopped)
    }

    /// Makes the active segment durable, and `len` long.
    async fn cut_and_sync(&mut self, len: u64) -> Result<(), WalError> {
        let Active { file, path, .. } = &self.active;
        file.set_len(len).await.context("truncate", path).map_err(WalError::Stopped)?;
        self.judge_sync(file.sync().await).await?;
        (self.index.lock().synced, self.sync_due, self.active.prepared) = (len, None, 0);
        Ok(())
    }

    /// A successor exists only once this segment is durable, so only the newest can be torn.
    async fn rotate(&mut self, len: u64) -> Result<(), WalError> {
        self.env.probe(ROTATING);
        self.cut_and_sync(len).await?;
        let old = self.active.id.number;
        assert_eq!(old, self.index.lock().active, "the index follows the active segment");
        let segment = SegmentId { number: old + 1, salt: self.env.random() as u32 };
        let regions = self.index.lock().region_states();
        let header = Header { store: self.store, segment, previous_len: len, regions };
        self.active = self.segments.create(&header).await?;
        tracing::debug!(path = %self.active.path.display(), "started a segment");
        {
            let mut index = self.index.lock();
            index.sealed.push_back((old, len));
            let start = self.active.header_len;
            (index.active, index.synced, index.written) = (segment.number, start, start);
        }
        self.purge_if_possible().await
    }

    async fn purge_if_possible(&mut self) -> Result<(), WalError> {
        match self.purge().await {
            // It is tried again later, and appends need not wait for that.
            Err(WalError::File(error)) => tracing::warn!(%error, "cannot purge a segment"),
            result => result?,
        }
        Ok(())
    }

    /// Retires the oldest segments for as long as no region needs them.
    async fn purge(&mut self) -> Result<(), WalError> {
        self.purge_due = None;
        self.check_running()?;
        loop {
            let oldest = {
                let index = self.index.lock();
                index.sealed.front().copied().filter(|_| index.pinning_oldest().next().is_none())
            };
            let Some((number, len)) = oldest else { return Ok(()) };
            let result = self.segments.retire(number, len).await;
            self.purge_due = result.is_err().then(|| self.env.now() + PURGE_RETRY_DELAY);
            self.stop_if_fatal(result)?;
            self.index.lock().sealed.pop_front();
        }
    }

    fn check_running(&self) -> Result<(), WalError> {
        self.index.lock().stopped.clone().map_or(Ok(()), Err)
    }

    fn stop_if_fatal(&self, result: Result<(), WalError>) -> Result<(), WalError> {
        if let Err(error @ WalError::Stopped(_)) = &result {
            tracing::error!(%error);
            self.index.lock().stopped = Some(error.clone());
            self.env.probe(STOPPED);
        }
        result
    }
}
