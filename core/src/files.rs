//! Errors that name their file, and the few file operations that every part needs.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use crashlab_env::{DynFile, DynFs, OpenMode};

use crate::codec::Malformed;

/// A file could not be used.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FileError {
    /// A call failed.
    #[error("cannot {action} {}: {source}", path.display())]
    #[non_exhaustive]
    Io {
        /// What was tried.
        action: &'static str,
        /// On which file.
        path: PathBuf,
        /// The system's error.
        source: Arc<io::Error>,
    },
    /// The contents are not what was written.
    #[error("{} is damaged at offset {offset}: {reason}", path.display())]
    #[non_exhaustive]
    Damaged {
        /// The file.
        path: PathBuf,
        /// Where the damaged record starts.
        offset: u64,
        /// How that shows.
        reason: &'static str,
    },
    /// The file is intact, in a format that this version does not read.
    #[error("{} has format version {version}, which this program does not read", path.display())]
    #[non_exhaustive]
    Version {
        /// The file.
        path: PathBuf,
        /// Its version.
        version: u32,
    },
}

impl FileError {
    pub(crate) fn is(&self, kind: ErrorKind) -> bool {
        matches!(self, Self::Io { source, .. } if source.kind() == kind)
    }
}

impl Malformed {
    pub(crate) fn at(self, path: &Path, offset: u64) -> FileError {
        match self {
            Self::Damaged(reason) => FileError::Damaged { path: path.into(), offset, reason },
            Self::Version(version) => FileError::Version { path: path.into(), version },
        }
    }
}

pub(crate) trait IoContext<T> {
    /// Says what the failed call was doing, and to which file.
    fn context(self, action: &'static str, path: &Path) -> Result<T, FileError>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn context(self, action: &'static str, path: &Path) -> Result<T, FileError> {
        self.map_err(|e| FileError::Io { action, path: path.into(), source: Arc::new(e.into()) })
    }
}

/// Turns one kind of error into `None`.
pub(crate) fn ignore_kind<T>(
    kind: ErrorKind,
    result: Result<T, FileError>,
) -> Result<Option<T>, FileError> {
    match result {
        Err(error) if error.is(kind) => Ok(None),
        other => other.map(Some),
    }
}

pub(crate) async fn read_whole(fs: &DynFs, path: &Path) -> Result<Bytes, FileError> {
    let file = fs.open(path, OpenMode::Read).await.context("open", path)?;
    file.read_at(0, usize::MAX).await.context("read", path)
}

#[track_caller]
pub(crate) fn remove_if_present<'a>(
    fs: &'a DynFs,
    path: &'a Path,
) -> impl Future<Output = Result<(), FileError>> {
    let remove = fs.remove_file(path);
    async move { ignore_kind(ErrorKind::NotFound, remove.await.context("remove", path)).map(drop) }
}

/// Creates a file that is sure to be a new one. A leftover of that name is unlinked and never
/// reused: after a crash it can be a second name of the file that it was renamed to.
#[track_caller]
pub(crate) fn create_fresh<'a>(
    fs: &'a DynFs,
    path: &'a Path,
) -> impl Future<Output = Result<DynFile, FileError>> {
    let create = fs.open(path, OpenMode::CreateNew);
    async move {
        if let Some(file) =
            ignore_kind(ErrorKind::AlreadyExists, create.await.context("create", path))?
        {
            return Ok(file);
        }
        remove_if_present(fs, path).await?;
        fs.open(path, OpenMode::CreateNew).await.context("create", path)
    }
}

/// Makes sure that `dir` durably exists. Its parent must already.
pub(crate) async fn ensure_dir(fs: &DynFs, dir: &Path) -> Result<(), FileError> {
    ignore_kind(ErrorKind::AlreadyExists, fs.create_dir(dir).await.context("create", dir))?;
    // Even if it existed: its creator may have died before this sync.
    let parent = dir.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    fs.sync_dir(parent).await.context("sync", parent)
}

/// The names in `dir` that are text.
pub(crate) async fn names_in(fs: &DynFs, dir: &Path) -> Result<Vec<String>, FileError> {
    let entries = fs.list(dir).await.context("list", dir)?;
    Ok(entries.into_iter().filter_map(|entry| entry.name.into_string().ok()).collect())
}

/// The name of a numbered file, such as `000007.log`.
pub(crate) fn numbered(number: u64, extension: &str) -> String {
    format!("{number:06}.{extension}")
}

/// The number, if `name` is exactly what [`numbered`] gives for it.
pub(crate) fn number_of(name: &str, extension: &str) -> Option<u64> {
    let number = name.strip_suffix(extension)?.strip_suffix('.')?.parse().ok()?;
    (numbered(number, extension) == name).then_some(number)
}
