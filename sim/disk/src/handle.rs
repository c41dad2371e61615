//! A process's blocking handles. Each carries the epoch of its process, so that a destructor
//! which runs after a crash cannot reach the disk.
//!
//! The methods whose names end in `_from` are for the async wrapper, which passes its caller's line.

use std::fmt;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::panic::Location;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use bytes::Bytes;
use crashlab_env::{DirEntry, OpenMode};
use parking_lot::{Mutex, MutexGuard};

use super::call::{Action, Call, Tap, Turn};
use super::change::{ChangeId, Site};
use super::faults::eio;
use super::names::Ino;
use super::state::State;
use super::sync::SyncKind;

/// One process's access to a [`Disk`](super::Disk). Relative paths start at its root.
///
/// The calls are those of [`crashlab_env::Fs`], blocking.
#[derive(Clone)]
pub struct Mount {
    state: Arc<Mutex<State>>,
    epoch: u64,
    tap: Option<Arc<dyn Tap>>,
}

impl fmt::Debug for Mount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mount").field("epoch", &self.epoch).finish()
    }
}

impl Mount {
    pub(crate) fn new(state: Arc<Mutex<State>>) -> Self {
        let epoch = state.lock().epoch;
        Self { state, epoch, tap: None }
    }

    #[doc(hidden)]
    pub fn tapped(self, tap: Arc<dyn Tap>) -> Self {
        Self { tap: Some(tap), ..self }
    }

