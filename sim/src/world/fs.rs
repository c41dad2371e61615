//! The disk behind the async seam: each call takes time, can trigger a fault, and is recorded.

use std::fmt;
use std::io;
use std::panic::Location;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use crashlab_env::{CommitError, DirEntry, File, Fs, OpenMode};
use xxhash_rust::xxh3::xxh3_64;

use super::env::Process;
use super::events::EventKind;
use crate::dice::{derive, mix};
use crate::disk::{DiskFile, DiskLock, Site};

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

struct Call<'a> {
    site: Site,
    verb: &'static str,
    on: On<'a>,
    args: Args<'a>,
}

enum On<'a> {
    Path(&'a Path),
    /// Shown under its latest name.
    File(&'a DiskFile),
}

enum Args<'a> {
    None,
    To(&'a Path),
    Len(u64),
    Read(u64, usize),
    Write(u64, &'a [u8]),
}

impl Call<'_> {
    #[track_caller]
    fn new<'a>(verb: &'static str, on: On<'a>, args: Args<'a>) -> Call<'a> {
        Call { site: Location::caller(), verb, on, args }
    }

    fn hash(&self) -> u64 {
        let path = |path: &Path| xxh3_64(path.as_os_str().as_encoded_bytes());
        let args = match self.args {
            Args::None => 0,
            Args::To(to) => path(to),
            Args::Len(len) => len,
            Args::Read(offset, len) => mix(offset, len as u64),
            Args::Write(offset, data) => mix(offset, xxh3_64(data)),
        };
        let on = match self.on {
            On::Path(name) => path(name),
            On::File(file) => file.inode(),
        };
        mix(derive(on, self.verb), args)
    }
}

impl fmt::Display for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.on {
            On::Path(path) => write!(f, "{} {}", self.verb, path.display())?,
            On::File(file) => write!(f, "{} {}", self.verb, file.name())?,
        }
        match self.args {
            Args::None => Ok(()),
            Args::To(to) => write!(f, " to {}", to.display()),
            Args::Len(len) => write!(f, " to {len}"),
            Args::Read(offset, usize::MAX) => write!(f, " {offset}.."),
            Args::Read(offset, len) => {
                write!(f, " {offset}..{}", offset.saturating_add(len as u64))
            }
            Args::Write(offset, data) => {
                let end = offset.saturating_add(data.len() as u64);
                write!(f, " {offset}..{end}, hash {:08x}", xxh3_64(data) >> 32)
            }
        }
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
        let spread = if node.dice.chance(1, 20) { 8 * usual } else { usual };
        let time = Duration::from_nanos(1000 + usual / 2 + node.dice.below(spread));
        let stall = node.slow_until.saturating_sub(world.now());
        if is_sync { (stall + time, Duration::ZERO) } else { (stall, time) }
    }

    async fn call<T>(
        &self,
        call: Call<'_>,
        effect: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        let world = &self.world;
        let is_sync = call.verb.starts_with("sync");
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
            world.record(&mut state, self.lane, EventKind::Disk, detail, Some(call.site), || {
                match &result {
                    Ok(_) => call.to_string(),
                    Err(error) => format!("{call} failed: {error}"),
                }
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
        let verb = if matches!(mode, OpenMode::Read | OpenMode::Write) { "open" } else { "create" };
        let call @ Call { site, .. } = Call::new(verb, On::Path(path), Args::None);
        self.0.call(call, move || {
            let file = self.0.mount.open_from(site, path, mode)?;
            Ok(SimFile { fs: self.clone(), file })
        })
    }

    fn create_dir(&self, path: &Path) -> impl Future<Output = io::Result<()>> + Send {
        let call @ Call { site, .. } = Call::new("create_dir", On::Path(path), Args::None);
        self.0.call(call, move || self.0.mount.create_dir_from(site, path))
    }

    fn remove_file(&self, path: &Path) -> impl Future<Output = io::Result<()>> + Send {
        let call @ Call { site, .. } = Call::new("remove", On::Path(path), Args::None);
        self.0.call(call, move || self.0.mount.remove_from(site, path, false))
    }

    fn remove_dir(&self, path: &Path) -> impl Future<Output = io::Result<()>> + Send {
        let call @ Call { site, .. } = Call::new("remove_dir", On::Path(path), Args::None);
        self.0.call(call, move || self.0.mount.remove_from(site, path, true))
    }

    fn rename(&self, from: &Path, to: &Path) -> impl Future<Output = io::Result<()>> + Send {
        let site = Location::caller();
        async move {
            let call = Call { site, verb: "rename", on: On::Path(from), args: Args::To(to) };
            self.0.call(call, || self.0.mount.rename_from(site, from, to)).await
        }
    }

    fn list(&self, path: &Path) -> impl Future<Output = io::Result<Vec<DirEntry>>> + Send {
        self.0.call(Call::new("list", On::Path(path), Args::None), move || self.0.mount.list(path))
    }

    fn sync_dir(&self, path: &Path) -> impl Future<Output = io::Result<()>> + Send {
        let call = Call::new("sync_dir", On::Path(path), Args::None);
        async move {
            let covered = self.0.mount.last_change();
            self.0.call(call, || self.0.mount.sync_dir_through(path, covered)).await
        }
    }

    fn lock(&self, path: &Path) -> impl Future<Output = io::Result<DiskLock>> + Send {
        let call @ Call { site, .. } = Call::new("lock", On::Path(path), Args::None);
        self.0.call(call, move || self.0.mount.lock_from(site, path))
    }
}

impl SimFile {
    async fn write_from(&self, site: Site, offset: u64, data: Bytes) -> io::Result<usize> {
        let call = Call {
            site,
            verb: "write",
            on: On::File(&self.file),
            args: Args::Write(offset, &data),
        };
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
        let call = Call { site, verb: "sync", on: On::File(&self.file), args: Args::None };
        self.fs.0.call(call, || self.file.sync_through(covered)).await
    }
}

impl File for SimFile {
    fn size(&self) -> impl Future<Output = io::Result<u64>> + Send {
        self.fs.0.call(Call::new("size", On::File(&self.file), Args::None), || self.file.size())
    }

    fn read_at(&self, offset: u64, len: usize) -> impl Future<Output = io::Result<Bytes>> + Send {
        let call = Call::new("read", On::File(&self.file), Args::Read(offset, len));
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
        let call @ Call { site, .. } = Call::new("set_len", On::File(&self.file), Args::Len(len));
        self.fs.0.call(call, move || self.file.set_len_from(site, len))
    }

    fn allocate(&self, len: u64) -> impl Future<Output = io::Result<()>> + Send {
        let call @ Call { site, .. } = Call::new("allocate", On::File(&self.file), Args::Len(len));
        self.fs.0.call(call, move || self.file.allocate_from(site, len))
    }
}
