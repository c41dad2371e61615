//! Appends events to files, and rotates, seals and uploads those.

use std::io::ErrorKind;
use std::path::PathBuf;

use crashlab_env::{Bug, DynEnv, DynFile, DynLock, ObjectKey, Probe, Task};

use super::frame::{Frames, Unsalted};
use super::meters::Meters;
use super::names::{check_field, uuid};
use super::pages::PageBuffer;
use super::{
    Changefeed, Event, FileName, LogKind, RedoError, RedoOptions, Storage, leftovers, record,
};
use crate::files::{IoContext, create_fresh, ensure_dir, ignore_kind, remove_if_present};
use crate::store::{Objects, RetryingStore};
use crate::{FileError, Ts};

/// Planted in the flush.
pub const ROTATE_ERROR_SWALLOWED: Bug = Bug::new(
    "redo-rotate-error-swallowed",
    "Flush reports success when the rotation and upload inside it failed",
);
/// Planted in the flush.
pub const DIR_SYNC_MISSING: Bug = Bug::new(
    "redo-dir-sync-missing",
    "Local mode does not sync the directory after creating the open file",
);
/// Planted where a file is sealed.
pub const SEALED_NAME_TOO_LOW: Bug = Bug::new(
    "redo-sealed-name-too-low",
    "A sealed file keeps its first ts in its name, so collection takes it early",
);

pub(super) const ROTATED: Probe = Probe::new("redo-file-full");
pub(super) const OVERFLOWED: Probe = Probe::new("redo-buffer-overflowed");
pub(super) const RENAMED: Probe = Probe::new("redo-file-renamed");
pub(super) const UPLOADED: Probe = Probe::new("redo-file-uploaded");

/// A spare reserves twice the length of the last log, and at least this much.
const RESERVED_MIN: u64 = 64 << 10;

struct OpenFile {
    name: FileName,
    path: PathBuf,
    file: DynFile,
    pages: PageBuffer,
    largest: Ts,
    name_synced: bool,
    unsynced: bool,
}

/// A file being reserved in the background, so that an append does not wait for that.
struct Spare {
    slot: u8,
    path: PathBuf,
    file: Task<Result<DynFile, FileError>>,
}

/// After an error it must not be used again: the open file may hold anything, and sealing it would
/// vouch for that.
pub(super) struct Writer {
    env: DynEnv,
    dir: PathBuf,
    capture: String,
    changefeed: Changefeed,
    kind: LogKind,
    options: RedoOptions,
    /// Present in external mode.
    store: Option<RetryingStore>,
    spare: Option<Spare>,
    open: Option<OpenFile>,
    /// The length of the last log that was sealed.
    sealed_len: u64,
    pub(super) meters: Meters,
    /// A successor must not seal a file that this writer can still write to.
    _lock: DynLock,
}

impl Writer {
    pub(super) async fn start(
        env: DynEnv,
        storage: Storage,
        (capture, changefeed, kind): (&str, &Changefeed, LogKind),
        options: RedoOptions,
    ) -> Result<Self, RedoError> {
        check_field("capture", capture)?;
        let (dir, store) = match storage {
            Storage::Local(dir) => (dir, None),
            Storage::External { staging, store } => {
                (staging, Some(RetryingStore::new(env.clone(), store, options.retry_policy)))
            }
        };
        ensure_dir(env.fs(), &dir).await?;
        let path = dir.join(changefeed.lock_name(kind));
        let lock =
            ignore_kind(ErrorKind::WouldBlock, env.fs().lock(&path).await.context("lock", &path))?;
        let _lock = lock.ok_or(RedoError::Locked(path))?;
        leftovers::tidy(&env, &dir, (changefeed, kind), store.is_some()).await?;
        let (capture, changefeed) = (capture.to_owned(), changefeed.clone());
        let mut writer = Self {
            meters: Meters::new(&changefeed),
            env,
            dir,
            capture,
            changefeed,
            kind,
            options,
            store,
            spare: None,
            open: None,
            sealed_len: 0,
            _lock,
        };
        // A former life's would keep its reserved space until this one came to that slot.
        remove_if_present(writer.env.fs(), &writer.spare_path(1)).await?;
        writer.spare = writer.store.is_some().then(|| writer.reserve(0));
        Ok(writer)
    }

    fn spare_path(&self, slot: u8) -> PathBuf {
        self.dir.join(format!("{}_{slot}.tmp", self.kind))
    }

    fn reserve(&self, slot: u8) -> Spare {
        let path = self.spare_path(slot);
        let size = RESERVED_MIN.max(2 * self.sealed_len).min(self.options.max_log_size);
        let (env, at) = (self.env.clone(), path.clone());
        let file = self.env.spawn(async move {
            let file = create_fresh(env.fs(), &at).await?;
            file.allocate(size).await.context("reserve space for", &at).map(|()| file)
        });
        Spare { slot, path, file }
    }