    #[track_caller]
    fn announce(&self, action: Action, path: impl AsRef<Path>) -> io::Result<Option<Turn<'_>>> {
        let Some(tap) = &self.tap else { return Ok(None) };
        let path = path.as_ref().display().to_string();
        tap.before(Call { action, path }, Location::caller()).map(Some)
    }

    fn state(&self) -> io::Result<MutexGuard<'_, State>> {
        let state = self.state.lock();
        if state.epoch == self.epoch {
            Ok(state)
        } else {
            Err(io::Error::other("the process that held this handle has crashed"))
        }
    }

    /// The latest change. A sync covers the changes up to the moment it starts.
    #[doc(hidden)]
    pub fn last_change(&self) -> ChangeId {
        self.state.lock().last_change
    }

    #[doc(hidden)]
    pub fn is_dir(&self, path: &Path) -> bool {
        self.state().is_ok_and(|state| {
            state.find(path).is_ok_and(|ino| state.names.dirs.contains_key(&ino))
        })
    }

    /// Opens a regular file.
    #[track_caller]
    pub fn open(&self, path: impl AsRef<Path>, mode: OpenMode) -> io::Result<DiskFile> {
        let _turn = self.announce(Action::open(mode), &path)?;
        self.open_from(Location::caller(), path.as_ref(), mode)
    }

    #[doc(hidden)]
    pub fn open_from(&self, site: Site, path: &Path, mode: OpenMode) -> io::Result<DiskFile> {
        let mut state = self.state()?;
        let ino = state.open(site, path, mode)?;
        let failures_heard = AtomicU32::new(state.file(ino)?.sync_failures);
        Ok(DiskFile {
            mount: self.clone(),
            ino,
            writable: mode != OpenMode::Read,
            failures_heard,
            position: Mutex::new(0),
        })
    }

    /// Reads a whole file.
    #[track_caller]
    pub fn read(&self, path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
        self.open(path, OpenMode::Read)?.read_at(0, usize::MAX)
    }

    /// Creates one directory.
    #[track_caller]
    pub fn create_dir(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let _turn = self.announce(Action::CreateDir, &path)?;
        self.create_dir_from(Location::caller(), path.as_ref())
    }

    #[doc(hidden)]
    pub fn create_dir_from(&self, site: Site, path: &Path) -> io::Result<()> {
        self.state()?.create_dir(site, path)
    }

    /// Removes a file's name.
    #[track_caller]
    pub fn remove_file(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let _turn = self.announce(Action::RemoveFile, &path)?;
        self.remove_from(Location::caller(), path.as_ref(), false)
    }

    /// Removes an empty directory.
    #[track_caller]
    pub fn remove_dir(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let _turn = self.announce(Action::RemoveDir, &path)?;
        self.remove_from(Location::caller(), path.as_ref(), true)
    }

    #[doc(hidden)]
    pub fn remove_from(&self, site: Site, path: &Path, as_dir: bool) -> io::Result<()> {
        self.state()?.remove(site, path, as_dir)
    }

    /// Moves a name, replacing `to`.
    #[track_caller]
    pub fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> io::Result<()> {
        let _turn = self.announce(Action::RenameTo(to.as_ref().into()), &from)?;
        self.rename_from(Location::caller(), from.as_ref(), to.as_ref())
    }

    #[doc(hidden)]
    pub fn rename_from(&self, site: Site, from: &Path, to: &Path) -> io::Result<()> {
        self.state()?.rename(site, from, to)
    }

    /// Swaps what two names stand for, in one step.
    #[track_caller]
    pub fn exchange(&self, one: impl AsRef<Path>, other: impl AsRef<Path>) -> io::Result<()> {
        let _turn = self.announce(Action::ExchangeWith(other.as_ref().into()), &one)?;
        self.state()?.exchange(Location::caller(), one.as_ref(), other.as_ref())
    }

    /// Gives a file a further name.
    #[track_caller]
    pub fn hard_link(&self, original: impl AsRef<Path>, link: impl AsRef<Path>) -> io::Result<()> {
        let _turn = self.announce(Action::LinkAs(link.as_ref().into()), &original)?;
        let mut state = self.state()?;
        let ino = state.find(original.as_ref())?;
        state.link(Location::caller(), ino, link.as_ref())
    }

    /// Creates a symbolic link. No call here follows one, but an [export](super::Disk::export) has it.
    #[track_caller]
    pub fn symlink(&self, target: impl AsRef<Path>, link: impl AsRef<Path>) -> io::Result<()> {
        let _turn = self.announce(Action::SymlinkTo(target.as_ref().into()), &link)?;
        self.state()?.symlink(Location::caller(), target.as_ref(), link.as_ref()).map(drop)
    }

    /// Creates a file that has no name until it is [linked](DiskFile::link), as `O_TMPFILE` does.
    #[track_caller]
    pub fn create_unnamed(&self) -> io::Result<DiskFile> {
        let _turn = self.announce(Action::CreateUnnamed, "")?;
        let mut state = self.state()?;
        let ino = state.create_unnamed();
        state.file(ino)?.handles += 1;
        let (failures_heard, position) = Default::default();
        Ok(DiskFile { mount: self.clone(), ino, writable: true, failures_heard, position })
    }

    /// Sets the permissions that an [export](super::Disk::export) gives a file or a directory.
    #[track_caller]
    pub fn set_mode(&self, path: impl AsRef<Path>, mode: u32) -> io::Result<()> {
        let _turn = self.announce(Action::SetMode(mode), &path)?;
        let mut state = self.state()?;
        state.find(path.as_ref()).map(|ino| state.set_mode(ino, mode))
    }

    /// A directory's entries, sorted by name.
    #[track_caller]
    pub fn list(&self, path: impl AsRef<Path>) -> io::Result<Vec<DirEntry>> {
        let _turn = self.announce(Action::List, &path)?;
        self.state()?.list(path.as_ref())
    }

    /// Makes a directory's entries durable.
    #[track_caller]
    pub fn sync_dir(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let _turn = self.announce(Action::SyncDir, &path)?;
        self.sync_dir_through(path.as_ref(), ChangeId::MAX)
    }

    #[doc(hidden)]
    pub fn sync_dir_through(&self, path: &Path, last: ChangeId) -> io::Result<()> {
        self.state()?.sync_dir(path, last)
    }

    /// Takes an exclusive lock on a file, creating it if need be.
    #[track_caller]
    pub fn lock(&self, path: impl AsRef<Path>) -> io::Result<DiskLock> {
        let _turn = self.announce(Action::Lock, &path)?;
        self.lock_from(Location::caller(), path.as_ref())
    }

    #[doc(hidden)]
    pub fn lock_from(&self, site: Site, path: &Path) -> io::Result<DiskLock> {
        let file = self.open_from(site, path, OpenMode::Create)?;
        let was_locked = std::mem::replace(&mut self.state()?.file(file.ino)?.locked, true);
        if was_locked { Err(ErrorKind::WouldBlock.into()) } else { Ok(DiskLock(file)) }
    }
}

/// An open file. The calls are those of [`crashlab_env::File`], blocking. It also implements
/// [`Read`](io::Read), [`Write`](io::Write) and [`Seek`](io::Seek), from position 0.
#[derive(Debug)]
pub struct DiskFile {
    mount: Mount,
    ino: Ino,
    writable: bool,
    failures_heard: AtomicU32,
    pub(crate) position: Mutex<u64>,
}

