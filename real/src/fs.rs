//! Each call is one hop to tokio's blocking pool.

use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use crashlab_env::{CommitError, DirEntry, File, Fs, OpenMode};
use rustix::fs::OFlags;
use tokio::runtime::Handle;

use crate::commit::Committer;

/// Reads above this size ask for the file's length before they allocate.
const BLIND_READ_MAX: usize = 1 << 20;

/// The kernel's file system. Only their owner can read the files and folders that it makes.
#[derive(Clone, Debug)]
pub struct RealFs {
    runtime: Handle,
}

/// An open file.
#[derive(Debug)]
pub struct RealFile {
    fs: RealFs,
    shared: Arc<Committer>,
}

/// A held `flock`.
#[derive(Debug)]
pub struct RealLock(fs::File);

impl Drop for RealLock {
    fn drop(&mut self) {
        // Closing is not enough while a forked child still shares the descriptor. If unlocking
        // fails, closing is all that is left.
        _ = self.0.unlock();
    }
}

impl RealFs {
    pub(crate) fn new(runtime: Handle) -> Self {
        Self { runtime }
    }

    async fn blocking<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        self.runtime.spawn_blocking(call).await.map_err(io::Error::other)?
    }

    async fn on_path<T: Send + 'static>(
        &self,
        path: &Path,
        call: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let path = path.to_owned();
        self.blocking(move || call(&path)).await
    }
}

fn open(path: &Path, mode: OpenMode) -> io::Result<fs::File> {
    let file = OpenOptions::new()
        .read(true)
        .write(mode != OpenMode::Read)
        .create(matches!(mode, OpenMode::Create | OpenMode::Truncate))
        .create_new(mode == OpenMode::CreateNew)
        .truncate(mode == OpenMode::Truncate)
        .mode(0o600)
        .open(path)?;
    if mode == OpenMode::Read && file.metadata()?.is_dir() {
        return Err(ErrorKind::IsADirectory.into());
    }
    Ok(file)
}

impl Fs for RealFs {
    type File = RealFile;
    type Lock = RealLock;

    async fn open(&self, path: &Path, mode: OpenMode) -> io::Result<RealFile> {
        let file = self.on_path(path, move |path| open(path, mode)).await?;
        Ok(RealFile { fs: self.clone(), shared: Committer::new(file) })
    }

    async fn create_dir(&self, path: &Path) -> io::Result<()> {
        use std::os::unix::fs::DirBuilderExt;
        self.on_path(path, |path| fs::DirBuilder::new().mode(0o700).create(path)).await
    }

    async fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.on_path(path, |path| fs::remove_file(path)).await
    }

    async fn remove_dir(&self, path: &Path) -> io::Result<()> {
        self.on_path(path, |path| fs::remove_dir(path)).await
    }

    async fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let to = to.to_owned();
        self.on_path(from, move |from| fs::rename(from, to)).await
    }

    async fn list(&self, path: &Path) -> io::Result<Vec<DirEntry>> {
        self.on_path(path, |path| {
            let mut entries = Vec::new();
            for entry in fs::read_dir(path)? {
                let entry = entry?;
                entries.push(DirEntry::new(entry.file_name(), entry.file_type()?.is_dir()));
            }
            entries.sort();
            Ok(entries)
        })
        .await
    }

    async fn sync_dir(&self, path: &Path) -> io::Result<()> {
        let only_directory = OFlags::DIRECTORY.bits().cast_signed();
        self.on_path(path, move |path| {
            OpenOptions::new().read(true).custom_flags(only_directory).open(path)?.sync_all()
        })
        .await
    }

    async fn lock(&self, path: &Path) -> io::Result<RealLock> {
        self.on_path(path, |path| {
            let file = open(path, OpenMode::Create)?;
            file.try_lock()?;
            Ok(RealLock(file))
        })
        .await
    }
}

impl RealFile {
    async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&fs::File) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let shared = self.shared.clone();
        self.fs.blocking(move || call(&shared.file)).await
    }
}

fn read_at(file: &fs::File, offset: u64, mut len: usize) -> io::Result<Bytes> {
    if len > BLIND_READ_MAX {
        let left = file.metadata()?.len().saturating_sub(offset);
        len = len.min(usize::try_from(left).unwrap_or(usize::MAX));
    }
    let mut buffer = vec![0; len];
    let mut filled = 0;
    while filled < len {
        match file.read_at(&mut buffer[filled..], offset + filled as u64) {
            Ok(0) => break,
            Ok(count) => filled += count,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    buffer.truncate(filled);
    Ok(buffer.into())
}

fn allocate(file: &fs::File, len: u64) -> io::Result<()> {
    if len == 0 {
        return Ok(());
    }
    match rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, len) {
        Err(rustix::io::Errno::OPNOTSUPP) => file.set_len(len.max(file.metadata()?.len())),
        result => Ok(result?),
    }
}

impl File for RealFile {
    async fn size(&self) -> io::Result<u64> {
        self.call(|file| Ok(file.metadata()?.len())).await
    }

    async fn read_at(&self, offset: u64, len: usize) -> io::Result<Bytes> {
        self.call(move |file| read_at(file, offset, len)).await
    }

    async fn write_at(&self, offset: u64, data: Bytes) -> io::Result<usize> {
        self.call(move |file| file.write_at(&data, offset)).await
    }

    async fn write_all_at(&self, offset: u64, data: Bytes) -> io::Result<()> {
        Ok(self.shared.commit(&self.fs.runtime, offset, data, false).await?)
    }

    async fn write_and_sync(&self, offset: u64, data: Bytes) -> Result<(), CommitError> {
        self.shared.commit(&self.fs.runtime, offset, data, true).await
    }

    async fn sync(&self) -> io::Result<()> {
        self.call(fs::File::sync_data).await
    }

    async fn set_len(&self, len: u64) -> io::Result<()> {
        self.call(move |file| file.set_len(len)).await
    }

    async fn allocate(&self, len: u64) -> io::Result<()> {
        self.call(move |file| allocate(file, len)).await
    }
}
