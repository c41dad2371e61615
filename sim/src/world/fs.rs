//! The disk behind the async seam: each call takes time, can trigger a fault, and is recorded.

use std::fmt;
use std::io;
use std::panic::Location;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use crashlab_env::{CommitError, DirEntry, File, Fs, OpenMode};

use super::env::Process;
use super::record::{Origin, Payload};
use crate::disk::{self, Action, DiskFile, DiskLock, Site};
use crate::random::{Ratio, hash_of};

/// The calls whose latency has a spread of `SLOW_SPREAD` times the usual.
const SLOW_CALLS: Ratio = Ratio(1, 20);
const SLOW_SPREAD: u64 = 8;

/// The [`Fs`] of a simulated process.
#[derive(Clone)]
pub struct SimFs(pub(super) Arc<Process>);

/// A file of a simulated process.
#[derive(Debug)]
pub struct SimFile {
    fs: SimFs,
    file: DiskFile,
}

impl fmt::Debug for SimFs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SimFs")
    }
}

/// A call in progress. It borrows what it names, so that it costs a search no allocation.
struct PendingCall<'a> {
    site: Site,
    action: Action,
    on: On<'a>,
    /// A hash of the bytes that it writes.
    data: u64,
}

enum On<'a> {
    Path(&'a Path),
    File(&'a DiskFile),
}

impl<'a> PendingCall<'a> {
    #[track_caller]
    fn new(action: Action, on: On<'a>) -> Self {
        Self { site: Location::caller(), action, on, data: 0 }
    }

    fn hash(&self) -> u64 {
        let on = match self.on {
            On::Path(path) => hash_of(path.as_os_str()),
            On::File(file) => file.inode(),
        };
        hash_of((&self.action, on ^ self.data))
    }

    fn recorded(&self) -> disk::Call {
        let path = match self.on {
            On::Path(path) => path.display().to_string(),
            On::File(file) => file.name().to_string(),
        };
        disk::Call { action: self.action.clone(), path }
    }
}

impl Process {
    /// How long a call waits before its effect, and after. A sync takes effect as it ends, so that
    /// a crash during it finds the data unsynced; the others as they start.
    fn latency(&self, is_sync: bool) -> (Duration, Duration) {
        let world = &self.world;
        let node = &mut world.0.state.lock().nodes[self.lane.0];
        let usual =
            u64::from(world.0.setup.world.disk_latency.0) * if is_sync { 1000 } else { 100 };
        let spread = if node.rng.chance(SLOW_CALLS) { SLOW_SPREAD * usual } else { usual };
        let time = Duration::from_nanos(1000 + usual / 2 + node.rng.below(spread));
        let stall = node.slow_until.saturating_sub(world.now());
        if is_sync { (stall + time, Duration::ZERO) } else { (stall, time) }
    }

    async fn call<T>(
        &self,
        call: PendingCall<'_>,
        effect: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        let world = &self.world;
        let is_sync = call.action.is_sync();
        let timed = self.is_alive() && !self.supposed;
        let (before, after) = if timed { self.latency(is_sync) } else { Default::default() };
        if !before.is_zero() {
            world.sleep(before).await;
        }
        if self.is_alive() && !self.supposed {
            world.on_call(self.lane);
        }
        if !self.is_alive() {
            // The call that meets a crash never returns.
            return std::future::pending().await;
        }
        let result = effect();
        {
            let mut state = world.0.state.lock();
            let detail = call.hash() ^ u64::from(result.is_err());
            world.record(&mut state, self.lane, Origin::Line(call.site), detail, || {
                let copy =
                    |error: &io::Error| Arc::new(io::Error::new(error.kind(), error.to_string()));
                Payload::Disk(call.recorded(), result.as_ref().err().map(copy))
            });
            world.take_notices(&mut state, self.lane, Some(call.site));
        }
        if !after.is_zero() {
            world.sleep(after).await;
        }
        result
    }
}

impl Fs for SimFs {
    type File = SimFile;
    type Lock = DiskLock;

    fn open(
        &self,
        path: &Path,
        mode: OpenMode,
    ) -> impl Future<Output = io::Result<SimFile>> + Send {
        let call @ PendingCall { site, .. } = PendingCall::new(Action::open(mode), On::Path(path));
        self.0.call(call, move || {
            let file = self.0.mount.open_from(site, path, mode)?;
            Ok(SimFile { fs: self.clone(), file })
        })
    }

    fn create_dir(&self, path: &Path) -> impl Future<Output = io::Result<()>> + Send {
        let call @ PendingCall { site, .. } = PendingCall::new(Action::CreateDir, On::Path(path));
        self.0.call(call, move || self.0.mount.create_dir_from(site, path))
    }

    fn remove_file(&self, path: &Path) -> impl Future<Output = io::Result<()>> + Send {
        let call @ PendingCall { site, .. } = PendingCall::new(Action::RemoveFile, On::Path(path));
        self.0.call(call, move || self.0.mount.remove_from(site, path, false))
    }

    fn remove_dir(&self, path: &Path) -> impl Future<Output = io::Result<()>> + Send {
        let call @ PendingCall { site, .. } = PendingCall::new(Action::RemoveDir, On::Path(path));
        self.0.call(call, move || self.0.mount.remove_from(site, path, true))
    }

    fn rename(&self, from: &Path, to: &Path) -> impl Future<Output = io::Result<()>> + Send {
        let call @ PendingCall { site, .. } =
            PendingCall::new(Action::RenameTo(to.into()), On::Path(from));
        self.0.call(call, move || self.0.mount.rename_from(site, from, to))
    }

    fn list(&self, path: &Path) -> impl Future<Output = io::Result<Vec<DirEntry>>> + Send {
        self.0.call(PendingCall::new(Action::List, On::Path(path)), move || self.0.mount.list(path))
    }

    fn sync_dir(&self, path: &Path) -> impl Future<Output = io::Result<()>> + Send {
        let call = PendingCall::new(Action::SyncDir, On::Path(path));
        async move {
            let covered = self.0.mount.last_change();
            self.0.call(call, || self.0.mount.sync_dir_through(path, covered)).await
        }
    }

    fn lock(&self, path: &Path) -> impl Future<Output = io::Result<DiskLock>> + Send {
        let call @ PendingCall { site, .. } = PendingCall::new(Action::Lock, On::Path(path));
        self.0.call(call, move || self.0.mount.lock_from(site, path))
    }
}

impl SimFile {
    async fn write_from(&self, site: Site, offset: u64, data: Bytes) -> io::Result<usize> {
        let action = Action::write(offset, data.len());
        let call = PendingCall { site, action, on: On::File(&self.file), data: hash_of(&data) };
        self.fs.0.call(call, || self.file.write_from(site, offset, data.clone())).await
    }

    async fn write_all_from(&self, site: Site, offset: u64, data: Bytes) -> io::Result<()> {
        let mut written = 0;
        while written < data.len() {
            written +=
                self.write_from(site, offset + written as u64, data.slice(written..)).await?;
        }
        Ok(())
    }

    async fn sync_from(&self, site: Site) -> io::Result<()> {
        let covered = self.fs.0.mount.last_change();
        let call = PendingCall { site, ..PendingCall::new(Action::Sync, On::File(&self.file)) };
        self.fs.0.call(call, || self.file.sync_through(covered)).await
    }
}

impl File for SimFile {
    fn size(&self) -> impl Future<Output = io::Result<u64>> + Send {
        self.fs.0.call(PendingCall::new(Action::Size, On::File(&self.file)), || self.file.size())
    }

    fn read_at(&self, offset: u64, len: usize) -> impl Future<Output = io::Result<Bytes>> + Send {
        let call = PendingCall::new(Action::read(offset, len), On::File(&self.file));
        self.fs.0.call(call, move || self.file.read_at(offset, len).map(Bytes::from))
    }

    fn write_at(&self, offset: u64, data: Bytes) -> impl Future<Output = io::Result<usize>> + Send {
        self.write_from(Location::caller(), offset, data)
    }

    fn write_all_at(
        &self,
        offset: u64,
        data: Bytes,
    ) -> impl Future<Output = io::Result<()>> + Send {
        self.write_all_from(Location::caller(), offset, data)
    }

    fn write_and_sync(
        &self,
        offset: u64,
        data: Bytes,
    ) -> impl Future<Output = Result<(), CommitError>> + Send {
        let site = Location::caller();
        async move {
            self.write_all_from(site, offset, data).await.map_err(CommitError::Write)?;
            self.sync_from(site).await.map_err(CommitError::Sync)
        }
    }

    fn sync(&self) -> impl Future<Output = io::Result<()>> + Send {
        self.sync_from(Location::caller())
    }

    fn set_len(&self, len: u64) -> impl Future<Output = io::Result<()>> + Send {
        let call @ PendingCall { site, .. } =
            PendingCall::new(Action::SetLen(len), On::File(&self.file));
        self.fs.0.call(call, move || self.file.set_len_from(site, len))
    }

    fn allocate(&self, len: u64) -> impl Future<Output = io::Result<()>> + Send {
        let call @ PendingCall { site, .. } =
            PendingCall::new(Action::Allocate(len), On::File(&self.file));
        self.fs.0.call(call, move || self.file.allocate_from(site, len))
    }
}