impl DiskFile {
    #[track_caller]
    fn announce(&self, action: Action) -> io::Result<Option<Turn<'_>>> {
        if self.mount.tap.is_none() { Ok(None) } else { self.mount.announce(action, &*self.name()) }
    }

    fn for_writing(&self) -> io::Result<MutexGuard<'_, State>> {
        if self.writable { self.mount.state() } else { Err(ErrorKind::PermissionDenied.into()) }
    }

    #[doc(hidden)]
    pub fn inode(&self) -> u64 {
        self.ino.0
    }

    /// The file's latest name.
    #[doc(hidden)]
    pub fn name(&self) -> Arc<str> {
        self.mount
            .state
            .lock()
            .files
            .get(&self.ino)
            .map(|file| file.path.clone())
            .unwrap_or_default()
    }

    /// The file's length.
    #[track_caller]
    pub fn size(&self) -> io::Result<u64> {
        let _turn = self.announce(Action::Size)?;
        Ok(self.mount.state()?.file(self.ino)?.cache.len())
    }

    /// Reads `len` bytes, or fewer only where the file ends.
    #[track_caller]
    pub fn read_at(&self, offset: u64, len: usize) -> io::Result<Vec<u8>> {
        let _turn = self.announce(Action::read(offset, len))?;
        self.mount.state()?.readable(self.ino, offset, len).map(|(data, range)| data.read(range))
    }

    #[track_caller]
    #[doc(hidden)]
    pub fn read_shared(&self, offset: u64, len: usize) -> io::Result<Bytes> {
        let _turn = self.announce(Action::read(offset, len))?;
        let mut state = self.mount.state()?;
        state.readable(self.ino, offset, len).map(|(data, range)| data.read_shared(range))
    }

    /// Writes a prefix of `data` and returns its length.
    #[track_caller]
    pub fn write_at(&self, offset: u64, data: &[u8]) -> io::Result<usize> {
        let _turn = self.announce(Action::write(offset, data.len()))?;
        self.write_from(Location::caller(), offset, Bytes::copy_from_slice(data))
    }

    #[doc(hidden)]
    pub fn write_from(&self, site: Site, offset: u64, data: Bytes) -> io::Result<usize> {
        self.for_writing()?.write(site, self.ino, offset, data)
    }

    /// Writes all of `data`.
    #[track_caller]
    pub fn write_all_at(&self, offset: u64, data: &[u8]) -> io::Result<()> {
        let mut written = 0;
        while written < data.len() {
            written += self.write_at(offset + written as u64, &data[written..])?;
        }
        Ok(())
    }

    /// Makes the data and length durable, as `fdatasync` does.
    #[track_caller]
    pub fn sync(&self) -> io::Result<()> {
        let _turn = self.announce(Action::Sync)?;
        self.sync_through(SyncKind::Data, ChangeId::MAX)
    }

    /// Syncs as `fsync` does. On Linux, that also saves a rename or a link of the file.
    #[track_caller]
    pub fn sync_all(&self) -> io::Result<()> {
        let _turn = self.announce(Action::Sync)?;
        self.sync_through(SyncKind::All, ChangeId::MAX)
    }

    /// Makes the pages of `range` durable, as a write under `O_DSYNC` or an `msync` does.
    #[track_caller]
    pub fn sync_range(&self, range: Range<u64>) -> io::Result<()> {
        let _turn = self.announce(Action::SyncRange(range.clone()))?;
        self.mount.state()?.sync_range(self.ino, range)
    }

    /// Gives the file a further name, or its first.
    #[track_caller]
    pub fn link(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let _turn = self.announce(Action::LinkAs(path.as_ref().into()))?;
        self.mount.state()?.link(Location::caller(), self.ino, path.as_ref())
    }

    #[doc(hidden)]
    pub fn sync_through(&self, kind: SyncKind, last: ChangeId) -> io::Result<()> {
        let mut state = self.mount.state()?;
        let result = state.sync_file(self.ino, kind, last);
        let failures = state.file(self.ino)?.sync_failures;
        let heard = self.failures_heard.swap(failures, Ordering::Relaxed);
        result.and_then(|()| if heard == failures { Ok(()) } else { Err(eio()) })
    }

    /// Truncates the file, or extends it with zeros.
    #[track_caller]
    pub fn set_len(&self, len: u64) -> io::Result<()> {
        let _turn = self.announce(Action::SetLen(len))?;
        self.set_len_from(Location::caller(), len)
    }

    #[doc(hidden)]
    pub fn set_len_from(&self, site: Site, len: u64) -> io::Result<()> {
        self.for_writing()?.set_len(site, self.ino, len)
    }

    /// Reserves space for the first `len` bytes.
    #[track_caller]
    pub fn allocate(&self, len: u64) -> io::Result<()> {
        let _turn = self.announce(Action::Allocate(len))?;
        self.allocate_from(Location::caller(), len)
    }

    #[doc(hidden)]
    pub fn allocate_from(&self, site: Site, len: u64) -> io::Result<()> {
        self.for_writing()?.allocate(site, self.ino, len)
    }
}

impl Drop for DiskFile {
    fn drop(&mut self) {
        if let Ok(mut state) = self.mount.state()
            && let Ok(file) = state.file(self.ino)
        {
            file.handles -= 1;
        }
    }
}

/// A held lock, released on drop.
#[derive(Debug)]
pub struct DiskLock(DiskFile);

impl Drop for DiskLock {
    fn drop(&mut self) {
        if let Ok(mut state) = self.0.mount.state()
            && let Ok(file) = state.file(self.0.ino)
        {
            file.locked = false;
        }
    }
}