    async fn open_file(&mut self, ts: Ts) -> Result<OpenFile, RedoError> {
        let (capture, changefeed) = (self.capture.clone(), self.changefeed.clone());
        let name = FileName {
            capture,
            changefeed,
            kind: self.kind,
            ts,
            uuid: uuid(&self.env),
            sealed: false,
        };
        let (file, path) = match self.spare.take() {
            Some(Spare { slot, path, file }) => {
                let file = file.await.map_err(|_| RedoError::Closed)??;
                self.spare = Some(self.reserve(1 - slot));
                (file, path)
            }
            None => {
                let path = self.dir.join(name.to_string());
                (create_fresh(self.env.fs(), &path).await?, path)
            }
        };
        let pages = PageBuffer::new(self.options.buffer_size);
        Ok(OpenFile { name, path, file, pages, largest: ts, name_synced: false, unsynced: false })
    }

    pub(super) async fn append(&mut self, event: &Event) -> Result<(), RedoError> {
        let frame = Unsalted::new(event);
        let (size, limit) = (frame.size(), self.options.max_log_size);
        if size > limit {
            return Err(RedoError::TooLarge { size, limit });
        }
        if self.open.as_ref().is_some_and(|open| open.pages.end() + size > limit) {
            self.env.probe(ROTATED);
            self.seal().await?;
        }
        let mut open = match self.open.take() {
            Some(open) => open,
            None => self.open_file(event.commit_ts()).await?,
        };
        (open.largest, open.unsynced) = (open.largest.max(event.commit_ts()), true);
        for (offset, data) in open.pages.push(frame.salt(&open.name.uuid)) {
            self.env.probe(OVERFLOWED);
            open.file.write_all_at(offset, data).await.context("write", &open.path)?;
        }
        assert!(open.pages.end() <= limit, "no log grows past its limit");
        self.open = Some(open);
        self.meters.bytes.increment(size);
        Ok(())
    }

    /// Makes every appended event durable.
    pub(super) async fn flush(&mut self) -> Result<(), RedoError> {
        if self.store.is_some() {
            let sealed = self.seal().await;
            return if self.env.planted(ROTATE_ERROR_SWALLOWED) { Ok(()) } else { sealed };
        }
        let Some(open) = &mut self.open else { return Ok(()) };
        sync(&self.env, &self.meters, open).await?;
        if !open.name_synced && !self.env.planted(DIR_SYNC_MISSING) {
            self.env.fs().sync_dir(&self.dir).await.context("sync", &self.dir)?;
            open.name_synced = true;
        }
        Ok(())
    }

    async fn seal(&mut self) -> Result<(), RedoError> {
        let Some(mut open) = self.open.take() else { return Ok(()) };
        self.sealed_len = open.pages.end();
        let (fs, len) = (self.env.fs(), self.sealed_len);
        sync(&self.env, &self.meters, &mut open).await?;
        if self.store.is_some() {
            open.file.set_len(len).await.context("truncate", &open.path)?;
        }
        let ts = if self.env.planted(SEALED_NAME_TOO_LOW) { open.name.ts } else { open.largest };
        let name = FileName { ts, sealed: true, ..open.name };
        let path = self.dir.join(name.to_string());
        fs.rename(&open.path, &path).await.context("rename", &open.path)?;
        self.env.probe(RENAMED);
        fs.sync_dir(&self.dir).await.context("sync", &self.dir)?;

        let Some(store) = &self.store else { return Ok(()) };
        let bytes = open.file.read_at(0, len as usize).await.context("read", &path)?;
        // Damage to the staged copy must fail this flush, and not be found when the log is needed.
        let mut frames = Frames::new(&bytes, &name.uuid);
        frames.by_ref().for_each(drop);
        frames.check_whole(&path)?;
        Objects(store).put(&ObjectKey::new(&name.to_string())?, bytes).await?;
        self.env.probe(UPLOADED);
        record::write(Objects(store), &name, len as usize).await?;
        Ok(remove_if_present(fs, &path).await?)
    }

    /// Removes the spare, and seals the open file if `seal` says so.
    pub(super) async fn close(mut self, seal: bool) -> Result<(), RedoError> {
        let sealed = if seal { self.seal().await } else { Ok(()) };
        if let Some(Spare { path, file, .. }) = self.spare.take() {
            // Awaited so that its calls cannot land later. Its own failure no longer matters.
            drop(file.await);
            return sealed
                .and(remove_if_present(self.env.fs(), &path).await.map_err(RedoError::from));
        }
        sealed
    }
}

async fn sync(env: &DynEnv, meters: &Meters, open: &mut OpenFile) -> Result<(), FileError> {
    if std::mem::take(&mut open.unsynced) {
        let (began, (offset, data)) = (env.now(), open.pages.drain());
        open.file.write_and_sync(offset, data).await.context("write", &open.path)?;
        meters.fsync_seconds.record(env.now() - began);
    }
    Ok(())
}
