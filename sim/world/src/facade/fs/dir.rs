//! Directories, and what is known of a file.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::task::{Context, Poll};

use crashlab_disk::Site;
use futures_util::future::BoxFuture;

use super::{call, metadata_of, owned};
use crate::SimFs;

/// The simulated disk keeps no times, owners or permissions, and `std`'s type cannot be made without them.
#[derive(Clone, Debug)]
pub struct Metadata {
    len: u64,
    file_type: FileType,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileType {
    is_dir: bool,
    is_file: bool,
    is_symlink: bool,
}

impl FileType {
    fn real(real: std::fs::FileType) -> Self {
        Self { is_dir: real.is_dir(), is_file: real.is_file(), is_symlink: real.is_symlink() }
    }

    fn simulated(is_dir: bool) -> Self {
        Self { is_dir, is_file: !is_dir, is_symlink: false }
    }

    pub fn is_dir(&self) -> bool {
        self.is_dir
    }

    pub fn is_file(&self) -> bool {
        self.is_file
    }

    pub fn is_symlink(&self) -> bool {
        self.is_symlink
    }
}

#[allow(clippy::len_without_is_empty, reason = "as in `std`")]
impl Metadata {
    pub(super) fn real(real: std::fs::Metadata) -> Self {
        Self { len: real.len(), file_type: FileType::real(real.file_type()) }
    }

    /// A directory has no length.
    pub(super) fn simulated(len: Option<u64>) -> Self {
        Self { len: len.unwrap_or(0), file_type: FileType::simulated(len.is_none()) }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn file_type(&self) -> FileType {
        self.file_type
    }

    pub fn is_dir(&self) -> bool {
        self.file_type.is_dir
    }

    pub fn is_file(&self) -> bool {
        self.file_type.is_file
    }

    pub fn is_symlink(&self) -> bool {
        self.file_type.is_symlink
    }
}

#[derive(Debug)]
pub struct DirEntry {
    path: PathBuf,
    file_type: FileType,
}

impl DirEntry {
    pub fn path(&self) -> PathBuf {
        self.path.clone()
    }

    pub fn file_name(&self) -> OsString {
        self.path.file_name().unwrap_or_default().to_owned()
    }

    pub async fn file_type(&self) -> io::Result<FileType> {
        Ok(self.file_type)
    }

    #[track_caller]
    pub fn metadata(&self) -> impl Future<Output = io::Result<Metadata>> {
        super::metadata(&self.path)
    }
}

#[derive(Debug)]
pub struct ReadDir(Vec<DirEntry>);

impl ReadDir {
    pub async fn next_entry(&mut self) -> io::Result<Option<DirEntry>> {
        Ok(self.0.pop())
    }

    pub fn poll_next_entry(&mut self, _cx: &mut Context<'_>) -> Poll<io::Result<Option<DirEntry>>> {
        Poll::Ready(Ok(self.0.pop()))
    }
}

/// The entries come in a random order, since a real file system promises none.
#[track_caller]
pub fn read_dir(path: impl AsRef<Path>) -> impl Future<Output = io::Result<ReadDir>> {
    let real = |path| async {
        let (mut listing, mut entries) = (tokio::fs::read_dir(path).await?, Vec::new());
        while let Some(entry) = listing.next_entry().await? {
            entries.push(DirEntry {
                path: entry.path(),
                file_type: FileType::real(entry.file_type().await?),
            });
        }
        Ok(ReadDir(entries))
    };
    call(owned(path), real, |fs, site, path| async move {
        let mut names = fs.list_from(site, &path).await?;
        names.sort_by_cached_key(|_| fs.0.rng.lock().word());
        let entries = names.into_iter().map(|entry| DirEntry {
            path: path.join(entry.name),
            file_type: FileType::simulated(entry.is_dir),
        });
        Ok(ReadDir(entries.collect()))
    })
}

pub(super) async fn create_all(fs: SimFs, site: Site, path: PathBuf) -> io::Result<()> {
    let folders = Vec::from_iter(path.ancestors().filter(|folder| folder.file_name().is_some()));
    let mut exists = None;
    for folder in folders.into_iter().rev() {
        exists = match fs.create_dir_from(site, folder).await {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Some(error),
            created => created.map(|()| None)?,
        };
    }
    match exists {
        Some(error) if !metadata_of(fs, site, path).await?.is_dir() => Err(error),
        _ => Ok(()),
    }
}

pub(super) fn remove_all(
    fs: SimFs,
    site: Site,
    path: PathBuf,
) -> BoxFuture<'static, io::Result<()>> {
    Box::pin(async move {
        for entry in fs.list_from(site, &path).await? {
            match entry.is_dir {
                true => remove_all(fs.clone(), site, path.join(entry.name)).await?,
                false => fs.remove_from(site, &path.join(entry.name), false).await?,
            }
        }
        fs.remove_from(site, &path, true).await
    })
}
